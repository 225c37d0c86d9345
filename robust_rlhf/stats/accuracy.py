"""Pairwise accuracy from margins (chosen reward minus rejected reward)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from robust_rlhf.stats.intervals import Estimate, Groups, bootstrap, mean


def wins(margins: ArrayLike) -> np.ndarray:
    """1 for a pair ranked right, 0 for wrong, and a half for equal scores. Missing stays missing."""
    return (np.sign(np.asarray(margins, dtype=float)) + 1) / 2


def accuracy(margins: ArrayLike, groups: Groups = None) -> Estimate:
    return mean(wins(margins), groups)


def balanced_mean(values: np.ndarray, gaps: np.ndarray, groups: Groups = None) -> Estimate:
    """The mean of two means: where a feature's gap points to the chosen answer, and where it points away."""

    def statistic(along: Any, n_along: Any, against: Any, n_against: Any) -> Any:
        return (along / n_along + against / n_against) / 2

    return bootstrap(statistic, [values * (gaps > 0), gaps > 0, values * (gaps < 0), gaps < 0], groups)
