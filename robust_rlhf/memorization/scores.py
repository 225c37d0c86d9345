"""TM, TG and CM for every pair, whether an ensemble measured them or a rule estimated them."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
from datasets import Dataset

from robust_rlhf.errors import DataError
from robust_rlhf.stats.intervals import Estimate, mean
from robust_rlhf.storage import read_table, write_table

SCORES_FILE = "scores.parquet"
MEASURES = ("tm", "tg", "cm")
MISLABELLED_BELOW = 0.25
_FORMAT = "PairScores"


@dataclass(frozen=True)
class Basis:
    """What scores rest on.

    Attributes:
        reliability: the Spearman correlation of CM to expect with a second ensemble. An estimate has none.
        declined: why the pairs are not ranked by CM, if that ranking would be noise.
    """

    kind: Literal["ensemble", "estimate"]
    models: int
    reliability: float | None = None
    declined: str | None = None


@dataclass(frozen=True)
class PairScores:
    """One row for each pair that is not a tie.

    The columns are `pair_id`; `tm`, `tg` and `cm`, each with an `_error` that is NaN in an estimate; `seen_accuracy`
    and `unseen_accuracy`; and `unseen_margin`, from models that had not trained on the pair.
    """

    table: pd.DataFrame
    basis: Basis

    @property
    def unseen_accuracy(self) -> Estimate:
        return mean(self.table["unseen_accuracy"])

    @property
    def generalises(self) -> bool:
        """Whether the model beats chance on unseen pairs. If not, its disagreement says nothing about a label."""
        return (self.unseen_accuracy.low or 0) > 0.5

    def most_memorized(self, count: int | None = None) -> pd.DataFrame:
        """Highest CM first."""
        if self.basis.declined:
            raise DataError(f"The pairs are not ranked by memorization. {self.basis.declined}")
        return self.table.sort_values("cm", ascending=False, kind="stable").iloc[:count]

    def likely_mislabelled(self) -> pd.DataFrame:
        """The pairs whose label gets under one chance in four from models that have not fitted it. Lowest TG first."""
        doubted = (self.table["tg"] < MISLABELLED_BELOW) & self.generalises
        return self.table[doubted].sort_values("tg", kind="stable")

    def save(self, folder: str | Path) -> None:
        table = self.table.copy(deep=False)
        table.attrs = {"basis": asdict(self.basis)}
        write_table(Path(folder, SCORES_FILE), table, _FORMAT)

    @classmethod
    def load(cls, folder: str | Path) -> "PairScores":
        table = read_table(Path(folder, SCORES_FILE), _FORMAT)
        return cls(table, Basis(**table.attrs["basis"]))


def rows_by_id(pairs: Dataset, scores: PairScores) -> dict[Hashable, int]:
    """Pairs with no `pair_id` are numbered, as the trainers number them."""
    ids = pairs["pair_id"][:] if "pair_id" in pairs.column_names else range(len(pairs))
    row_of = {id_: row for row, id_ in enumerate(ids)}
    if row_of.keys().isdisjoint(scores.table["pair_id"]):
        raise DataError("No pair_id of these pairs is among the scores. Pass the pairs that the scores came from.")
    return row_of


def scored_pairs(pairs: Dataset, scores: PairScores, most: int) -> tuple[Dataset, pd.DataFrame]:
    """The pairs that have scores, and their scores, row for row. Of more than `most`, a fixed random choice."""
    rows = scores.table["pair_id"].map(rows_by_id(pairs, scores)).dropna().astype(int)
    rows = rows.sample(min(most, len(rows)), random_state=0).sort_values()
    return pairs.select(rows.tolist()), scores.table.loc[rows.index].reset_index(drop=True)
