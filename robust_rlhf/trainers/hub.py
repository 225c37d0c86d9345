"""Keeps users' text out of what a trainer uploads to the Hub, which is all of its output folder."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import Trainer

from robust_rlhf.storage import LOCK_FILE, SCRATCH
from robust_rlhf.trainers.trl_private import uploads_ignoring

# These quote prompts, or a policy's answers to them. `completions` is TRL's log of rollouts.
_QUOTING = ("result.json", "report.html", "drift.json", "drift_state.json", "ppo_reward.json", "completions/*")


def withholding_text(trainer: Trainer, upload: Callable[..., Any]) -> Callable[..., Any]:
    """`upload`, less the files that quote the user's text, unless the config has `show_training_text`."""

    @wraps(upload)
    def filtered(*args: Any, **kwargs: Any) -> Any:
        names = [LOCK_FILE, f"{SCRATCH}*", *(() if getattr(trainer.args, "show_training_text", False) else _QUOTING)]
        with uploads_ignoring([pattern for name in names for pattern in (name, f"*/{name}")]):
            return upload(*args, **kwargs)

    return filtered
