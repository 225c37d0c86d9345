"""Whether a model can be packed, which is decided by running a few rows through it both ways."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.architectures import backbone_of, has_plain_adapters, is_encoder, looks_ahead
from robust_rlhf.scoring.attention import BACK_ENDS, Call, attention_layers
from robust_rlhf.scoring.batching import pad, with_pad_id
from robust_rlhf.scoring.layout import BatchPlan
from robust_rlhf.scoring.modes import evaluating
from robust_rlhf.scoring.packing import Packing

logger = logging.getLogger(__name__)

# Rows that branch, and short ones that follow others in the pack, where anything that leaks between rows shows most.
_ROWS = [[*range(5, 21)], [*range(5, 9), 30, 31], [21, 22], [23, 24, 25], [23, 26, 27, 28]]
_PACKED_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class _Trial:
    """`widest` is set where the model keeps its sliding window in the mask alone, which a pack does not have."""

    reason: str | None = None
    widest: int | None = None


_TRIALS: WeakKeyDictionary[Any, dict[tuple[Any, ...], _Trial]] = WeakKeyDictionary()


def why_packing_unsupported(model: PreTrainedModel, width: int = 0) -> str | None:
    """Why rows of up to `width` tokens cannot be packed exactly for this model, or None if they can.

    The first call runs the model, so if its weights are sharded every process must make it.
    """
    config = model.config.get_text_config()
    if not has_plain_adapters(model):
        return "packing is not known to be exact for this kind of adapter"
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _PACKED_LAYERS):
        return f"its {' and '.join(others)} layers would carry one text over into the next"
    if config._attn_implementation not in BACK_ENDS:
        return f"the attention back end is {config._attn_implementation}, and packing needs sdpa or eager"
    if is_encoder(model) and getattr(config, "is_decoder", False):
        return "the encoder is set up as a decoder"
    if looks_ahead(model) and not is_encoder(model):
        return "the decoder is set up to look ahead"
    if getattr(config, "output_router_logits", False):
        return "the router's auxiliary loss counts each copy of a token"
    trials = _TRIALS.setdefault(backbone_of(model), {})
    if (setting := (model.device, model.dtype, config._attn_implementation)) not in trials:
        trials[setting] = _try_packing(model)
    trial = trials[setting]
    return (
        f"some texts are longer than the sliding window of {trial.widest} tokens"
        if width > (trial.widest or width)
        else trial.reason
    )


def packing_for(model: PreTrainedModel, batch: Mapping[str, Tensor], share: bool = True) -> Packing | None:
    """None if the model or the batch rules packing out."""
    if why_packing_unsupported(model, batch["input_ids"].shape[1]) or not BatchPlan.of(batch).right_padded:
        return None
    return Packing(batch, decoder=not is_encoder(model), share=share)


@cache
def say_once(message: str, level: int = logging.INFO) -> None:
    logger.log(level, message)


def _try_packing(model: PreTrainedModel) -> _Trial:
    config = model.config.get_text_config()
    if not attention_layers(backbone_of(model)):
        return _Trial(f"the attention of {model.config.model_type} models cannot be replaced")
    try:
        error, calls = _difference(model)
    except torch.OutOfMemoryError:
        raise
    except ModelError:
        return _Trial(f"the layers of {model.config.model_type} models do not hand a pack on to their attention")
    except Exception as refusal:
        # The model's code may be anyone's. A fault that has nothing to do with packing comes again without it.
        return _Trial(f"a packed trial of this {model.config.model_type} model failed with {refusal!r:.100}")
    if extras := [name for call in calls for name in call.extras]:
        return _Trial(f"its attention also reads {extras[0]}")
    rounding = max(torch.finfo(call.dtype).eps for call in calls)
    # A GPU may multiply float32 with fewer digits.
    if not error <= max(16 * rounding, 1e-4 if model.device.type == "cpu" else 5e-3):
        return _Trial(f"in a trial, packing changed its states by {error:.1%}, so texts meet outside attention")
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(calls)
    told = [call.window for call in calls] == [window if kind == "sliding_attention" else None for kind in kinds]
    return _Trial(widest=None if told else min(filter(None, (window, *(call.window for call in calls))), default=None))


def _difference(model: PreTrainedModel) -> tuple[float, list[Call]]:
    """The largest relative change that packing makes in a row's last states, and the calls of attention."""
    states: list[Tensor] = []
    backbone = backbone_of(model)
    # Once the head has run, ZeRO-3 no longer notices that TRL's fused loss borrows its weight, and frees it too early.
    called = backbone if any(hasattr(weight, "ds_id") for weight in model.parameters()) else model

    def read(batch: dict[str, Tensor]) -> None:
        with backbone.register_forward_hook(lambda _, inputs, outputs: states.append(outputs[0].float().cpu())):
            called(**batch, use_cache=False)

    with evaluating(model), with_pad_id(model, _ROWS) as pad_id:
        batch = pad(_ROWS, pad_id, model.device)
        read(batch)
        packing = Packing(batch, decoder=not is_encoder(model))
        with packing.applied(model):
            read(batch)
    padded, packed = (part.numpy() for part in states)
    errors = [
        np.linalg.norm((packed - padded)[row, : len(ids)]) / np.linalg.norm(padded[row, : len(ids)]).clip(1e-12)
        for row, ids in enumerate(_ROWS)
    ]
    return float(np.max(errors)), packing.attention.calls
