"""`robust_rlhf.json`: what a checkpoint must remember beyond its weights."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from robust_rlhf import scoring
from robust_rlhf.conversation import Style
from robust_rlhf.scoring.penalty import Penalty
from robust_rlhf.scoring.shown import Reasoning
from robust_rlhf.storage import fingerprint, read_json, stored, write_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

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
