"""An explicit penalty on measured features of the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pydantic

from robust_rlhf.conversation import Text
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import BUILT_IN, BY_FIRST_SPLITTER, FIRST_SPLITTER, FeatureSet, measure

PART = "part:"
"""Starts the name of a curve's feature that is not in the text: the score of one part of a weighted sum or a rubric."""


@dataclass(frozen=True)
class Curve:
    """A piecewise-linear function of one feature: slope * x + sum of change * max(0, x - knot).

    `splitter` is the version of the word splitter that it was fitted with, and goes on using.
    """

    feature: str
    slope: float
    knots: tuple[float, ...] = ()
    changes: tuple[float, ...] = ()
    splitter: Literal[1, 2] = field(default=2, repr=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _stored(cls, fields: Any) -> Any:
        return {"splitter": 1, **fields} if isinstance(fields, dict) else fields

    @property
    def measured_as(self) -> str:
        earlier = self.feature + FIRST_SPLITTER
        return earlier if self.splitter == 1 and earlier in BY_FIRST_SPLITTER else self.feature

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return hinges(values, self.knots) @ np.array([self.slope, *self.changes])

    def times(self, factor: float) -> "Curve":
        return replace(self, slope=factor * self.slope, changes=tuple(factor * change for change in self.changes))


@dataclass(frozen=True)
class Penalty:
    """reward = gain * the head's score - the curves' sum - constant. The head itself stays as it was.

    `marks` are the discovered features that the curves name. They are data, so they are saved with the penalty.
    """

    curves: tuple[Curve, ...]
    gain: float = 1.0
    constant: float = 0.0
    # A reward's identity hashes this class's repr, and a mark's name already holds the hash of its text.
    marks: tuple[Mark, ...] = field(default=(), repr=False)

    def __call__(self, scores: np.ndarray, prompts: Sequence[Text], answers: Sequence[Text]) -> np.ndarray:
        return self.apply(scores, self.measured(self.features, prompts, answers))

    def measured(
        self, names: Sequence[str], prompts: Sequence[Text], answers: Sequence[Text], features: FeatureSet = BUILT_IN
    ) -> dict[str, np.ndarray]:
        return dict(zip(names, measure(prompts, answers, names, features | self.marks).T, strict=True))

    def with_marks(self, available: Mapping[str, Mark]) -> "Penalty":
        known = {mark.name: mark for mark in self.marks} | dict(available)
        return replace(self, marks=tuple(known[name] for name in dict.fromkeys(self.features) if name in known))

    @property
    def features_to_supply(self) -> list[str]:
        """Those that must be built in, or be given by whoever loads the penalty."""
        return [name for name in self.text_features if name not in {mark.name for mark in self.marks}]

    @property
    def features(self) -> list[str]:
        return [curve.measured_as for curve in self.curves]

    @property
    def text_features(self) -> list[str]:
        return [name for name in self.features if not name.startswith(PART)]

    def weight_of(self, part: str) -> float:
        """What is left of one part of the reward, as a factor."""
        return self.gain - sum(curve.slope for curve in self.curves if curve.feature == PART + part)

    def apply(self, scores: np.ndarray, features: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.gain * scores - sum(curve(features[curve.measured_as]) for curve in self.curves) - self.constant

    def rescaled(self, scale: float, shift: float) -> "Penalty":
        """The penalty that gives `scale * reward + shift`."""
        curves = tuple(curve.times(scale) for curve in self.curves)
        return replace(self, curves=curves, gain=scale * self.gain, constant=scale * self.constant - shift)


def hinges(values: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    return np.stack([values, *(np.maximum(0, values - knot) for knot in knots)], axis=-1)
