"""A split on which shortcuts stop working: unseen generators, unseen users, and a feature that points the wrong way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
from datasets import Dataset, DatasetDict
from pydantic import Field

from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import group_keys
from robust_rlhf.errors import DataError
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import BUILT_IN, FeatureSet, GivenFeatures
from robust_rlhf.flags import checked
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.memorization.drivers import Roles, labels
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import Estimate

USUAL, ADVERSARIAL = "usual", "adversarial"
UNSEEN_GENERATORS, UNSEEN_USERS, WRONG_WAY = "unseen generators", "unseen users", "wrong way"
SLICES = (USUAL, UNSEEN_GENERATORS, UNSEEN_USERS, WRONG_WAY, ADVERSARIAL)
_MOST_WITHHELD = 0.5


@dataclass(frozen=True)
class AdversarialSplit:
    """Attributes:
    parts: the parts that were given. All but `test` have lost the withheld generators and users.
    slices: for each test pair, whether it is in each of `SLICES`. `usual` has only generators and users that training
        had, and `adversarial` is the other three together.
    withheld: the generators and users that were taken out.
    dropped: how many pairs each part lost.
    """

    parts: DatasetDict
    slices: pd.DataFrame
    withheld: dict[str, list[str]]
    dropped: dict[str, int]

    def margins(self, reward: RewardModel) -> pd.DataFrame:
        """For each test pair that is not a tie: its `margin`, its conversation as `group`, and its slices."""
        return self._decided().assign(margin=ScoredPairs(reward, self.parts["test"]).margins(reward))

    def length_margins(self) -> pd.DataFrame:
        """The `margins` of a reward that is only length."""
        table = self._decided()
        return table.assign(margin=_gaps(self.parts["test"], "length")[table.index])

    def _decided(self) -> pd.DataFrame:
        test = self.parts["test"]
        return self.slices.assign(group=group_keys(test))[[not row.get("tie") for row in test]]

    def accuracy(self, reward: RewardModel) -> dict[str, Estimate]:
        """On each slice, for a model that trained on `parts["train"]`. An empty slice is not measured."""
        return slice_accuracy(self.margins(reward))


@checked
def adversarial_split(
    parts: Mapping[str, Dataset],
    *,
    generator: str | None = None,
    annotator: str | None = None,
    shortcut: str = "length",
    share: Annotated[float, Field(ge=0, le=_MOST_WITHHELD)] = 0.15,
    seed: int = 42,
    features: GivenFeatures | None = None,
) -> AdversarialSplit:
    """Harden the result of `split_pairs`. With no generator or annotator column, only the wrong-way slice is made.

    Args:
        generator, annotator: see `Roles`. Usual names are found without being given.
        shortcut: a surface feature. It points the wrong way where it goes against its direction in the training labels.
        share: about this share of the training pairs is given up for unseen generators, and again for unseen users.
            0 withholds nobody.
        features: features of your own, of which `shortcut` may name one.
    """
    (measured := FeatureSet.of(features)).require([shortcut])
    roles = Roles.find(parts["train"].column_names, generator, annotator)
    people = {name: _people(pairs, roles) for name, pairs in parts.items()}
    withheld = {kind: _withhold(names, share, seed) for kind, names in people["train"].items()}
    kept = {}
    for name, pairs in parts.items():
        out = np.zeros(len(pairs), bool)
        for kind, names in people[name].items():
            out |= _involves(names, withheld[kind])
        kept[name] = pairs if name == "test" or not out.any() else pairs.select(np.flatnonzero(~out))
        if not len(kept[name]):
            raise DataError(f"Withholding {withheld} leaves no {name} pairs. Add data, or withhold a smaller share.")

    slices = pd.DataFrame(False, index=range(len(parts["test"])), columns=list(SLICES))
    for kind, trained in _people(kept["train"], roles).items():
        tested = people["test"][kind]
        slices[kind] = _involves(tested, sorted({*tested.ravel()} - {*trained.ravel(), ""}))
    slices[USUAL] = ~(slices[UNSEEN_GENERATORS] | slices[UNSEEN_USERS])
    direction = np.sign(np.sign(_gaps(kept["train"], shortcut, measured)).sum()) or 1
    slices[WRONG_WAY] = direction * _gaps(parts["test"], shortcut, measured) < 0
    slices[ADVERSARIAL] = ~slices[USUAL] | slices[WRONG_WAY]
    dropped = {name: len(parts[name]) - len(kept[name]) for name in parts if name != "test"}
    return AdversarialSplit(DatasetDict(kept), slices, withheld, dropped)


def slice_accuracy(margins: pd.DataFrame) -> dict[str, Estimate]:
    return {name: accuracy(margins["margin"].where(margins[name]), margins["group"].to_numpy()) for name in SLICES}


def _people(pairs: Dataset, roles: Roles) -> dict[str, np.ndarray]:
    """For each slice that the columns allow, the names behind each pair, shape [pairs, 1 or 2]."""
    found = {UNSEEN_GENERATORS: roles.generators(pairs)} if roles.generator else {}
    return found | ({UNSEEN_USERS: labels(pairs, roles.annotator)[:, None]} if roles.annotator else {})


def _involves(names: np.ndarray, wanted: Sequence[str]) -> np.ndarray:
    return pd.DataFrame(names).isin(wanted).any(axis=1).to_numpy()


def _withhold(names: np.ndarray, share: float, seed: int) -> list[str]:
    """Names in a seeded order, until `share` of the pairs is reached. One that would cost too many is passed over."""
    rows = pd.Series(np.arange(names.size) // names.shape[1]).groupby(names.ravel()).agg(set).drop("", errors="ignore")
    chosen: list[str] = []
    lost: set[int] = set()
    for name in sorted(rows.index, key=lambda name: fingerprint(seed, name)):
        if len(lost) >= share * len(names):
            break
        if len(lost) + len(rows[name] - lost) <= _MOST_WITHHELD * len(names):
            chosen.append(name)
            lost |= rows[name]
    return chosen


def _gaps(pairs: Dataset, feature: str, features: FeatureSet = BUILT_IN) -> np.ndarray:
    """Zero for a tie, which has no direction."""
    rows = list(pairs)
    gaps = PairFeatures((feature,), features=features).gaps(rows, [pair_texts(row) for row in rows])[feature].to_numpy()
    return gaps * [not row.get("tie") for row in rows]
