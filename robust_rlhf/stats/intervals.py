"""Estimates with 95% intervals, from a bootstrap that resamples whole prompts.

A bootstrap sees no doubt in five wins of five. So for shares and their paired differences it only says how many
independent rows the data are worth, and the interval is one that holds at the edges.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

DRAWS = 1000
MIN_GROUPS = 5
ALPHA = 0.05
_MAX_BLOCKS = 500

Groups = Sequence[Any] | np.ndarray | None


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval and standard error, from `n` independent prompts. None means not measured."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    error: float | None = None
    n: int = 0

    def __float__(self) -> float:
        return float("nan") if self.value is None else self.value

    def __format__(self, spec: str) -> str:
        # With "z", what rounds to zero has no minus sign.
        spec = re.sub(r"^(\+?)\.", r"\1z.", spec or ".2f")
        if self.value is None:
            return "not measured"
        if self.low is None:
            return format(self.value, spec) + (f" (n={self.n})" if self.n else "")
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    @property
    def p_value(self) -> float:
        """Two-sided, against zero. It is never below the chance that all `n` prompts fall on the same side."""
        if not self.value or self.error is None or self.n < 2:
            return 1.0
        student = float(2 * special.stdtr(self.n - 1, -abs(self.value) / max(self.error, 1e-12)))
        return max(student, 0.5 ** (self.n - 1))


def bootstrap(statistic: Callable[..., Any], columns: Sequence[ArrayLike], groups: Groups = None) -> Estimate:
    """Estimate `statistic(*column sums)`. Rows with a missing value are left out.

    A statistic of sums needs only each group's sums, which makes all the draws one matrix product.
    """
    values = np.column_stack([np.asarray(column, dtype=float) for column in columns])
    present = np.isfinite(values).all(axis=1)
    group, names = pd.factorize(
        np.arange(len(values))[present] if groups is None else np.array(groups, object)[present]
    )
    if not len(names):
        return Estimate()
    # Independent groups stay independent when pooled into blocks, which bounds the cost.
    blocks = min(len(names), _MAX_BLOCKS)
    sums = np.column_stack([np.bincount(group % blocks, column) for column in values[present].T])
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(*sums.sum(axis=0)))
        if not np.isfinite(value):
            return Estimate(n=len(names))
        if len(names) < MIN_GROUPS:
            return Estimate(value, n=len(names))
        draws = statistic(*(_resampling_counts(blocks) @ sums).T)
    draws = draws[np.isfinite(draws)]
    # Plain percentiles are too narrow with few groups, so they are widened as Student's t widens the normal.
    widening = np.sqrt(blocks / (blocks - 1))
    tail = special.ndtr(widening * special.stdtrit(blocks - 1, ALPHA / 2))
    low, high = np.quantile(draws, [tail, 1 - tail])
    return Estimate(value, float(low), float(high), float(draws.std() * widening), len(names))


def mean(values: ArrayLike, groups: Groups = None) -> Estimate:
    """The mean of any values, such as the paired difference of two accuracies.

    Zeros and ones may be differences in which no loss happened to be seen, so their interval can reach below zero.
    For values that cannot be negative, use `share`. Booleans are taken as a share.
    """
    if np.asarray(values).dtype == bool:
        return share(values, groups)
    weights = np.ones(np.shape(values))
    return with_difference_interval(bootstrap(np.divide, [values, weights], groups), values, weights, groups)


def share(values: ArrayLike, groups: Groups = None, weights: ArrayLike | None = None) -> Estimate:
    """The mean of values from 0 to 1, such as wins with a half for a tie."""
    values = np.asarray(values, dtype=float)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, dtype=float)
    estimate = bootstrap(np.divide, [np.where(weights > 0, values * weights, np.nan), weights], groups)
    return with_share_interval(estimate, values, weights, groups)


def level(values: ArrayLike, groups: Groups = None) -> Estimate:
    """The mean of scores or counts, which are no differences. It is a `share` where they are all 0, a half or 1."""
    return (share if _among(values, (0, 0.5, 1)) else mean)(values, groups)


def with_share_interval(estimate: Estimate, values: ArrayLike, weights: ArrayLike, groups: Groups) -> Estimate:
    """Give a bootstrapped share Clopper and Pearson's interval at its effective size (Korn and Graubard, 1998)."""
    if estimate.error is None:
        return estimate
    value, sides = float(estimate), np.clip([float(estimate), 1 - float(estimate)], 0, 1)
    won, lost = sides * _effective_size(estimate, values, weights, groups, cautious=True)
    low = special.betaincinv(won, lost + 1, ALPHA / 2) if won else 0.0
    high = special.betaincinv(won + 1, lost, 1 - ALPHA / 2) if lost else 1.0
    # One more win and one more loss keep the error above zero, and make `difference` Agresti and Caffo's interval.
    n = _effective_size(estimate, values, weights, groups)
    error = np.sqrt(np.prod(n * sides + 1) / (n + 2) ** 3)
    return Estimate(value, min(value, float(low)), max(value, float(high)), float(error), estimate.n)


