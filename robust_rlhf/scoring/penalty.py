"""An explicit penalty on measured features of the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robust_rlhf.conversation import Text
from robust_rlhf.features.surface import measure


@dataclass(frozen=True)
class Curve:
    """A piecewise-linear function of one feature: slope * x + sum of change * max(0, x - knot)."""

    feature: str
    slope: float
    knots: tuple[float, ...] = ()
    changes: tuple[float, ...] = ()

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return hinges(values, self.knots) @ np.array([self.slope, *self.changes])


@dataclass(frozen=True)
class Penalty:
    """What is subtracted from the head's reward: the curves' sum, plus a constant that keeps the mean reward."""

    curves: tuple[Curve, ...]
    constant: float = 0.0

    def __call__(self, prompts: Sequence[Text], answers: Sequence[Text]) -> np.ndarray:
        return self.of_features(dict(zip(self.features, measure(prompts, answers, self.features).T, strict=True)))

    @property
    def features(self) -> list[str]:
        return [curve.feature for curve in self.curves]

    def of_features(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.sum([curve(features[curve.feature]) for curve in self.curves], axis=0) + self.constant

    def scaled(self, factor: float) -> "Penalty":
        curves = (
            Curve(curve.feature, factor * curve.slope, curve.knots, tuple(factor * c for c in curve.changes))
            for curve in self.curves
        )
        return Penalty(tuple(curves), factor * self.constant)


def hinges(values: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    return np.stack([values, *(np.maximum(0, values - knot) for knot in knots)], axis=-1)
