"""The reward model's last linear layer, and its real input."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.batching import pad, with_pad_id
from robust_rlhf.scoring.layout import BatchPlan
from robust_rlhf.scoring.packability import packing_for


@dataclass(frozen=True, eq=False)
class Head:
    """reward = states @ weight + bias, in float32. `bias` is None for a layer that has none, as in decoders."""

    weight: Tensor
    bias: float | None

    def __call__(self, states: Tensor) -> Tensor:
        return states.float() @ self.weight + (self.bias or 0.0)

    @classmethod
    def of(cls, model: nn.Module, mix: Tensor | None = None) -> "Head":
        """`mix` weighs the outputs of a layer that has several."""
        _, layer = head_layer(model)
        mix = torch.ones(1) if mix is None else mix
        # A device map may have put the layer on disk.
        with align_module_device(layer) if has_offloaded_params(layer) else nullcontext():
            weight = layer.weight.detach().float()
            if isinstance(layer, LoraLayer) and not layer.merged:
                weight = weight + sum(layer.get_delta_weight(name).detach().float() for name in layer.active_adapters)
            bias = None if layer.bias is None else (mix * layer.bias.detach().float().cpu()).sum().item()
        return cls((mix[:, None] * weight.cpu()).sum(dim=0), bias)

    def stored_as(self, dtype: torch.dtype) -> "Head":
        """This head as a checkpoint of that precision would hold it."""
        bias = None if self.bias is None else torch.tensor(self.bias).to(dtype).item()
        return Head(self.weight.to(dtype).float(), bias)


def head_layer(model: nn.Module) -> tuple[str, Any]:
    """The name and module of the last layer with one output, or one for each label. Of PEFT's copies, the trained."""
    if not (found := possible_heads(model)):
        raise ModelError(f"{type(model).__name__} has no head with one output. Load it with num_labels=1 and train it.")
    return found[-1]


def possible_heads(model: nn.Module) -> list[tuple[str, Any]]:
    """A model whose own code mixes its score from many outputs, as ArmoRM's does, has none."""
    sizes = {1, getattr(getattr(model, "config", None), "num_labels", 1)}
    return [(name, layer) for name, layer in _linear_layers(model, "") if layer.out_features in sizes]


def _linear_layers(module: nn.Module, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(module, ModulesToSaveWrapper):
        yield from _linear_layers(module.modules_to_save[module.active_adapters[0]], name)
    elif isinstance(module, nn.Linear | LoraLayer):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _linear_layers(child, f"{name}.{child_name}".lstrip("."))


def head_inputs(
    model: PreTrainedModel, rows: Sequence[Sequence[int]], separator: int | None = None, pack: bool = True
) -> Tensor:
    """The head's input for each row of token ids, shape [rows, hidden].

    The head is made to pass its input through, so the model's own pooling picks the token, whatever the architecture.
    """
    with head_layer(model)[1].register_forward_hook(lambda layer, inputs, output: inputs[0]):
        return batch_outputs(model, rows, separator, pack)


def batch_outputs(
    model: PreTrainedModel, rows: Sequence[Sequence[int]], separator: int | None = None, pack: bool = False
) -> Tensor:
    """What the model returns for each row of token ids, shape [rows, outputs]."""
    with ExitStack() as undo:
        on_host = pad(rows, undo.enter_context(with_pad_id(model, rows)), torch.device("cpu"))
        inputs = {name: values.to(model.device) for name, values in on_host.items()}
        BatchPlan(on_host).stand_for(inputs)
        if pack and (packing := packing_for(model, inputs)):
            undo.enter_context(packing.applied(model))
        inputs |= segment_ids(model, inputs["input_ids"], separator)
        parameters = inspect.signature(model.forward).parameters.values()
        takes_cache = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
        output = model(**inputs, **({"use_cache": False} if takes_cache else {}))
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[1:-1].numel() != 1:
        raise ModelError(
            f"{type(model).__name__} does not return one row of logits for each text. Wrap it in a reward function."
        )
    return logits.float().reshape(len(rows), -1)


def segment_ids(model: PreTrainedModel, ids: Tensor, separator: int | None) -> dict[str, Tensor]:
    """The model's further input, if it numbers segments. What follows the first `separator` is the second."""
    if separator is None or getattr(model.config.get_text_config(), "type_vocab_size", 0) < 2:
        return {}
    ends = (ids == separator).long()
    return {"token_type_ids": (ends.cumsum(dim=1) - ends).clamp(max=1)}
