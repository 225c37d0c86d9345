"""Trainings that are stages of longer work: each is done once, and continued if it was cut short."""

import copy
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.memorization.history import HISTORY_FILE
from robust_rlhf.pipeline.trainings import release_memory, training_settings
from robust_rlhf.report.results import TrainingResult
from robust_rlhf.report.training import training_page
from robust_rlhf.scoring import processes
from robust_rlhf.storage import fingerprint, read_json, write_json
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.resuming import LAST
from robust_rlhf.workspace import rows_fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """`key` is a hash of all that the training in this folder depends on."""

    key: str


def trained_once(folder: Path, key: str, build: Callable[[], Any], resume_from: str | None = None) -> TrainingResult:
    """`build` makes a trainer that writes to `folder`. `result.json` comes last, and so marks a finished training.

    `resume_from` is a checkpoint that the user has named. Otherwise training goes on from the stage's own last one.
    """
    named = resume_from not in (None, LAST)
    if not processes.on_main(lambda: _is_finished(folder, key, keep_checkpoints=named)):
        trainer = build()
        trainer.args.resume_from_checkpoint = resume_from or LAST
        launch.start_new_tracker_run()
        result = launch.train_and_save(trainer)
        processes.on_main(lambda: training_page(result).save(folder, result))
        del trainer
        release_memory()
    return read_json(folder / "result.json", TrainingResult)


def train_reward_model(
    model: Any,
    args: Any,
    train: Dataset,
    held_out: Dataset | None,
    folder: Path,
    *,
    unseen: Dataset | None = None,
    resume_from: str | None = None,
    **changes: Any,
) -> TrainingResult:
    """Train with a copy of `args`, a `RobustRewardConfig`, that has `changes` and writes to `folder`.

    No conversation of `unseen` is injected.
    """
    args = copy.copy(args)
    name = folder.name if args.run_name in (None, args.output_dir) else f"{args.run_name}-{folder.name}"
    vars(args).update(changes, output_dir=str(folder), run_name=name, resume_from_checkpoint=None)
    if held_out is None:
        args.eval_strategy, args.do_eval = type(args.eval_strategy)("no"), False
    data = [rows_fingerprint(rows) for rows in (train, held_out or [])]
    kept = [args.stop_on_memorization, args.watch_memorization, args.load_best_model_at_end, args.metric_for_best_model]
    key = fingerprint(training_settings(model, args), kept, data)
    build = partial(launch.reward_trainer, copy.copy(model), args, train, held_out, unseen)
    return trained_once(folder, key, build, resume_from)


def _is_finished(folder: Path, key: str, keep_checkpoints: bool) -> bool:
    """A folder that holds another training is made ready for this one."""
    note, result = folder / "stage.json", folder / "result.json"
    if not note.exists() or read_json(note, Stage).key != key:
        if note.exists():
            logger.warning("The settings or data of %s have changed, so it is trained again.", folder)
        for stale in (result, folder / "adapter_config.json", folder / HISTORY_FILE):
            stale.unlink(missing_ok=True)
        for checkpoint in [] if keep_checkpoints else folder.glob("checkpoint-*"):
            if note.exists():
                shutil.rmtree(checkpoint)
            else:
                # It is no stage's, so it is neither resumed nor deleted.
                checkpoint.rename(folder / f"earlier-{checkpoint.name}")
        write_json(note, Stage(key))
    return result.exists()
