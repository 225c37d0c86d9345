"""Runs a padded batch with no padding, and computes a prefix that rows share once.

The model is called as usual. Hooks pack the tokens on their way into its layers and lay the states out as a padded
batch again on the way out, so pooling, heads, adapters and distributed wrappers see nothing new.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.attention import (
    BACK_ENDS,
    BatchPlan,
    Call,
    PackedAttention,
    accept_packs,
    attention_layers,
    to_device,
)
from robust_rlhf.scoring.batching import (
    backbone_of,
    evaluating,
    has_plain_adapters,
    is_encoder,
    looks_ahead,
    pad,
    with_pad_id,
)

logger = logging.getLogger(__name__)

# Packing copies attention's inputs and output. Below this share of tokens saved, that is not paid back.
_MIN_SAVING = 0.15


class Packing:
    """How one batch that is padded on the right goes through a model.

    Args:
        decoder: attention is causal. An encoder's prefix depends on what follows it, so it only loses its padding.
        share: compute a shared prefix once. With dropout on, rows would then share their noise too.
        by_row: see `PackedAttention`. The default suits the batch's device.

    Attributes:
        size: the number of tokens that are computed.
    """

    def __init__(
        self, batch: Mapping[str, Tensor], *, decoder: bool, share: bool = True, by_row: bool | None = None
    ) -> None:
        self._decoder, self._ids, device = decoder, batch["input_ids"], batch["input_ids"].device
        layout = BatchPlan.of(batch).layout(decoder and share)
        self._packs = len(layout.sources) <= (1 - _MIN_SAVING) * layout.places.size
        self.size = len(layout.sources) if self._packs else layout.places.size
        self.attention = PackedAttention(
            layout, causal=decoder, by_row=device.type == "cpu" if by_row is None else by_row
        )
        self._places = layout.places if self._packs else np.arange(self.size).reshape(layout.places.shape)
        self._sources = to_device(layout.sources, device)

    @contextmanager
    def applied(self, *models: Any, positions: np.ndarray | None = None) -> Iterator[None]:
        """In the block, each of `models` reads this batch.

        With `positions`, shape [rows, count], a decoder's head gets only the states at those positions of each row.
        """

        def unpack(module: nn.Module, inputs: Any, outputs: Any) -> Any:
            outputs.last_hidden_state = self._unpacked(outputs.last_hidden_state, positions)
            return outputs

        with ExitStack() as hooks:
            for backbone in map(backbone_of, models):
                accept_packs(backbone)
                layers = backbone if self._decoder else backbone.encoder
                pack = self._pack_ids if self._decoder else self._pack_states
                hooks.enter_context(layers.register_forward_pre_hook(pack, with_kwargs=True))
                hooks.enter_context(layers.register_forward_hook(unpack))
            yield

    def _pack_ids(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._packs:
            # A causal row never sees the padding on its right, and with no mask the kernel skips half its work.
            # On a GPU the model itself knows best which kernel has room.
            unmasked = {"attention_mask": torch.ones_like(self._ids)} if self._ids.device.type == "cpu" else {}
            return (), kwargs | {"input_ids": self._ids} | unmasked
        tokens = {"input_ids": self._ids.flatten()[self._sources], "position_ids": self._sources % self._ids.shape[1]}
        return (), kwargs | {name: values[None] for name, values in tokens.items()} | self._attention_arguments()

    def _pack_states(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._packs:
            return None
        states = args[0].flatten(0, 1).index_select(0, self._sources.to(args[0].device))
        return (states[None],), kwargs | self._attention_arguments()

    def _attention_arguments(self) -> dict[str, Any]:
        self.attention.calls.clear()
        # A mask with four dimensions is taken as it is, so the model builds none of its own.
        return {
            "packed_attention": self.attention,
            "attention_mask": self._ids.new_ones((1, 1, 1, 1), dtype=torch.bool),
        }

    def _unpacked(self, states: Tensor, positions: np.ndarray | None) -> Tensor:
        if self._packs and not self.attention.calls:
            raise ModelError(
                "Something replaced this model's attention, so it cannot be packed. Set skip_padding=False."
            )
        if not self._packs and positions is None:
            return states
        places = self._places if positions is None else np.take_along_axis(self._places, positions, axis=1)
        return states.flatten(0, 1).index_select(0, to_device(places.ravel(), states.device)).unflatten(0, places.shape)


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
