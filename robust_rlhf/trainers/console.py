"""Keeps the terminal readable: the trainer prints every logged value, and we log dozens."""

from functools import partial
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer

_OURS = ("memorization/", "shortcuts/", "drift/", "augment/")
_HEADLINES = ("memorization/gap", "memorization/final_gap", "shortcuts/length/reliance", "drift/kl", "drift/words")


def print_headlines_only(trainer: Trainer) -> None:
    """Trackers and `trainer.state.log_history` still get everything."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, PrinterCallback | ProgressCallback) and "on_log" not in vars(callback):
            callback.on_log = partial(_brief, callback.on_log)


def _brief(on_log: Any, *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    shown = {k: v for k, v in logs.items() if k.endswith(_HEADLINES) or not any(group in k for group in _OURS)}
    return on_log(*args, logs=shown, **kwargs)
