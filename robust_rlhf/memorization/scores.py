"""TM, TG and CM for every pair, whether an ensemble measured them or a rule estimated them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import pandas as pd
from datasets import Dataset

from robust_rlhf.data.splits import pair_key
from robust_rlhf.errors import DataError
from robust_rlhf.memorization.history import Witness
from robust_rlhf.stats.intervals import Estimate, level
from robust_rlhf.storage import Format, read_table, write_table

SCORES_FILE = "scores.parquet"
MEASURES = ("tm", "tg", "cm")
MISLABELLED_BELOW = 0.25
# One run agreed with an ensemble at 0.31 on two sets of under 1,000 pairs, and at 0.63 on 5,103.
MIN_PAIRS_FOR_ONE_RUN = 2000
_ENOUGH_MODELS = 5
_FORMAT = Format("PairScores")


@dataclass(frozen=True)
class Basis:
    """What scores rest on.

    Attributes:
        reliability: the Spearman correlation of CM to expect with a second ensemble. An estimate has none.
        declined: why the pairs are not ranked by CM, if that ranking would be noise.
        stand_in: a smaller model was trained in place of the real one.
        first_sight: the "unseen" figures are from when training first met each pair, and not from a finished model.
    """

    kind: Literal["ensemble", "estimate"]
    models: int
    reliability: float | None = None
    declined: str | None = None
    stand_in: bool = False
    first_sight: bool = False

    @property
    def estimated(self) -> bool:
        return self.kind == "estimate" or self.stand_in


@dataclass(frozen=True)
class PairScores:
    """One row for each pair that is not a tie.

    The columns are `pair_id`; `tm`, `tg` and `cm`, each with an `_error` that is NaN in an estimate; `seen_accuracy`
    and `unseen_accuracy`; and `unseen_margin`, from models that had not trained on the pair.
    """

    table: pd.DataFrame
    basis: Basis
    witnesses: Sequence[Witness] = ()

    @property
    def unseen_accuracy(self) -> Estimate:
        return level(self.table["unseen_accuracy"])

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
        table.attrs = {"basis": asdict(self.basis), "witnesses": list(self.witnesses)}
        write_table(Path(folder, SCORES_FILE), table, _FORMAT)

    @classmethod
    def load(cls, folder: str | Path) -> "PairScores":
        table = read_table(Path(folder, SCORES_FILE), _FORMAT)
        basis = Basis(**table.attrs["basis"])
        # Whether a set is too small to rank is decided on reading it.
        if basis.kind == "estimate" and not basis.declined:
            basis = replace(basis, declined=why_too_few(len(table), basis.models))
        return cls(table, basis, table.attrs.get("witnesses", ()))


def why_too_few(pairs: int, models: int) -> str | None:
    """Why an estimate from this many pairs and models should not rank them."""
    if pairs >= MIN_PAIRS_FOR_ONE_RUN or models >= _ENOUGH_MODELS:
        return None
    return (
        f"With under {MIN_PAIRS_FOR_ONE_RUN:,} pairs, one run's order agreed with an ensemble's at only 0.31 "
        "(Spearman), and that of five models at 0.6. "
        "Run `robust-rlhf memorization --members 5` with your training flags."
    )


def rows_by_id(pairs: Dataset, scores: PairScores) -> dict[Hashable, int]:
    row_of = row_numbers(pairs)
    if row_of.keys().isdisjoint(scores.table["pair_id"]):
        raise DataError("No pair_id of these pairs is among the scores. Pass the pairs that the scores came from.")
    if contradicted(scores.witnesses, pairs, row_of):
        raise DataError(
            "These pairs have the ids of the scored ones, but other text. Pass the pairs that the scores came from, in "
            "that order. Ids from load_pairs survive a shuffle or a split."
        )
    return row_of


def row_numbers(pairs: Dataset) -> dict[Hashable, int]:
    """Pairs with no `pair_id` are numbered, as the trainers number them."""
    ids = pairs["pair_id"][:] if "pair_id" in pairs.column_names else range(len(pairs))
    return {id_: row for row, id_ in enumerate(ids)}


def contradicted(witnesses: Sequence[Witness], pairs: Dataset, row_of: Mapping[Hashable, int]) -> bool:
    """Whether most of the witnesses say something else in `pairs`. An edit to a few pairs does no harm."""
    known = [(row_of[id_], key) for id_, key in witnesses if id_ in row_of and "chosen" in pairs.column_names]
    return sum(pair_key(pairs[row]) != key for row, key in known) > len(known) / 2


def scored_pairs(pairs: Dataset, scores: PairScores, most: int) -> tuple[Dataset, pd.DataFrame]:
    """The pairs that have scores, and their scores, row for row. Of more than `most`, a fixed random choice."""
    rows = scores.table["pair_id"].map(rows_by_id(pairs, scores)).dropna().astype(int)
    rows = rows.sample(min(most, len(rows)), random_state=0).sort_values()
    return pairs.select(rows.tolist()), scores.table.loc[rows.index].reset_index(drop=True)
