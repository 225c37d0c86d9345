"""Stages of longer work, such as trainings and searches: each is done once, and continued if it was cut short."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from datasets import Dataset

from robust_rlhf.damage import damaged_files
from robust_rlhf.pipeline.trainings import release_memory, training_settings
from robust_rlhf.progress import printing_to_log
from robust_rlhf.report.training import training_page
from robust_rlhf.scoring import processes
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.settings import Settings
from robust_rlhf.storage import read_json, write_json
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.defaults import options_of
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.resuming import LAST
from robust_rlhf.trainers.reward import RobustRewardConfig
from robust_rlhf.trainers.summary import TrainingResult, log_summary
from robust_rlhf.workspace import claimed, open_stage, rows_fingerprint

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RESULT = "result.json"
# These decide which step's weights a stage ends with, or what it records.
_ENDING = ("stop_on_memorization", "watch_memorization", "load_best_model_at_end", "metric_for_best_model")


def stage(folder: Path, settings: Settings, kind: type[T], build: Callable[[], T], needs: str = "*") -> T:
    """What `build` gives, which is called only if `folder` holds no finished work with these `settings`.

    `build` may leave files in `folder`, and go on from them after a kill. Its result, a stored `kind`, is written last
    and so marks the work as finished, provided that no file is damaged and one matches `needs`.
    """
    processes.on_main(lambda: open_stage(folder, settings))
    with ExitStack() as held:
        processes.on_main(lambda: held.enter_context(claimed(folder)))
        if not processes.on_main(lambda: _is_finished(folder, needs)):
            result = build()
            processes.on_main(lambda: write_json(folder / _RESULT, result))
    return read_json(folder / _RESULT, kind)


def trained_once(
    folder: Path, settings: Settings, build: Callable[[], Any], resume_from: str | None = None
) -> TrainingResult:
    """A stage that is a training. `build` makes a trainer that writes to `folder`.

    It goes on from `resume_from`, if the user has named a checkpoint, and otherwise from the stage's own last one.
    """
    is_inside = resume_from and Path(resume_from).resolve().is_relative_to(folder.resolve())
    if resume_from and is_inside and (moved_to := processes.on_main(lambda: open_stage(folder, settings))):
        resume_from = str(moved_to / Path(resume_from).resolve().relative_to(folder.resolve()))

    def train() -> TrainingResult:
        with printing_to_log():
            trainer = build()
            trainer.args.resume_from_checkpoint = resume_from or LAST
            launch.start_new_tracker_run()
            result = launch.train_and_save(trainer)
        processes.on_main(lambda: training_page(result).save(folder, result))
        log_summary(trainer, result)
        del trainer
        release_memory()
        return result

    return stage(folder, settings, TrainingResult, train, needs="*.safetensors")


def train_reward_model(
    model: ModelConfig,
    args: RobustRewardConfig,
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
    args.__dict__.update(changes, output_dir=str(folder), run_name=name, resume_from_checkpoint=None)
    if held_out is None:
        args.eval_strategy, args.do_eval = type(args.eval_strategy)("no"), False
    settings = Settings.of(rows_fingerprint, {"dataset": train, "held-out dataset": held_out or []})
    settings |= stage_settings(model, args)
    build = partial(launch.reward_trainer, copy.copy(model), args, train, held_out, unseen)
    return trained_once(folder, settings, build, resume_from)


def stage_settings(model: ModelConfig, args: Any) -> Settings:
    return training_settings(model, args) | options_of(args, _ENDING.__contains__)


def load_trained(model: ModelConfig, args: RobustRewardConfig, folder: Path) -> RewardModel:
    """What `train_reward_model` wrote, read with the length and the quantisation that it was trained with."""
    reward = RewardModel.from_pretrained(
        folder,
        max_length=args.max_length,
        features=args.features,
        trust_remote_code=args.trust_remote_code,
        quantization_config=launch.get_quantization_config(model),
    ).using(cache=True)
    return reward.across_processes() if processes.process_count() > 1 else reward


def _is_finished(folder: Path, needs: str) -> bool:
    if not (folder / _RESULT).exists():
        return False
    if (damaged := damaged_files(folder)) or not any(folder.glob(needs)):
        logger.warning("%s is damaged or missing, so it is made again.", damaged[0] if damaged else folder / needs)
        for file in {*damaged, folder / _RESULT}:
            file.unlink()
    return (folder / _RESULT).exists()
