"""What a saved reward keeps beside any weights: a penalty, `robust_rlhf.json`, and the spec in `reward.json`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pydantic
from huggingface_hub import cached_assets_path

from robust_rlhf import scoring
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import BUILT_IN, BY_FIRST_SPLITTER, FIRST_SPLITTER, FeatureSet, measure
from robust_rlhf.io.storage import fingerprint, read_json, stored, write_json
from robust_rlhf.io.workspace import require_replaceable
from robust_rlhf.scoring.encoding import Reasoning
from robust_rlhf.text.conversation import Style, Text

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

PART = "part:"
"""Starts the name of a curve's feature that is not in the text: the score of one part of a weighted sum or a rubric."""


@dataclass(frozen=True)
class PenaltyCurve:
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

    def times(self, factor: float) -> "PenaltyCurve":
        return replace(self, slope=factor * self.slope, changes=tuple(factor * change for change in self.changes))


@dataclass(frozen=True)
class Penalty:
    """reward = gain * the head's score - the curves' sum - constant. The head itself stays as it was.

    `marks` are the discovered features that the curves name. They are data, so they are saved with the penalty.
    """

    curves: tuple[PenaltyCurve, ...]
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


NOTES_FILE = "robust_rlhf.json"

Method = Literal["projection", "leace", "penalty"]


@dataclass(frozen=True)
class Origin:
    """The model, vocabulary and chat template that something was trained or fitted with."""

    model: str
    vocabulary: str
    template: str

    @classmethod
    def of(cls, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> "Origin":
        return cls(model.config.name_or_path, fingerprint(tokenizer.get_vocab()), fingerprint(tokenizer.chat_template))

    def warn_if_changed(self, now: "Origin") -> None:
        for part, name in (("vocabulary", "vocabulary"), ("template", "chat template")):
            if getattr(self, part) != getattr(now, part):
                logger.warning("The %s is not the one that %s was trained or shaped with.", name, now.model)


@dataclass(frozen=True)
class Recipe:
    """One shaping. `features` are the surface features of its biases, from which it can be fitted again on rollouts."""

    method: Method
    strength: float
    biases: tuple[str, ...]
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        name = {"projection": "null-space projection", "leace": "LEACE", "penalty": "a fitted penalty"}[self.method]
        return f"{name} at strength {self.strength:g}"


@stored("CheckpointNotes")
@dataclass(frozen=True)
class CheckpointNotes:
    """`raw_weight` and `raw_bias` are the head as it was before `shapings`. `trained_perturbations` names those of
    the audit that were injected in training. `head` weighs the outputs of a model that was saved with several.
    `variant` is in the name of the weights' file, if plain `transformers` would give other scores than ours."""

    origin: Origin
    style: Style | None = None
    append_eos: bool = True
    text_pair: bool = False
    penalty: Penalty | None = None
    offset: dict[str, float] | None = None
    shapings: tuple[Recipe, ...] = ()
    raw_weight: tuple[float, ...] = ()
    raw_bias: float | None = None
    trained_perturbations: tuple[str, ...] = ()
    head: tuple[float, ...] | None = None
    reasoning: Reasoning = "template"
    ends_at_eos: bool = False
    variant: str | None = None

    def save(self, folder: str | Path) -> None:
        write_json(Path(folder, NOTES_FILE), self)

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "CheckpointNotes | None":
        path = scoring.optional_file(name, NOTES_FILE, revision)
        return read_json(path, cls) if path else None

    @classmethod
    def beside(cls, config: "PreTrainedConfig") -> "CheckpointNotes | None":
        """The notes of the checkpoint that a model was loaded from, which may be gone by now."""
        with suppress(OSError):
            return cls.find(config.name_or_path) if config.name_or_path else None
        return None


REWARD_FILE = "reward.json"


@stored("SavedReward")
@dataclass(frozen=True)
class SavedReward:
    spec: dict[str, Any]


def save_reward(folder: str | Path, spec: dict[str, Any]) -> None:
    require_no_model(folder)
    require_replaceable(Path(folder), [REWARD_FILE])
    write_json(Path(folder, REWARD_FILE), SavedReward(spec))
    with suppress(OSError):
        _receipt(folder).touch()


def was_saved_here(folder: str | Path) -> bool:
    """Whether this user wrote the file that is now in `folder`, and did not download it."""
    with suppress(OSError):
        return _receipt(folder).exists()
    return False


def require_no_model(folder: str | Path) -> None:
    if any(Path(folder, name).exists() for name in ("config.json", "adapter_config.json")):
        raise ConfigError(f"{folder} holds a model, which this reward would hide. Choose another folder.")


def saved_spec(folder: str | Path) -> dict[str, Any] | None:
    file = Path(folder, REWARD_FILE)
    return read_json(file, SavedReward).spec if file.is_file() else None


def _receipt(folder: str | Path) -> Path:
    file = Path(folder, REWARD_FILE).resolve()
    return cached_assets_path("robust_rlhf", "saved") / fingerprint(str(file), file.read_bytes().hex())
