"""What a trainer has measured, as a result and as the lines that end its training. Nothing is scored again."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.stats import binomtest
from transformers import Trainer

from robust_rlhf.data.pairs import TEXT_COLUMNS
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.drift.meter import DriftResult
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.io.storage import stored
from robust_rlhf.report.training import HeldOut, Setting, training_summary
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import Estimate
from robust_rlhf.text.conversation import Text
from robust_rlhf.trainers.arguments import tokenizer_of
from robust_rlhf.trainers.preparation import as_written, sample_rows
from robust_rlhf.trainers.trl_private import best_step

logger = logging.getLogger(__name__)

_HELD_OUT_SAMPLE, _TRAINING_SAMPLE = 5000, 20_000


@stored("TrainingResult")
@dataclass(frozen=True)
class TrainingResult:
    """`log` is the trainer's history, `alarms` the step of each shortcut alarm, and `dropped` the overlong pairs."""

    model: str
    steps: int
    log: list[dict[str, float | None]]
    alarms: dict[str, int]
    dropped: dict[str, dict[str, int]]
    drift: DriftResult | None = None

    def series(self, name: str) -> tuple[list[float], list[float]]:
        rows = [(row["step"], row.get(name)) for row in self.log]
        known = [(step, value) for step, value in rows if step is not None and value is not None]
        return [step for step, _ in known], [value for _, value in known]


def saved_summary(trainer: Trainer, result: TrainingResult, dataset: str | None = None) -> list[str]:
    return training_summary(result, replace(setting_of(trainer), saved=True, dataset=dataset))


def log_summary(trainer: Trainer, result: TrainingResult) -> None:
    """For a stage of longer work, whose own verdict comes later."""
    if logger.isEnabledFor(logging.INFO) and trainer.is_world_process_zero():
        logger.info("%s", "\n".join([str(trainer.args.output_dir), *saved_summary(trainer, result)[:-1]]))


def training_result(trainer: Trainer) -> TrainingResult:
    return TrainingResult(
        model=trainer.accelerator.unwrap_model(trainer.model).config.name_or_path,
        steps=trainer.state.global_step,
        log=[{k: float(v) for k, v in row.items() if isinstance(v, int | float)} for row in trainer.state.log_history],
        alarms=_of_callback(trainer, "shortcut_alarms") or {},
        dropped=getattr(trainer, "dropped", {}),
        drift=_of_callback(trainer, "drift_result"),
    )


def setting_of(trainer: Trainer) -> Setting:
    on_pairs = not hasattr(trainer, "reward_funcs") and not hasattr(trainer, "policy_model")
    offset, injected = getattr(trainer, "offset", None), getattr(trainer, "augmentation", None)
    repairs = [f"an offset for {', '.join(trainer.options.shortcut_offset)}"] if offset else []
    repairs += [f"injected pairs ({', '.join(injected)})"] if injected else []
    return Setting(
        folder=str(trainer.args.output_dir),
        is_policy=not on_pairs or trainer.accelerator.unwrap_model(trainer.model).can_generate(),
        on_pairs=on_pairs,
        held_out=_held_out(trainer) if on_pairs else None,
        repairs=tuple(repairs),
        seen_error=_of_callback(trainer, "final_sampling_error") or 0.0,
    )


def _of_callback(trainer: Trainer, name: str) -> Any:
    """The attribute of the first callback that has it."""
    return next((getattr(one, name) for one in trainer.callback_handler.callbacks if hasattr(type(one), name)), None)


def _held_out(trainer: Trainer) -> HeldOut | None:
    """From an evaluation of the model that is kept, else the callback's final pass, or else an earlier evaluation."""
    data, prefix = trainer.eval_dataset, "eval"
    if isinstance(data, dict) and data:
        prefix, data = next((f"eval_{name}", part) for name, part in data.items())
    if data is None:
        return None
    log, kept = trainer.state.log_history, best_step(trainer) or trainer.state.global_step
    names = f"{prefix}_accuracy", f"{prefix}_rewards/accuracies"
    evaluated = {row["step"]: row[name] for row in log for name in names if name in row}
    final = log[-1].get("memorization/final_unseen_accuracy") if log else None
    if kept not in evaluated and final is not None:
        return _beside_baselines(trainer, _of_callback(trainer, "final_held_out"), final)
    if not evaluated:
        return HeldOut(Estimate())
    step = kept if kept in evaluated else max(evaluated)
    return replace(_beside_baselines(trainer, data, evaluated[step]), step=None if step == kept else step)


def _beside_baselines(trainer: Trainer, data: Any, accuracy: float) -> HeldOut:
    rows = sample_rows(data.with_format(None), _HELD_OUT_SAMPLE) if isinstance(data, Dataset) else []
    if not (rows := [row for row in rows if not row.get("tie")]) or not np.isfinite(accuracy):
        return HeldOut(Estimate(accuracy if np.isfinite(accuracy) else None))
    if "chosen" in rows[0]:
        texts = [pair_texts(as_written(row, tokenizer_of(trainer))) for row in rows]
        gaps = PairFeatures(("length",)).gaps(rows, texts)["length"].tolist()
        numbers = conversation_numbers([*(text[0] for text in texts), *_training_prompts(trainer)])
        held_out, trained = numbers[: len(texts)], numbers[len(texts) :]
        prompts, leaked = len(set(held_out)), float(np.isin(held_out, trained).mean())
    else:
        leaked = 0.0
        gaps, prompts = [len(row["chosen_ids"]) - len(row["rejected_ids"]) for row in rows], len(rows)
    # Only the mean is logged, so each prompt counts as one trial, which errs on the wide side.
    low, high = binomtest(round(accuracy * prompts), prompts).proportion_ci()
    estimate = Estimate(accuracy, min(low, accuracy), max(high, accuracy), n=prompts)
    return HeldOut(estimate, float(wins(gaps).mean()), leaked=leaked)


def _training_prompts(trainer: Trainer) -> list[Text]:
    data = trainer.train_dataset
    if not isinstance(data, Dataset) or "chosen" not in data.column_names:
        return []
    texts = data.with_format(None).select_columns([name for name in TEXT_COLUMNS if name in data.column_names])
    return [pair_texts(as_written(row, tokenizer_of(trainer)))[0] for row in sample_rows(texts, _TRAINING_SAMPLE)]
