"""The few figures to look at first in W&B, repeated in a section of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import wandb
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# W&B makes a section of each prefix, and this one sorts before `eval` and `train`.
SECTION = "at_a_glance"
_FINAL_PASS = "memorization/final_unseen_accuracy"
_COPIES = {
    "held_out_accuracy": ("eval_accuracy", "eval_rewards/accuracies", _FINAL_PASS),
    "memorization_gap": ("memorization/gap", "eval_memorization/gap", "memorization/final_gap"),
    "kl": ("drift/kl",),
    "words": ("drift/words",),
    "judge": ("drift/judge",),
}
_COUNTS = ("shortcuts/alarms", "drift/alarms", "drift/paid_alerts")


def headlines(logs: Mapping[str, float]) -> dict[str, float]:
    found = {name: logs[key] for name, keys in _COPIES.items() for key in keys if key in logs}
    if counts := [logs[key] for key in _COUNTS if key in logs]:
        found["alarms"] = sum(counts)
    reliances = [value for key, value in logs.items() if key.startswith("shortcuts/") and key.endswith("/reliance")]
    if reliances:
        found["largest_reliance"] = max(map(abs, reliances))
    return found


class HeadlineCallback(TrainerCallback):
    _evaluated_at: int | None = None

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        found = headlines(logs)
        if _FINAL_PASS in logs and self._evaluated_at == state.global_step:
            # The final pass reads only some of the held-out pairs.
            del found["held_out_accuracy"]
        elif "held_out_accuracy" in found:
            self._evaluated_at = state.global_step
        _log(args, state, found)


def show_headlines(trainer: Trainer) -> None:
    callbacks = trainer.callback_handler.callbacks
    if "wandb" in trainer.args.report_to and not any(isinstance(own, HeadlineCallback) for own in callbacks):
        trainer.add_callback(HeadlineCallback())


def show_summary(trainer: Trainer, lines: Sequence[str]) -> None:
    """Each of `lines` is a label, a colon and a text."""
    if wandb.run is not None:
        table = wandb.Table(["Line", "Says"], data=[line.split(": ", 1) for line in lines])
        _log(trainer.args, trainer.state, {"summary": table})


def _log(args: TrainingArguments, state: TrainerState, values: Mapping[str, Any]) -> None:
    if values and state.is_world_process_zero and "wandb" in args.report_to and wandb.run is not None:
        named = {f"{SECTION}/{name}": value for name, value in values.items()}
        wandb.run.log(named | {"train/global_step": state.global_step})
