"""Trainings whose model is thrown away: made from the user's config, which they leave unchanged."""

import copy
import gc
import hashlib
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback

from robust_rlhf.augment.generated import PAIRS_FILE
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.loading import load_tokenizer
from robust_rlhf.settings import Settings
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.augment_sources import parse_sources
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig
from robust_rlhf.trainers.same_training import same_training

# Such a training saves, pushes and reports nothing.
_UNOBSERVED = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "logging_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "report_to": [],
    "resume_from_checkpoint": None,
    "watch_memorization": False,
    "watch_shortcuts": False,
    "stop_on_memorization": False,
}


def stand_in(name: str, args: RobustRewardConfig, learning_rate: float = 1e-4) -> tuple[Any, Any]:
    """The model and config of a small model that stands in for a large one: all its weights, for three epochs."""
    args = copy.deepcopy(args)
    args.num_train_epochs, args.max_steps, args.learning_rate = 3, -1, learning_rate
    args.model_init_kwargs = args.eos_token = args.pad_token = None
    args.chat_template_path = None if load_tokenizer(name, None, args.trust_remote_code).chat_template else "plain"
    return launch.ModelConfig(model_name_or_path=name), args


def unobserved_trainer(
    model: ModelConfig,
    args: RobustRewardConfig,
    train: Dataset,
    held_out: Dataset | None,
    unseen: Dataset | None,
    **changes: Any,
) -> Any:
    """A trainer on copies of `model` and `args`, which trainers change, that writes and prints nothing of its own."""
    args = copy.deepcopy(args)
    for name, value in (_UNOBSERVED | changes).items():
        setattr(args, name, value)
    trainer = launch.reward_trainer(copy.deepcopy(model), args, train, held_out, unseen)
    trainer.remove_callback(PrinterCallback)
    trainer.prints_summary = False
    return trainer


def release_memory() -> None:
    """A trainer and its callbacks point at each other, so its model would still fill the GPU as the next one loads."""
    if torch.accelerator.is_available():
        gc.collect()
        torch.get_device_module().empty_cache()


def pairs_per_step(args: RobustRewardConfig) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def training_settings(model: ModelConfig, args: RobustRewardConfig) -> Settings:
    """Everything that decides what a training learns, other than its data. Files count by content, not by path."""
    sources, ratios = parse_sources(getattr(args, "augment", None) or [])
    files = [path / PAIRS_FILE if path.is_dir() else path for path in map(Path, sources)]
    facts = {
        "mix of injected pairs": [[None if Path(s).exists() else s, ratios.get(s)] for s in sources],
        "injected pairs": [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()],
    }
    start = model.model_name_or_path or "", model.model_revision
    shared = same_training(args, ModelIdentity.of_checkpoint(*start), model)
    return Settings(facts, sources={"model": start[0], "config": model}) | shared
