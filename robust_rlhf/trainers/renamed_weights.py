"""Loading a checkpoint whose weights are stored under other names than the model's.

`transformers` saves Gemma 3 and many mixtures of experts in the layout in which they were published. Its Trainer reads
a checkpoint by the model's own names, so on a resume or for the best model it would leave those weights as they are.
"""

from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedModel, Trainer


def load_if_renamed(trainer: Trainer, checkpoint: str) -> bool:
    """Whether the checkpoint was of that kind, and has been loaded. DeepSpeed and FSDP keep files of their own."""
    model = trainer.model
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or not isinstance(model, PreTrainedModel):
        return False
    if _stored_names(Path(checkpoint)) <= model.state_dict().keys():
        return False
    with torch.random.fork_rng(devices=[]):
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=model.dtype).state_dict())
    return True


def _stored_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names
