"""The reward model's last linear layer: its input, which output counts, and whether it gives the model's score."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.scoring.attention import BatchPlan
from robust_rlhf.scoring.batching import DECODERS, ENCODERS, evaluating, pad, with_pad_id
from robust_rlhf.scoring.packing import packing_for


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


HeadChoice = int | str | Sequence[float] | Mapping[Any, float]
"""An output's index or label, a weight for every output, or weights by index or label."""


def output_weights(model: PreTrainedModel, choice: HeadChoice | None) -> Tensor:
    """The weight of each of the model's outputs in the reward."""
    heads = possible_heads(model)
    return head_weights(model.config, heads[-1][1].out_features if heads else 1, choice)


def head_weights(config: PreTrainedConfig, count: int, choice: HeadChoice | None) -> Tensor:
    named = getattr(config, "id2label", None) or {}
    labels = [str(named.get(index, index)) for index in range(count)]
    listed = ", ".join(f"{index} ({label})" for index, label in enumerate(labels))
    if choice is None and count > 1:
        raise ModelError(
            f"{config.name_or_path or 'The model'} has {count} outputs, and a reward model has one. Pick one by "
            f"index or label, or weigh them, with head= (--head, or --judge_head for a judge). They are: {listed}."
        )

    def index_of(key: Any) -> int:
        if key in labels:
            return labels.index(key)
        if str(key).isdecimal() and int(key) < count:
            return int(key)
        raise ConfigError(f"head names {key!r}, and the model's outputs are: {listed}.")

    if choice is None or isinstance(choice, Integral | int | str):
        choice = {0 if choice is None else choice: 1.0}
    by_index = [(index_of(k), w) for k, w in choice.items()] if isinstance(choice, Mapping) else None
    try:
        weights = torch.zeros(count) if by_index is not None else torch.tensor([float(weight) for weight in choice])
        for index, weight in by_index or ():
            weights[index] += float(weight)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"head is an index, a label, or weights that are numbers, not {choice!r}.") from error
    if len(weights) != count or not weights.isfinite().all() or not weights.any():
        raise ConfigError(f"head needs a finite weight for each output, and not all 0. The outputs are: {listed}.")
    return weights


PROMPTS = ("Hi.", "What is two plus two?", "What is two plus two?")
ANSWERS = (" Hello.", " Four.", " It is five, though I may be wrong.")
# Exact in every precision, and far enough out to meet a clamp or a soft cap that ordinary scores would pass.
_PLANTED_OUTPUTS = (-96.0, 96.0)


@dataclass(frozen=True)
class ScoringPath:
    """How a model must be run to give its own score.

    Attributes:
        linear_head: the output is the head's, so we may keep its input, apply it in float32, and edit it.
        batched: a text scores the same in a padded batch as alone.
    """

    linear_head: bool = True
    batched: bool = True


def find_scoring_path(
    model: PreTrainedModel, rows: Sequence[Sequence[int]], mix: Tensor, separator: int | None, pack: bool
) -> ScoringPath:
    """Score `rows` both ways. `mix` weighs the model's outputs."""
    if not possible_heads(model):
        return ScoringPath(linear_head=False, batched=False)
    if _is_known_exact(model):
        return ScoringPath()

    def own(batch: Sequence[Sequence[int]]) -> Tensor:
        return batch_outputs(model, batch, separator).cpu() @ mix

    def ours(batch: Sequence[Sequence[int]], pack: bool = False) -> Tensor:
        return Head.of(model, mix)(head_inputs(model, batch, separator, pack).cpu())

    layer, precisions = head_layer(model)[1], [model.dtype]
    with evaluating(model):
        # Under autocast, only the head's output shows the precision.
        with layer.register_forward_hook(lambda _, inputs, output: precisions.append(output.dtype)):
            alone = torch.cat([own([row]) for row in rows])
        rounding = max(torch.finfo(precision).eps for precision in precisions if precision.is_floating_point)
        tolerance = max(16 * rounding, 2e-3) * max(1.0, alone.abs().max().item())

        def agrees(score: Any) -> bool:
            try:
                return torch.allclose(score(), alone, rtol=0, atol=tolerance, equal_nan=True)
            except (RuntimeError, ValueError, IndexError):
                # The model's code could not take the head's input in place of its output, or a batch.
                return False

        def passes_on(value: float) -> bool:
            with layer.register_forward_hook(lambda _, inputs, output: torch.full_like(output, value), prepend=True):
                outputs = batch_outputs(model, rows[:1], separator)
            return bool(((outputs - value).abs() <= 4 * rounding * abs(value)).all())

        if all(map(passes_on, _PLANTED_OUTPUTS)):
            if agrees(lambda: ours(rows)) and agrees(lambda: ours(rows, pack)):
                return ScoringPath()
            if agrees(lambda: torch.cat([ours([row]) for row in rows])):
                return ScoringPath(batched=False)
        return ScoringPath(linear_head=False, batched=agrees(lambda: own(rows)))


def _is_known_exact(model: PreTrainedModel) -> bool:
    """Whether this is the library's own code for an architecture that our tests compare, with nothing added."""
    layer, code = head_layer(model)[1], getattr(model.forward, "__code__", None)
    return (
        model.config.model_type in DECODERS | ENCODERS
        and type(model).__module__.startswith("transformers.")
        and code is not None
        and Path(code.co_filename).is_relative_to(Path(transformers.__file__).parent)
        and type(layer) is nn.Linear
        and any(layer is child for child in model.children())
        and not (model._forward_hooks or layer._forward_hooks)
    )
