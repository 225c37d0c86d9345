"""Whole copies of models whose weights ZeRO-3 or FSDP has spread over processes."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import patch_environment
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed as zero

from robust_rlhf.errors import ModelError

_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")


@contextmanager
def never_sharded() -> Iterator[None]:
    """Once ZeRO-3 is configured, `transformers` shards every model that is built. Those built here stay whole."""
    configured = zero._hf_deepspeed_config_weak_ref
    zero.unset_hf_deepspeed_config()
    try:
        # With this variable on, FSDP's processes other than the first load no weights.
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        zero._hf_deepspeed_config_weak_ref = configured


def is_sharded(model: nn.Module) -> bool:
    marks = ("ds_id", "full_tensor", "_fsdp_flattened")
    # Between a forward and a backward pass, FSDP leaves some weights whole.
    return hasattr(model, "reshard") or any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def gather_full_model(model: PreTrainedModel) -> Any:
    """`model` itself, or if it is sharded, a copy with its present weights. Every process must call it."""
    if not is_sharded(model):
        return model
    if getattr(model, "is_quantized", False) or any(hasattr(w, "_fsdp_flattened") for w in model.parameters()):
        raise ModelError("Sharded weights can be gathered from ZeRO-3 and from FSDP version 2, and not if quantised.")
    result = _skeleton(model)
    gathered: dict[int, nn.Parameter] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if id(weight) not in gathered:
            gathered[id(weight)] = nn.Parameter(_gather(weight), weight.requires_grad)
        _put(result, name, gathered[id(weight)])
    for name, buffer in model.named_buffers(remove_duplicate=False):
        _put(result, name, buffer.clone())
    return result.eval()


def _skeleton(model: PreTrainedModel) -> Any:
    """The same modules and adapters, with no weights yet."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    # FSDP gives a module a class of its own.
    kind = next(kind for kind in type(base).__mro__ if not hasattr(kind, "reshard"))
    with never_sharded(), init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        result = kind(copy.deepcopy(base.config))
        if base.can_generate():
            result.generation_config = base.generation_config
        if isinstance(model, PeftModel):
            (name, first), *others = copy.deepcopy(model.peft_config).items()
            result = get_peft_model(result, first, name)
            for name, config in others:
                result.add_adapter(name, config)
            result.set_adapter(model.active_adapter)
    return result


def _gather(weight: Any) -> Tensor:
    if hasattr(weight, "ds_id"):
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters(weight):
            return weight.detach().clone()
    return weight.detach().full_tensor() if hasattr(weight, "full_tensor") else weight.detach().clone()


def _put(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = _WRAPPERS.sub("", name).rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)
