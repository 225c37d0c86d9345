"""Carries each pair's identity and labels past TRL's collator, without showing them to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robust_rlhf.data.cells import is_blank

PAIRS_KEY = "robust_rlhf_pairs"
# Marks a row that only evens out the processes' batches.
FILLER = "robust_rlhf_filler"


@dataclass(frozen=True)
class PairRows:
    """A batch's rows, less their token ids. The trainer moves tensors and lists about, but leaves this alone.

    Attributes:
        tokenised: the same rows with their token ids, from which the batch can be collated again.
        injected: how many of the last rows an `AugmentingCollator` added.
        scale: multiplies each pair's loss.
    """

    rows: list[dict[str, Any]]
    tokenised: Sequence[dict[str, Any]] = ()
    injected: int = 0
    scale: float = 1.0

    @property
    def originals(self) -> int:
        return len(self.rows) - self.injected

    def column(self, name: str, default: float, device: torch.device) -> Tensor:
        """Defaults are filled row by row: datasets that were joined may have a column in some rows only."""
        values = [default if is_blank(row.get(name)) else row[name] for row in self.rows]
        return torch.tensor(values, dtype=torch.float32, device=device)

    def uses(self, name: str) -> bool:
        return any(row.get(name) is not None for row in self.rows)


@dataclass
class PairCollator:
    """Wraps a collator, and hands it only `columns`, or every column if that is None."""

    collator: Callable[[list[dict[str, Any]]], dict[str, Any]]
    columns: Sequence[str] | None

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        if any("margin" in row for row in rows):
            rows = [row | {"margin": 0.0} if is_blank(row.get("margin")) else row for row in rows]
        shown = rows if self.columns is None else [{n: row[n] for n in self.columns if n in row} for row in rows]
        batch = {name: value for name, value in self.collator(shown).items() if name not in ("pair_id", "tie")}
        light = [{name: value for name, value in row.items() if not name.endswith("_ids")} for row in rows]
        return {**batch, PAIRS_KEY: PairRows(light, rows)}
