"""Writing a reward model as an ordinary checkpoint, in a folder where that destroys nothing."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from robust_rlhf.errors import ConfigError
from robust_rlhf.outputs import is_empty, is_ours
from robust_rlhf.scoring.checkpoint_metadata import NOTES_FILE, CheckpointNotes
from robust_rlhf.scoring.head import Head, head_layer
from robust_rlhf.storage import atomic

_TRAINING = ("training_args.bin", "*.parquet", "stage.json", "checkpoint-*")


def save_checkpoint(
    folder: str | Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    head: Head | None,
    notes: CheckpointNotes,
) -> None:
    """Any adapter is merged. `head`, if given, takes the place of the model's own, however many outputs that has."""
    if any(weight.is_meta for weight in model.parameters()):
        raise ConfigError(
            "Part of this model is offloaded, so it cannot be saved. Load it with more GPUs, or on the CPU."
        )
    if isinstance(model, PeftModel):
        model = _merged(copy.deepcopy(model))
    weights, needs_us = model.state_dict(), notes.penalty is not None
    if head is not None:
        name, layer = head_layer(model)
        weights[f"{name}.weight"] = head.weight[None].to(layer.weight.dtype)
        if head.bias is not None:
            weights[f"{name}.bias"] = torch.tensor([head.bias], dtype=layer.weight.dtype)
            # A decoder's head has no bias in `transformers`.
            needs_us |= name == "score"
    # Under another file name, the weights are refused by a loader that would give other scores.
    notes = replace(notes, variant="robust_rlhf" if needs_us else None)
    with atomic(folder) as draft:
        model.save_pretrained(draft, state_dict=weights, variant=notes.variant)
        if head is not None and layer.out_features > 1:
            config = copy.deepcopy(model.config)
            config.num_labels, config.problem_type = 1, None
            config.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        notes.save(draft)


def _merged(model: PreTrainedModel) -> Any:
    """A quantised base is saved at full size. Rounded to four bits again, the merged weights would lose the adapter."""
    if getattr(model, "is_quantized", False):
        config, weights = model.active_peft_config, get_peft_model_state_dict(model, adapter_name=model.active_adapter)
        with torch.random.fork_rng(devices=[]):
            model = get_peft_model(model.unload().cpu().dequantize(), config)
        set_peft_model_state_dict(model, weights)
    return model.merge_and_unload()


def check_destination(folder: str | Path, sources: Sequence[str]) -> None:
    target = Path(folder).resolve()
    if any(Path(name).exists() and Path(name).resolve().is_relative_to(target) for name in sources if name):
        raise ConfigError(f"{folder} holds the source checkpoint, which is never overwritten. Choose another folder.")
    # A training's folder is ours too, but holds more than the model.
    is_saved_model = (target / NOTES_FILE).exists() and not any(any(target.glob(name)) for name in _TRAINING)
    if target.exists() and not (is_empty(target) or (is_saved_model and is_ours(target))):
        raise ConfigError(f"{folder} already holds other files. Choose a new or empty folder.")
