"""Pairwise accuracy from margins (chosen reward minus rejected reward)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robust_rlhf.stats.intervals import (
    Estimate,
    Groups,
    bootstrap,
    mean,
    share,
    with_difference_interval,
    with_share_interval,
)


@dataclass(frozen=True)
class Change:
    """`difference` is paired, so its interval is narrower than those of the two sides suggest."""

    before: Estimate
    after: Estimate
    difference: Estimate | None = None


def wins(margins: ArrayLike) -> np.ndarray:
    """1 for a pair ranked right, 0 for wrong, and a half for equal scores. Missing stays missing."""
    return (np.sign(np.asarray(margins, dtype=float)) + 1) / 2


def accuracy(margins: ArrayLike, groups: Groups = None) -> Estimate:
    return share(wins(margins), groups)


def compare_accuracy(
    baseline: ArrayLike, candidate: ArrayLike, groups: Groups, gaps: np.ndarray | None = None
) -> Change:
    """From two models' margins on the same pairs. With a feature's `gaps`, its two directions count equally."""
    was, now = wins(baseline), wins(candidate)
    if gaps is None:
        return Change(share(was, groups), share(now, groups), mean(now - was, groups))
    before, after = (balanced_share(own, gaps, groups) for own in (was, now))
    return Change(before, after, balanced_mean(now - was, gaps, groups))


def balanced_mean(values: np.ndarray, gaps: np.ndarray, groups: Groups = None) -> Estimate:
    """The mean of two means: where a feature's gap points to the chosen answer, and where it points away."""
    estimate, weights = _balanced(values, gaps, groups)
    return with_difference_interval(estimate, values, weights, groups)


def balanced_share(values: np.ndarray, gaps: np.ndarray, groups: Groups = None) -> Estimate:
    """`balanced_mean` for values from 0 to 1."""
    estimate, weights = _balanced(values, gaps, groups)
    return with_share_interval(estimate, values, weights, groups)


def _balanced(values: np.ndarray, gaps: np.ndarray, groups: Groups) -> tuple[Estimate, np.ndarray]:
    """The bootstrap's estimate, and each row's weight in it."""

    def statistic(along: Any, n_along: Any, against: Any, n_against: Any) -> Any:
        return (along / n_along + against / n_against) / 2

    sides = [side & np.isfinite(values) for side in (gaps > 0, gaps < 0)]
    weights = np.sum([side / max(side.sum(), 1) for side in sides], axis=0)
    return bootstrap(statistic, [values * sides[0], sides[0], values * sides[1], sides[1]], groups), weights
