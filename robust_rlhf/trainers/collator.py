"""Carries each pair's identity and labels past TRL's collator, without showing them to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_rlhf.data.cells import is_blank
from robust_rlhf.scoring.attention import BatchPlan, to_device

PAIRS_KEY = "robust_rlhf_pairs"
# Marks a row that only evens out the processes' batches.
FILLER = "robust_rlhf_filler"


@dataclass(frozen=True)
class PairRows:
    """A batch's rows, less their token ids. The trainer moves tensors and lists about, but leaves this alone.

    Attributes:
        tokenised: the same rows with their token ids, from which the batch can be collated again.
        injected: how many of the last rows an `AugmentingCollator` added.
        skipped: the source of each pair that was due to be added, but was too long or could not be made.
        scale: multiplies each pair's loss.
        plan: the host's copy of the batch, from which it is packed.
        batches: how many of a step's accumulated batches, of one size, these rows are.
    """

    rows: list[dict[str, Any]]
    tokenised: Sequence[dict[str, Any]] = ()
    injected: int = 0
    skipped: Sequence[str] = ()
    scale: float = 1.0
    plan: BatchPlan | None = None
    batches: int = 1

    @property
    def originals(self) -> int:
        return len(self.rows) - self.injected

    def values(self, name: str, default: float) -> np.ndarray:
        """Defaults are filled row by row: datasets that were joined may have a column in some rows only."""
        return np.array([default if is_blank(row.get(name)) else row[name] for row in self.rows], np.float32)

    def column(self, name: str, default: float, device: torch.device) -> Tensor:
        return to_device(self.values(name, default), device)

    def uses(self, name: str) -> bool:
        return any(row.get(name) is not None for row in self.rows)


@dataclass
class PairCollator:
    """Wraps a collator, and hands it only `columns`, or every column if that is None.

    Once `shares` says whether prompts are shared, it also plans each batch's pack, in the data loader's worker.
    """

    collator: Callable[[list[dict[str, Any]]], dict[str, Any]]
    columns: Sequence[str] | None
    shares: bool | None = None

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        if any("margin" in row for row in rows):
            rows = [row | {"margin": 0.0} if is_blank(row.get("margin")) else row for row in rows]
        shown = rows if self.columns is None else [{n: row[n] for n in self.columns if n in row} for row in rows]
        batch = {name: value for name, value in self.collator(shown).items() if name not in ("pair_id", "tie")}
        light = [{name: value for name, value in row.items() if not name.endswith("_ids")} for row in rows]
        return {**batch, PAIRS_KEY: PairRows(light, rows, plan=self._plan(batch))}

    def _plan(self, batch: dict[str, Any]) -> BatchPlan | None:
        if self.shares is None or not batch.keys() >= {"input_ids", "attention_mask"}:
            return None
        if (plan := BatchPlan(batch)).right_padded:
            plan.layout(self.shares)
        return plan