def with_difference_interval(estimate: Estimate, values: ArrayLike, weights: ArrayLike, groups: Groups) -> Estimate:
    """Give a bootstrapped mean of gains and losses Bonett and Price's interval (2012), which adds one of each.

    A mean of anything but whole and half wins keeps the interval that it has.
    """
    if estimate.error is None or not _among(values, (-1, -0.5, 0, 0.5, 1)):
        return estimate
    value, n = float(estimate), _effective_size(estimate, values, weights, groups)
    centre = value * n / (n + 2)
    squares = (n * estimate.error) ** 2 + n * (value - centre) ** 2 + 2 * (1 + centre**2)
    reach = float(special.stdtrit(estimate.n - 1, 1 - ALPHA / 2) * np.sqrt(squares) / (n + 2))
    low, high = max(-1.0, min(value, centre - reach)), min(1.0, max(value, centre + reach))
    # The error is on the scale of the value, not of the centre, so that the p-value agrees with the interval.
    return replace(estimate, low=low, high=high, error=float(np.sqrt(squares) / n))


def gap_correlation(x: ArrayLike, y: ArrayLike, groups: Groups = None) -> Estimate:
    """Pearson correlation of differences whose sign is arbitrary, as when a pair's sides could be swapped."""
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    return bootstrap(lambda xy, xx, yy: xy / np.sqrt(xx * yy), [x * y, x * x, y * y], groups)


def spearman(x: ArrayLike, y: ArrayLike, groups: Groups = None) -> Estimate:
    missing = np.isnan(np.asarray(x, dtype=float) + np.asarray(y, dtype=float))
    a, b = (pd.Series(np.where(missing, np.nan, values)).rank().to_numpy() for values in (x, y))

    def pearson(n: Any, a: Any, b: Any, ab: Any, aa: Any, bb: Any) -> Any:
        return (n * ab - a * b) / np.sqrt((n * aa - a * a) * (n * bb - b * b))

    return bootstrap(pearson, [np.ones(len(a)), a, b, a * b, a * a, b * b], groups)


def refitted(statistic: Callable[[np.ndarray], float], groups: np.ndarray, draws: int = 100) -> Estimate:
    """For a share that is fitted, not summed, from a weight for each row. Its normal interval is cut at 0 and 1."""
    group, names = pd.factorize(groups)
    value = statistic(np.ones(len(group)))
    if len(names) < MIN_GROUPS:
        return Estimate(value, n=len(names))
    error = float(np.std([statistic(counts[group]) for counts in _resampling_counts(len(names))[:draws]]))
    return _normal(value, error, len(names), 0, 1)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Of two independent estimates. Its `n` is the number of paired prompts that the two samples are worth."""
    if first.error is None or second.error is None:
        return Estimate()
    error = float(np.hypot(first.error, second.error))
    welch = 1 + error**4 / (sum((one.error or 0) ** 4 / max(one.n - 1, 1) for one in (first, second)) or np.inf)
    # A p-value is at least the chance of the two most extreme ways to deal the prompts into the two samples.
    dealings = -(special.betaln(first.n + 1, second.n + 1) + np.log(first.n + second.n + 1)) / np.log(2)
    n = max(min(first.n, second.n), int(min(welch if error else np.inf, dealings)))
    return _normal(float(first) - float(second), error, n)


def significant(estimates: Mapping[str, Estimate], alpha: float = ALPHA) -> set[str]:
    """The names whose estimates differ from zero after Holm's correction for testing them all."""
    tested = sorted((estimate.p_value, name) for name, estimate in estimates.items() if estimate.error is not None)
    passed = set()
    for rank, (p_value, name) in enumerate(tested):
        if p_value > alpha / (len(tested) - rank):
            break
        passed.add(name)
    return passed


def alpha_for_look(look: int) -> float:
    """The level for the `look`-th repeat of a test, from 1. However many follow, the levels add up to 5% at most."""
    return ALPHA / (look * (look + 1))


def _effective_size(
    estimate: Estimate, values: ArrayLike, weights: ArrayLike, groups: Groups, cautious: bool = False
) -> float:
    """How many independent rows would give this bootstrap error: from one for each prompt to all of the rows.

    `cautious` lowers it for the doubt about that error itself, for an interval that does not use Student's t.
    """
    values, weights = np.asarray(values, dtype=float), np.asarray(weights, dtype=float)
    present = np.isfinite(values) & (weights > 0)
    values, weights = values[present], weights[present]
    group = np.arange(len(values)) if groups is None else pd.factorize(np.array(groups, object)[present])[0]
    # Kish's count, by which a few heavy prompts are worth less than as many equal ones.
    prompts, rows = (float(part.sum() ** 2 / (part @ part)) for part in (np.bincount(group, weights), weights))
    if not estimate.error or estimate.error < 1e-9:
        return prompts
    variance = np.average((values - float(estimate)) ** 2, weights=weights)
    size = variance / estimate.error**2
    if cautious:
        # Only the prompts with an unusual row, such as a loss among wins, show how far such rows come together.
        freedom = np.clip(len(np.unique(group[values != np.median(values)])), 1, estimate.n - 1)
        size *= (special.stdtrit(len(values) - 1, ALPHA / 2) / special.stdtrit(freedom, ALPHA / 2)) ** 2
    return float(np.clip(size, prompts, rows))


def _among(values: ArrayLike, allowed: Sequence[float]) -> bool:
    values = np.asarray(values, dtype=float)
    return bool(np.isin(values[np.isfinite(values)], allowed).all())


def _normal(value: float, error: float, n: int, least: float = -np.inf, most: float = np.inf) -> Estimate:
    reach = float(special.stdtrit(n - 1, 1 - ALPHA / 2)) * error
    return Estimate(value, max(least, value - reach), min(most, value + reach), error, n)


@lru_cache(maxsize=8)
def _resampling_counts(blocks: int) -> np.ndarray:
    # A generator of its own, so that measuring never disturbs a training run's random stream.
    return np.random.default_rng(0).multinomial(blocks, np.full(blocks, 1 / blocks), DRAWS).astype(float)
