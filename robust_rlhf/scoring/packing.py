"""Runs a padded batch with no padding, and computes a prefix that rows share once.

The model is called as usual. Hooks pack the tokens on their way into its layers and lay the states out as a padded
batch again on the way out, so pooling, heads, adapters and distributed wrappers see nothing new.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.architectures import backbone_of
from robust_rlhf.scoring.attention import PackedAttention, accept_packs
from robust_rlhf.scoring.layout import BatchPlan, to_device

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
