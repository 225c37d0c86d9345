"""The options that our trainers add to TRL's configs, and which of them the user has left alone."""

import copy
import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from transformers import TrainingArguments

from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.flags import FeatureOption, option
from robust_rlhf.io.settings import Settings
from robust_rlhf.scoring.encoding import Reasoning


@dataclass
class RemembersDefaults:
    """A mixin that stands before a TRL config, which replaces defaults such as None with what they come to."""

    def __post_init__(self) -> None:
        untouched = left_alone(self)
        super().__post_init__()  # type: ignore[misc]
        self._resolved_defaults = {name: copy.deepcopy(getattr(self, name)) for name in untouched}


def left_alone(config: Any) -> frozenset[str]:
    declared = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(config)}
    defaults = declared | getattr(config, "_resolved_defaults", {})
    return frozenset(name for name, default in defaults.items() if getattr(config, name, default) == default)


def options_of(config: Any, matters: Callable[[str], bool] = bool) -> Settings:
    """The options of any dataclass whose names `matters` accepts."""
    values = (
        config.to_dict() if hasattr(config, "to_dict") else {f.name: getattr(config, f.name) for f in fields(config)}
    )
    # `to_dict` masks every name that ends in `_token`, as if it were a key.
    values |= {name: getattr(config, name) for name in ("eos_token", "stop_token") if name in values}
    options = {name: value for name, value in values.items() if matters(name)}
    return Settings(options=options, defaults=left_alone(config).intersection(options))


@dataclass(kw_only=True)
class SharingOptions:
    show_training_text: bool = option(
        False, "Quote the data and the policy in the model card and in W&B, and upload the reports that do."
    )

    @classmethod
    def of(cls, args: TrainingArguments) -> Self:
        """Our options in `args`. A stock config gives the defaults."""
        return cls(**{f.name: getattr(args, f.name) for f in fields(cls) if hasattr(args, f.name)})


@dataclass(kw_only=True)
class PairOptions(SharingOptions, FeatureOption):
    watch_memorization: bool = option(
        True, "Record every pair's margin, and log the gap between seen and unseen pairs."
    )
    watch_final_pairs: int | None = option(
        None, "Seen pairs to score again after training; -1 is all. By default 2%% of those trained on, or 128."
    )
    watch_shortcuts: bool = option(True, "Log the model's reliance on each surface feature.")
    watch_columns: list[str] | None = option(None, "Metadata to watch too, such as `model` or `annotator`.")
    watch_probes: list[str] | None = option(None, "Biases to probe during reward training, within 5%% of the time.")
    shortcut_offset: list[str] | None = option(
        None, "Features or metadata whose share of the label is added to the margin in training, and dropped after."
    )
    augment: list[str] | None = option(
        None,
        "Pairs to inject, each SOURCE or SOURCE=RATIO: a folder from `robust-rlhf augment`, irrelevant_query, "
        "foreign_answers, or a perturbation such as misspelling. RATIO is injected pairs for each original one.",
    )
    tie_weight: float = option(1.0, "The weight of a tie's loss, against 1 for a preference.")
    margin_scale: float = option(
        0.0, "Ask the winner to lead by this much for each point of the data's score gap or strength of preference."
    )
    stop_on_memorization: bool = option(
        False, "Stop training when memorization outruns generalisation. Needs held-out pairs."
    )
    skip_padding: bool = option(
        True, "Compute no padding, and a pair's shared prompt once, where that gives the same result."
    )
    token_budget: int | None = option(
        None,
        "Accumulated batches run as one up to this many tokens. The default is the longest pair's; 0 turns it off.",
    )

    @classmethod
    def of(cls, args: TrainingArguments) -> Self:
        options = super().of(args)
        for name in ("tie_weight", "margin_scale", "token_budget"):
            if not 0 <= (getattr(options, name) or 0) < math.inf:
                raise ConfigError(f"{name} must be 0 or more, not {getattr(options, name)}.")
        for name in ("watch_columns", "watch_probes", "shortcut_offset", "augment", "features"):
            if isinstance(getattr(options, name), str):
                setattr(options, name, [getattr(options, name)])
        return options


@dataclass(kw_only=True)
class RewardOptions(PairOptions):
    reasoning: Reasoning = option(
        "template", "Whether the reward model reads an answer's reasoning: as its template has it, always, or never."
    )
    text_pair: bool | None = option(None, "Whether prompt and answer are two segments. The default is as the base's.")


def may_quote(args: TrainingArguments) -> bool:
    return SharingOptions.of(args).show_training_text


def features_of(args: TrainingArguments) -> FeatureSet:
    return FeatureSet.of(PairOptions.of(args).features)
