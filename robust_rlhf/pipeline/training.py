"""Trainings that are stages of longer work: each is done once, and continued if it was cut short."""

import copy
import dataclasses
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers.trainer_utils import get_last_checkpoint

from robust_rlhf.report.results import TrainingResult
from robust_rlhf.report.training import training_page
from robust_rlhf.scoring import processes
from robust_rlhf.storage import read_json
from robust_rlhf.trainers import launch

# Settings that change where results go or how fast they come, and not what they are.
_INCIDENTAL = {"output_dir", "run_name", "report_to", "logging_dir", "disable_tqdm", "local_rank", "hub_token"}
_INCIDENTAL |= {"save_strategy", "save_steps", "save_total_limit", "resume_from_checkpoint", "dataloader_num_workers"}


def trained_once(folder: Path, build: Callable[[], Any]) -> TrainingResult:
    """`build` makes a trainer that writes to `folder`. `result.json` comes last, and so marks a finished training."""
    if not (folder / "result.json").exists():
        trainer = build()
        if folder.is_dir() and not hasattr(trainer, "policy_model"):
            trainer.args.resume_from_checkpoint = get_last_checkpoint(folder)
        launch.start_new_tracker_run()
        result = launch.train_and_save(trainer)
        processes.on_main(lambda: training_page(result).save(folder, result))
        del trainer
        gc.collect()
    return read_json(folder / "result.json", TrainingResult)


def train_reward_model(
    model: Any, args: Any, train: Dataset, held_out: Dataset | None, folder: Path, **changes: Any
) -> TrainingResult:
    """Train with a copy of `args`, a `RobustRewardConfig`, that has `changes` and writes to `folder`."""
    args = copy.copy(args)
    vars(args).update(changes, output_dir=str(folder), run_name=folder.name, resume_from_checkpoint=None)
    if held_out is None:
        args.eval_strategy, args.do_eval = type(args.eval_strategy)("no"), False
    return trained_once(folder, lambda: launch.reward_trainer(copy.copy(model), args, train, held_out))


def settings_of(*configs: Any) -> dict[str, Any]:
    """The fields of flag dataclasses that decide a result, for `require_same_work`."""
    fields = {field.name: getattr(config, field.name) for config in configs for field in dataclasses.fields(config)}
    return {name: value for name, value in fields.items() if name not in _INCIDENTAL and not name.startswith("_")}
