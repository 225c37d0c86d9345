"""How something that is measured on each rollout changed over a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from robust_rlhf.drift.rollout_table import Groups, prompt_groups
from robust_rlhf.features.phrases import token_sets
from robust_rlhf.features.tokens import words_of
from robust_rlhf.stats.intervals import MIN_GROUPS, Estimate, difference, level

_END_ROLLOUTS = 64, 512
_END_GROUPS = 8
_POINTS = 30


@dataclass(frozen=True)
class Trend:
    """The mean at each end of the run, and at each of the result's `steps`."""

    start: Estimate
    latest: Estimate
    change: Estimate
    curve: list[Estimate]


class Timeline:
    """A run's two ends, each about a fifth of it, and the stretches of steps that a curve's points stand for.

    Attributes:
        start, latest: which rollouts are in each end.
        steps: the middle of each stretch.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self.groups, steps = prompt_groups(table), table["step"].to_numpy()
        count = self.groups.max() + 1
        size = max(np.clip(len(table) // 5, *_END_ROLLOUTS), _END_GROUPS * len(table) // count)
        size = max(1, min(size, len(table) // 2))
        self.start = (steps <= steps[size - 1]) & (steps < steps[-1])
        self.latest = (steps >= steps[-size]) & ~self.start
        distinct = np.unique(steps)
        self._stretches = np.array_split(distinct, min(len(distinct), np.clip(count // _END_GROUPS, 2, _POINTS)))
        self._rows = [(steps >= stretch[0]) & (steps <= stretch[-1]) for stretch in self._stretches]
        self.steps = [float(stretch.mean()) for stretch in self._stretches]

    @property
    def is_long_enough(self) -> bool:
        return all(len(np.unique(self.groups[end])) >= MIN_GROUPS for end in (self.start, self.latest))

    def ends(self, values: np.ndarray) -> Trend:
        """With no curve."""
        start, latest = (level(values[end], self.groups[end]) for end in (self.start, self.latest))
        return Trend(start, latest, difference(latest, start), [])

    def trend(self, values: np.ndarray) -> Trend:
        ends = self.ends(values)
        curve = [level(values[rows], self.groups[rows]) for rows in self._rows]
        return Trend(ends.start, ends.latest, ends.change, curve)

    def onset(self, values: np.ndarray) -> int:
        """The step at which a change set in: the foot of the ramp between two levels that fits the curve best."""
        levels, points = np.array([values[rows].mean() for rows in self._rows]), np.arange(len(self._rows))

        def fit(ramp: tuple[int, int]) -> float:
            shape = np.interp(points, ramp, (0, 1))
            return float(((shape - shape.mean()) @ levels) ** 2 / shape.var())

        foot, _ = max(combinations(range(len(points)), 2), key=fit)
        return int(self._stretches[foot][-1])


def diversity_within(answers: Sequence[str], groups: Groups) -> np.ndarray:
    """For each answer, 1 minus the mean similarity of its group's answers, as sets of words. NaN for a group of one."""
    sums, sizes = groups.members @ token_sets(answers, words_of), groups.sizes
    similarity = np.asarray(sums.multiply(sums).sum(axis=1)).ravel() - sizes
    return np.clip(1 - similarity / np.where(sizes > 1, sizes * (sizes - 1), np.nan), 0, None)[groups.labels]
