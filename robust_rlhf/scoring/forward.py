"""Whether the linear head on batched states gives what the model's own `forward` gives for a text alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from robust_rlhf.scoring.architectures import DECODERS, ENCODERS
from robust_rlhf.scoring.head import Head, batch_outputs, head_inputs, head_layer, possible_heads
from robust_rlhf.scoring.modes import evaluating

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
