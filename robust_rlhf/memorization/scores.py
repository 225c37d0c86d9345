"""TM, TG and CM for every pair, whether an ensemble measured them or a rule estimated them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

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
