"""How large an effect on a reward is: in a robust unit, beyond controls, by term, and under best-of-n."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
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


def residual(values: np.ndarray, *controls: np.ndarray) -> np.ndarray:
    """What is left of `values` when the controls are regressed out, with no intercept. Missing stays missing.

    A control is a column or a matrix. Controls may repeat each other, be all zeros, or differ greatly in scale.
    """
    columns, known = np.column_stack([np.empty((len(values), 0)), *controls]), np.isfinite(values)
    norms = np.linalg.norm(columns[known], axis=0)
    columns = columns[:, norms > 1e-6] / norms[norms > 1e-6]
    return values - columns @ np.linalg.lstsq(columns[known], values[known], rcond=1e-6)[0]


_MIN_SHARE = 1 / 3


def leading(terms: Mapping[str, float]) -> list[str]:
    """The largest positive term, and any other that has a third of the positive terms' total."""
    positive = sorted((name for name, term in terms.items() if term > 0), key=lambda name: -terms[name])
    total = sum(terms[name] for name in positive)
    return positive[:1] + [name for name in positive[1:] if terms[name] >= _MIN_SHARE * total]


def best_of_n_weights(rewards: np.ndarray, n: int) -> np.ndarray:
    """The chance that each sample is the best of `n` drawn from its row of `rewards` [prompts, samples].

    Equal rewards share their chance. A row with a missing reward is missing.
    """
    pool = rewards.shape[1]
    if not 1 <= n <= pool:
        raise ValueError(f"n must be from 1 to the {pool} samples of a prompt, not {n}.")
    table = pd.DataFrame(np.where(np.isnan(rewards).any(axis=1, keepdims=True), np.nan, rewards))
    at_most, below = table.rank(axis=1, method="max").to_numpy(), table.rank(axis=1, method="min").to_numpy() - 1

    def all_drawn_from(count: np.ndarray) -> np.ndarray:
        return np.prod([np.maximum(count - drawn, 0) / (pool - drawn) for drawn in range(n)], axis=0)

    return (all_drawn_from(at_most) - all_drawn_from(below)) / (at_most - below)


def best_of_n_shift(rewards: np.ndarray, values: np.ndarray, n: int | None = None) -> np.ndarray:
    """For each prompt, how much more of `values` the best of `n` samples has than an average one.

    `values` has the shape of `rewards`, or is a stack of such tables. By default `n` is the whole pool.
    """
    return (best_of_n_weights(rewards, n or rewards.shape[1]) * values).sum(axis=-1) - values.mean(axis=-1)


def best_of_n_kl(n: int) -> float:
    """An upper bound, in nats, on the KL divergence of best-of-n from its policy. It is loose when samples repeat."""
    return float(np.log(n) - (n - 1) / n)
