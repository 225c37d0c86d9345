"""Trainings that are stages of longer work: each is done once, and continued if it was cut short."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf import migrations
from robust_rlhf.damage import damaged_files
from robust_rlhf.pipeline.trainings import release_memory, training_settings
from robust_rlhf.progress import printing_to_log
from robust_rlhf.report.results import TrainingResult
from robust_rlhf.report.training import training_page
from robust_rlhf.scoring import processes
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.settings import ALL_SETTINGS, Settings
from robust_rlhf.storage import fingerprint, is_scratch, read_json, stored, write_json
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.defaults import options_of
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.resuming import LAST
from robust_rlhf.trainers.reward import RobustRewardConfig
from robust_rlhf.trainers.summary import log_summary
from robust_rlhf.workspace import rows_fingerprint

logger = logging.getLogger(__name__)

STAGE_FILE, EARLIER = "stage.json", "earlier"
# These decide which step's weights a stage ends with, or what it records.
_ENDING = ("stop_on_memorization", "watch_memorization", "load_best_model_at_end", "metric_for_best_model")


@stored("Stage", version=3)
@dataclass(frozen=True)
class Stage:
    """A hash of each setting of the training in this folder. Version 1 has only `key`, one hash of them all."""

    settings: dict[str, str] = field(default_factory=dict)
    defaults: list[str] = field(default_factory=list)
    key: str | None = None


def trained_once(
    folder: Path, settings: Settings, build: Callable[[], Any], resume_from: str | None = None
) -> TrainingResult:
    """`build` makes a trainer that writes to `folder`. `result.json` comes last, and so marks a finished training.

    It goes on from `resume_from`, if the user has named a checkpoint, and otherwise from the stage's own last one.
    """
    moved_to = processes.on_main(lambda: _make_ready(folder, settings))
    if moved_to and resume_from and Path(resume_from).resolve().is_relative_to(folder.resolve()):
        resume_from = str(moved_to / Path(resume_from).resolve().relative_to(folder.resolve()))
    if not processes.on_main(lambda: _is_finished(folder)):
        with printing_to_log():
            trainer = build()
            trainer.args.resume_from_checkpoint = resume_from or LAST
            launch.start_new_tracker_run()
            result = launch.train_and_save(trainer)
        processes.on_main(lambda: training_page(result).save(folder, result))
        log_summary(trainer, result)
        del trainer
        release_memory()
    return read_json(folder / "result.json", TrainingResult)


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
    settings = Settings({"dataset": rows_fingerprint(train), "held-out dataset": rows_fingerprint(held_out or [])})
    settings |= stage_settings(model, args)
    settings |= migrations.reward_stage(
        model, args, options_of, settings.facts["injected pairs"], train, held_out or []
    )
    build = partial(launch.reward_trainer, copy.copy(model), args, train, held_out, unseen)
    return trained_once(folder, settings, build, resume_from)


def stage_settings(model: ModelConfig, args: Any) -> Settings:
    return training_settings(model, args) | options_of(args, _ENDING.__contains__)


def load_trained(model: ModelConfig, args: RobustRewardConfig, folder: Path) -> RewardModel:
    """What `train_reward_model` wrote, read with the length and the quantisation that it was trained with."""
    reward = RewardModel.from_pretrained(
        folder,
        max_length=args.max_length,
        trust_remote_code=args.trust_remote_code,
        quantization_config=launch.get_quantization_config(model),
    ).with_disk_cache()
    return reward.across_processes() if processes.process_count() > 1 else reward


def _make_ready(folder: Path, settings: Settings) -> Path | None:
    """Leave only this training in `folder`. Returns where another that it held has gone, since none is ever deleted."""

    def objection(place: Path) -> str | None:
        if not (place / STAGE_FILE).exists():
            return "has no record of its settings"
        stage = read_json(place / STAGE_FILE, Stage)
        noted = {ALL_SETTINGS: fingerprint(stage.key)} if stage.key else stage.settings
        changed = settings.changed_since(noted, stage.defaults)
        return f"was trained with another {', '.join(changed)}" if changed else None

    earlier, moved_to = folder.parent / EARLIER, None
    if not all(map(is_scratch, folder.glob("*"))) and (why := objection(folder)):
        moved_to = next(place for n in count(1) if not (place := earlier / f"{folder.name}.{n}").exists())
        earlier.mkdir(exist_ok=True)
        folder.rename(moved_to)
        logger.warning("%s %s. It is kept in %s, and comes back if you return to its settings.", folder, why, moved_to)
    if not folder.exists() and (
        same := next((place for place in sorted(earlier.glob(f"{folder.name}.*")) if not objection(place)), None)
    ):
        logger.info("%s was trained with these settings, so it is used as %s.", same, folder)
        same.rename(folder)
    write_json(folder / STAGE_FILE, Stage(settings.hashes(), sorted(settings.defaults)))
    return moved_to


def _is_finished(folder: Path) -> bool:
    if not (folder / "result.json").exists():
        return False
    lost = [file.name for file in damaged_files(folder)] or ([] if any(folder.glob("*.safetensors")) else ["the model"])
    if lost:
        logger.warning("In %s, %s is damaged or missing, so it is made again.", folder, lost[0])
        (folder / "result.json").unlink()
        for file in damaged_files(folder):
            file.unlink()
    return not lost
