"""Trainings whose model is thrown away: made from the user's config, which they leave unchanged."""

import copy
import gc
import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback

from robust_rlhf.augment.generated import PAIRS_FILE
from robust_rlhf.scoring.loading import load_tokenizer
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.augment_sources import parse_sources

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
)


def stand_in(name: str, args: Any, learning_rate: float = 1e-4) -> tuple[Any, Any]:
    """The model and config of a small model that stands in for a large one: all its weights, for three epochs."""
    args = copy.deepcopy(args)
    args.num_train_epochs, args.max_steps, args.learning_rate = 3, -1, learning_rate
    args.model_init_kwargs = args.eos_token = args.pad_token = None
    args.chat_template_path = None if load_tokenizer(name, None, args.trust_remote_code).chat_template else "plain"
    return launch.ModelConfig(model_name_or_path=name), args


def unobserved_trainer(
    model: Any, args: Any, train: Dataset, held_out: Dataset | None, unseen: Dataset | None, **changes: Any
) -> Any:
    """A trainer on copies of `model` and `args`, which trainers change, that writes and prints nothing of its own."""
    args = copy.deepcopy(args)
    for name, value in (_UNOBSERVED | changes).items():
        setattr(args, name, value)
    trainer = launch.reward_trainer(copy.deepcopy(model), args, train, held_out, unseen)
    trainer.remove_callback(PrinterCallback)
    return trainer


def release_memory() -> None:
    """A trainer and its callbacks point at each other, so its model would still fill the GPU as the next one loads."""
    if torch.accelerator.is_available():
        gc.collect()
        torch.get_device_module().empty_cache()


def training_settings(model: Any, args: Any) -> dict[str, Any]:
    """Everything that decides what a training learns, other than its data."""
    settings = {name: value for name, value in args.to_dict().items() if not name.startswith(_INCIDENTAL)}
    sources = map(Path, parse_sources(getattr(args, "augment", None) or [])[0])
    injected = [path / PAIRS_FILE if path.is_dir() else path for path in sources]
    contents = {
        "model weights": local_weights(model.model_name_or_path or ""),
        "injected pairs": [hashlib.sha256(file.read_bytes()).hexdigest() for file in injected if file.is_file()],
    }
    # `to_dict` masks every name that ends in `_token`, as if it were a key.
    return settings | asdict(model) | contents | {"eos_token": args.eos_token}


def local_weights(name: str) -> list[str]:
    """Hashes by which a local model that was trained again in place is noticed. A Hub model has none."""
    return [_sampled_hash(file) for file in sorted(Path(name).glob("*.safetensors"))]


def _sampled_hash(file: Path, blocks: int = 256) -> str:
    digest, size = hashlib.sha256(), file.stat().st_size
    with file.open("rb") as stream:
        for block in range(blocks):
            stream.seek(size * block // blocks)
            digest.update(stream.read(4096))
    return digest.hexdigest()
