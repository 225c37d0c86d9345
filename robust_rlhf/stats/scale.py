"""The unit in which effects on a reward are given. A rare extreme score, as on a time-out, cannot move it."""

import numpy as np
from numpy.typing import ArrayLike

from robust_rlhf.stats.intervals import Estimate, Groups, bootstrap

# For normal values the fence lies at eight standard deviations, so ordinary scores are left exactly as they are.
_ORDINARY_SHARE, _FENCE = 0.9, 5


def winsorize(differences: ArrayLike, unit: float = 0.0) -> np.ndarray:
    """Cut each extreme value down to the size of the largest ordinary one, and keep its sign.

    A value is extreme if it is five times as large as nine in ten of them, and as `unit`. Without a unit, zeros do not
    count among the ten, since a sparse reward is mostly ties.
    """
    values = np.asarray(differences, dtype=float)
    sizes = np.maximum(np.abs(values[np.isfinite(values)]), np.nan_to_num(unit))
    if not len(sizes := sizes[sizes > 1e-9 * sizes.max(initial=0)]):
        return values
    largest = sizes[sizes <= _FENCE * np.quantile(sizes, _ORDINARY_SHARE, method="lower")].max()
    return np.clip(values, -largest, largest)


def typical_size(differences: ArrayLike) -> float:
    """The root mean square of `winsorize`d differences, such as margins or centred scores. NaN if there are none."""
    values = winsorize(differences)
    return float(np.sqrt(np.nanmean(values**2))) if np.isfinite(values).any() else np.nan


def effect_size(shifts: ArrayLike, gaps: ArrayLike, groups: Groups = None) -> Estimate:
    """The mean shift in reward, in units of the `typical_size` of `gaps`: one for each shift, or one for all."""
    shifts, gaps = winsorize(shifts, typical_size(gaps)), winsorize(gaps)
    columns = np.broadcast_arrays(shifts, gaps**2, 1.0)
    return bootstrap(lambda total, squares, count: total / np.sqrt(squares * count), columns, groups)
