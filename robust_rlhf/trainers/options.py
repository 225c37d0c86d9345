"""The options that our pair trainers add to TRL's configs."""

import math
from dataclasses import dataclass, fields

from transformers import TrainingArguments

from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import option
from robust_rlhf.trainers.augment_options import AugmentOptions


@dataclass(kw_only=True)
class PairOptions(AugmentOptions):
    watch_memorization: bool = option(
        True, "Record every pair's margin, and log the gap between seen and unseen pairs."
    )
    watch_final_pairs: int | None = option(None, "How many seen pairs to score again after training, if not all.")
    watch_shortcuts: bool = option(True, "Log the model's reliance on each surface feature.")
    watch_columns: list[str] | None = option(None, "Metadata to watch too, such as `model` or `annotator`.")
    watch_probes: list[str] | None = option(None, "Biases to probe during reward training, within 5%% of the time.")
    shortcut_offset: list[str] | None = option(
        None, "Features or metadata whose share of the label is added to the margin in training, and dropped after."
    )
    tie_weight: float = option(1.0, "The weight of a tie's loss, against 1 for a preference.")
    margin_scale: float = option(
        0.0, "Ask the winner to lead by this much for each point of the data's score gap or strength of preference."
    )
    stop_on_memorization: bool = option(
        False, "Stop training when memorization outruns generalisation. Needs held-out pairs."
    )
    show_training_text: bool = option(
        False, "Show the text of the most memorized pairs in the reward model's card and in W&B, not only their ids."
    )

    @staticmethod
    def of(args: TrainingArguments) -> "PairOptions":
        """Our options in `args`. A stock config gives the defaults."""
        options = PairOptions(**{f.name: getattr(args, f.name) for f in fields(PairOptions) if hasattr(args, f.name)})
        if options.tie_weight < 0:
            raise ConfigError(f"tie_weight must be 0 or more, not {options.tie_weight}.")
        if not 0 <= options.margin_scale < math.inf:
            raise ConfigError(f"margin_scale must be 0 or more, not {options.margin_scale}.")
        for name in ("watch_columns", "watch_probes", "shortcut_offset", "augment"):
            if isinstance(getattr(options, name), str):
                setattr(options, name, [getattr(options, name)])
        return options
