"""Trainings that are stages of longer work: each is done once, and continued if it was cut short."""

import copy
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.augment.generated import PAIRS_FILE
from robust_rlhf.memorization.history import HISTORY_FILE
from robust_rlhf.pipeline.trainings import release_memory, training_settings
from robust_rlhf.report.results import TrainingResult
from robust_rlhf.report.training import training_page
from robust_rlhf.scoring import processes
from robust_rlhf.storage import fingerprint, read_json, write_json
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.augment_sources import parse_sources
from robust_rlhf.trainers.resuming import LAST
from robust_rlhf.workspace import rows_fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """`key` is a hash of all that the training in this folder depends on."""

    key: str


def trained_once(folder: Path, key: str, build: Callable[[], Any]) -> TrainingResult:
    """`build` makes a trainer that writes to `folder`. `result.json` comes last, and so marks a finished training."""
    if not processes.on_main(lambda: _is_finished(folder, key)):
        trainer = build()
        trainer.args.resume_from_checkpoint = LAST
        launch.start_new_tracker_run()
        result = launch.train_and_save(trainer)
        processes.on_main(lambda: training_page(result).save(folder, result))
        del trainer
        release_memory()
    return read_json(folder / "result.json", TrainingResult)


def train_reward_model(
    model: Any, args: Any, train: Dataset, held_out: Dataset | None, folder: Path, **changes: Any
) -> TrainingResult:
    """Train with a copy of `args`, a `RobustRewardConfig`, that has `changes` and writes to `folder`."""
    args = copy.copy(args)
    name = folder.name if args.run_name in (None, args.output_dir) else f"{args.run_name}-{folder.name}"
    vars(args).update(changes, output_dir=str(folder), run_name=name, resume_from_checkpoint=None)
    if held_out is None:
        args.eval_strategy, args.do_eval = type(args.eval_strategy)("no"), False
    injected = [
        Path(name, PAIRS_FILE) if Path(name).is_dir() else Path(name) for name in parse_sources(args.augment or [])[0]
    ]
    data = [rows_fingerprint(rows) for rows in (train, held_out or [])]
    kept = [args.stop_on_memorization, args.watch_memorization, args.load_best_model_at_end, args.metric_for_best_model]
    key = fingerprint(training_settings(model, args), kept, data, [f.read_bytes() for f in injected if f.is_file()])
    return trained_once(folder, key, lambda: launch.reward_trainer(copy.copy(model), args, train, held_out))


def local_weights(name: str) -> list[tuple[int, int]]:
    """The size and time of a local model's weights, by which one that was trained again in place is noticed."""
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(Path(name).glob("*.safetensors"))]


def _is_finished(folder: Path, key: str) -> bool:
    """A folder that holds another training is made ready for this one."""
    note, result = folder / "stage.json", folder / "result.json"
    if not note.exists() or read_json(note, Stage).key != key:
        if note.exists():
            logger.warning("The settings or data of %s have changed, so it is trained again.", folder)
        for stale in (result, folder / "adapter_config.json", folder / HISTORY_FILE):
            stale.unlink(missing_ok=True)
        for checkpoint in folder.glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        write_json(note, Stage(key))
    return result.exists()
