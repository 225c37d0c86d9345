"""Trainings whose model is thrown away: made from the user's config, which they leave unchanged."""

import copy
import gc
import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback

from robust_rlhf.augment.generated import PAIRS_FILE
from robust_rlhf.features.surface import feature_functions, user_features
from robust_rlhf.pipeline import v1_keys
from robust_rlhf.scoring.identity import ModelIdentity, file_hash
from robust_rlhf.scoring.loading import load_tokenizer
from robust_rlhf.scoring.reward_identity import reward_identity
from robust_rlhf.settings import Settings
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.augment_sources import parse_sources
from robust_rlhf.trainers.defaults import options_of
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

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
# Settings that start so cannot change what a model learns, and may differ between jobs.
_INCIDENTAL = (
    *_UNOBSERVED,
    *"output_dir run_name project trackio log save_ eval_ hub_ watch_ show_ do_ dataloader_num dataloader_pin".split(),
    *"dataset_num_proc disable_tqdm local_rank per_device_eval metric_for greater_is _".split(),
    *"enable_jit ddp_timeout skip_memory_metrics torch_empty_cache include_num_input".split(),
)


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


def is_decisive(option: str) -> bool:
    return not option.startswith(_INCIDENTAL)


def pairs_per_step(args: RobustRewardConfig) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def training_settings(model: ModelConfig, args: RobustRewardConfig) -> Settings:
    """Everything that decides what a training learns, other than its data. Files count by content, not by path."""
    name, template = model.model_name_or_path or "", getattr(args, "chat_template_path", None)
    by_content = ("model_name_or_path", "augment", "chat_template_path")
    sources, ratios = parse_sources(getattr(args, "augment", None) or [])
    offset = getattr(args, "shortcut_offset", None) or ()
    own = {name: feature_functions()[name] for name in user_features()}
    facts = {
        "mix of injected pairs": [[None if Path(s).exists() else s, ratios.get(s)] for s in sources],
        "injected pairs": injected_hashes(args),
        "code of the offset's features": [reward_identity(f) for name, f in own.items() if name in offset],
        "--chat_template_path": _template_identity(template) if template else None,
    }
    retired: dict[str, Any] = {
        "model weights": partial(v1_keys.local_weights, name),
        "model_name_or_path": lambda: name,
        "augment": lambda: args.augment,
        "chat_template_path": lambda: template,
    }
    settings = Settings(facts, retired=retired) | ModelIdentity.of_checkpoint(name, model.model_revision).settings(
        "model"
    )
    for config in (args, model):
        settings |= options_of(config, lambda option: is_decisive(option) and option not in by_content)
    return settings


def injected_hashes(args: RobustRewardConfig) -> list[str]:
    sources = map(Path, parse_sources(getattr(args, "augment", None) or [])[0])
    files = [path / PAIRS_FILE if path.is_dir() else path for path in sources]
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]


def _template_identity(source: str) -> Any:
    return file_hash(Path(source)) if Path(source).is_file() else vars(ModelIdentity.of_checkpoint(source))
