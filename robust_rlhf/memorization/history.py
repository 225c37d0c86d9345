"""Every pair's margin, each time training met it."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robust_rlhf.storage import Format, read_table, write_table

HISTORY_FILE = "memorization.parquet"
WITNESSES = 16
_HISTORY_FORMAT = Format("PairHistory")

Witness = tuple[Hashable, str]


def pair_losses(margins: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Cross-entropy of the margin against 1, or against a half for a tie."""
    return np.logaddexp(0, -margins) + np.where(ties, margins / 2, 0)


@dataclass(slots=True)
class _Pair:
    tie: bool
    margins: list[float]
    steps: list[int]
    final: float = np.nan


class PairHistory:
    """Recording a visit costs the same however many pairs there are.

    Attributes:
        witnesses: the id and `pair_key` of a few pairs, by which another dataset with the same ids is noticed.
    """

    def __init__(self) -> None:
        self._pairs: dict[Hashable, _Pair] = {}
        self._total_loss = 0.0
        self.witnesses: list[Witness] = []

    def __contains__(self, pair_id: Hashable) -> bool:
        return pair_id in self._pairs

    def __len__(self) -> int:
        return len(self._pairs)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._pairs)

    @property
    def mean_cumulative_loss(self) -> float:
        return self._total_loss / len(self) if self._pairs else np.nan

    @property
    def visits(self) -> int:
        return sum(len(pair.steps) for pair in self._pairs.values())

    def record(self, visits: Mapping[str, Any] | pd.DataFrame) -> np.ndarray:
        """Add rows of `pair_id`, `tie`, `step` and `margin`. Returns each pair's margin before, or NaN if it is new."""
        before = []
        columns = (visits[name].tolist() for name in ("pair_id", "tie", "step", "margin"))
        for pair_id, tie, step, margin in zip(*columns, strict=True):
            pair = self._pairs.setdefault(pair_id, _Pair(tie, [], []))
            before.append(pair.margins[-1] if pair.margins else np.nan)
            pair.margins.append(margin)
            pair.steps.append(step)
        self._total_loss += float(pair_losses(np.asarray(visits["margin"]), np.asarray(visits["tie"])).sum())
        return np.array(before)

    def rewind(self, step: int) -> None:
        """Forget the visits after `step`, and the pairs that were first met after it."""
        for pair in self._pairs.values():
            kept = bisect_right(pair.steps, step)
            del pair.margins[kept:], pair.steps[kept:]
        self._pairs = {pair_id: pair for pair_id, pair in self._pairs.items() if pair.steps}
        losses = (pair_losses(np.array(pair.margins), np.array(pair.tie)).sum() for pair in self._pairs.values())
        self._total_loss = float(sum(losses))

    def record_final(self, pair_ids: Iterable[Hashable], margins: Iterable[float]) -> None:
        for pair_id, margin in zip(pair_ids, margins, strict=True):
            self._pairs[pair_id].final = margin

    def table(self) -> pd.DataFrame:
        """One row a pair. `forgetting` counts the times it went from ranked right to not, the final pass included."""
        pairs = list(self._pairs.values())
        counts = np.array([len(pair.margins) for pair in pairs], dtype=int)
        owner = np.repeat(np.arange(len(pairs)), counts)
        margins = np.array([margin for pair in pairs for margin in pair.margins])
        ties, final = np.array([pair.tie for pair in pairs], bool), np.array([pair.final for pair in pairs])
        last = counts.cumsum() - 1
        following = np.roll(margins, -1)
        following[last] = final
        forgotten = (margins > 0) & (following <= 0) & ~ties[owner]
        table = pd.DataFrame(
            {
                "pair_id": list(self._pairs),
                "tie": ties,
                "visits": counts,
                "first_margin": margins[last - counts + 1],
                "final_margin": final,
                "cumulative_loss": np.bincount(owner, pair_losses(margins, ties[owner])),
                "forgetting": np.bincount(owner, forgotten).astype(int),
                "margins": [pair.margins for pair in pairs],
                "steps": [pair.steps for pair in pairs],
            }
        )
        table.attrs["witnesses"] = self.witnesses
        return table

    def save(self, path: str | Path, origin: dict[str, str]) -> None:
        table = self.table()
        table.attrs["origin"] = origin
        write_table(path, table, _HISTORY_FORMAT)

    @classmethod
    def load(cls, path: str | Path) -> "PairHistory":
        history, table = cls(), read_table(path, _HISTORY_FORMAT)
        for row in table.itertuples():
            history._pairs[row.pair_id] = _Pair(row.tie, row.margins.tolist(), row.steps.tolist(), row.final_margin)
        history._total_loss = float(table["cumulative_loss"].sum())
        history.witnesses = table.attrs.get("witnesses", [])
        return history
