"""Runs a padded batch with no padding, and computes a prefix that rows share once.

The model is called as usual. Hooks pack the tokens on their way into its layers and lay the states out as a padded
batch again on the way out, so pooling, heads, adapters and distributed wrappers see nothing new.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring import attention
from robust_rlhf.scoring.attention import PackedAttention
from robust_rlhf.scoring.batching import shared_lengths

logger = logging.getLogger(__name__)

# In these, tokens meet only in attention and know their place only from `position_ids`. A test holds each exact.
DECODERS = frozenset(
    "cohere gemma gemma3_text glm4 gpt2 gpt_neox granite llama mistral mixtral olmo olmo2 phi phi3 qwen2 qwen3 "
    "qwen3_moe smollm3 starcoder2".split()
)
# An encoder's prefix depends on what follows it, so these only lose their padding.
ENCODERS = frozenset(("bert", "electra", "roberta", "xlm-roberta"))

# Packing copies attention's inputs and output. Below this share of tokens saved, that is not paid back.
_MIN_SAVING = 0.15


def obstacle(model: Any, width: int = 0) -> str | None:
    """Why rows of up to `width` tokens cannot be packed exactly for this model, or None if they can."""
    config = model.config
    if config.model_type not in DECODERS | ENCODERS or not type(backbone_of(model)).__module__.startswith(
        "transformers."
    ):
        return f"packing is not known to be exact for {config.model_type} models"
    adapters = getattr(model, "peft_config", {}).values()
    if any(adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "packing is not known to be exact for this kind of adapter"
    if config._attn_implementation != "sdpa":
        return f"the attention back end is {config._attn_implementation}, and packing needs sdpa"
    if config.model_type in ENCODERS:
        return "the encoder is set up as a decoder" if getattr(config, "is_decoder", False) else None
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "the decoder is set up to look ahead"
    if getattr(config, "output_router_logits", False):
        return "the router's auxiliary loss counts each copy of a token"
    if width > (getattr(config, "sliding_window", None) or width):
        return f"some texts are longer than the sliding window of {config.sliding_window} tokens"
    return None


def shares_prefixes(model: Any, width: int = 0) -> bool:
    return model.config.model_type in DECODERS and obstacle(model, width) is None


@cache
def say_once(message: str) -> None:
    logger.info(message)


class Packing:
    """The plan for one batch that is padded on the right.

    Args:
        decoder: attention is causal.
        share: compute a shared prefix once. With dropout on, rows would then share their noise too.
        by_row: see `PackedAttention`. The default suits the batch's device.

    Attributes:
        size: the number of tokens that are computed.
    """

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        *,
        decoder: bool,
        share: bool = True,
        by_row: bool | None = None,
    ) -> None:
        self._decoder, self._ids, device = decoder, input_ids, input_ids.device
        ids, lengths = input_ids.cpu().numpy(), attention_mask.sum(dim=1).tolist()
        places, sources, shared = _lay_out(ids, lengths, decoder and share)
        self._packs = len(sources) <= (1 - _MIN_SAVING) * ids.size
        self.size = len(sources) if self._packs else ids.size
        if self._packs:
            by_row = device.type == "cpu" if by_row is None else by_row
            self._attention = PackedAttention(places, lengths, shared, causal=decoder, by_row=by_row, device=device)
            self._places, self._sources = places.to(device), sources.to(device)

    @classmethod
    def of(cls, model: Any, input_ids: Tensor, attention_mask: Tensor, share: bool = True) -> "Packing | None":
        """None if the model or the batch rules packing out."""
        mask = attention_mask.bool()
        if obstacle(model, mask.shape[1]) or not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
            return None
        return cls(input_ids, mask, decoder=model.config.model_type in DECODERS, share=share)

    @contextmanager
    def applied(self, *models: Any, positions: Tensor | None = None) -> Iterator[None]:
        """In the block, each of `models` reads this batch.

        With `positions`, shape [rows, count], a decoder's head gets only the states at those positions of each row.
        """
        attention.register()

        def unpack(module: Any, inputs: Any, outputs: Any) -> Any:
            outputs.last_hidden_state = self._unpacked(outputs.last_hidden_state, positions)
            return outputs

        with ExitStack() as hooks:
            for backbone in map(backbone_of, models):
                layers = backbone if self._decoder else backbone.encoder
                pack = self._pack_ids if self._decoder else self._pack_states
                hooks.enter_context(layers.register_forward_pre_hook(pack, with_kwargs=True))
                hooks.enter_context(layers.register_forward_hook(unpack))
            yield

    def _pack_ids(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._packs:
            # A causal row never sees the padding on its right, and with no mask the kernel skips half its work.
            # On a GPU the model itself knows best which kernel has room.
            unmasked = {"attention_mask": torch.ones_like(self._ids)} if self._ids.device.type == "cpu" else {}
            return (), kwargs | {"input_ids": self._ids} | unmasked
        tokens = {"input_ids": self._ids.flatten()[self._sources], "position_ids": self._sources % self._ids.shape[1]}
        return (), kwargs | {name: values[None] for name, values in tokens.items()} | self._attention_arguments()

    def _pack_states(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._packs:
            return None
        return (args[0].flatten(0, 1).index_select(0, self._sources)[None],), kwargs | self._attention_arguments()

    def _attention_arguments(self) -> dict[str, Any]:
        self._attention.calls = 0
        # A mask with four dimensions is taken as it is, so the model builds none of its own.
        return {
            "packed_attention": self._attention,
            "attention_mask": self._ids.new_ones((1, 1, 1, 1), dtype=torch.bool),
        }

    def _unpacked(self, states: Tensor, positions: Tensor | None) -> Tensor:
        if self._packs and not self._attention.calls:
            raise ModelError(
                "Something replaced this model's attention, so it cannot be packed. Set skip_padding=False."
            )
        if not self._packs and positions is None:
            return states
        places = self._places if self._packs else torch.arange(self.size, device=self._ids.device).view_as(self._ids)
        places = places if positions is None else places.gather(1, positions)
        return states.flatten(0, 1).index_select(0, places.flatten().to(states.device)).unflatten(0, places.shape)


def backbone_of(model: Any) -> Any:
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


def _lay_out(ids: np.ndarray, lengths: Sequence[int], share: bool) -> tuple[Tensor, Tensor, list[int]]:
    """Each token's place in the pack, each place's token in the flattened batch, and each row's shared length.

    In sorted order, no earlier row has more in common with a row than the one just before it. Padding takes the place
    of its row's last token.
    """
    rows = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
    order = sorted(range(len(rows)), key=rows.__getitem__) if share else list(range(len(rows)))
    common = shared_lengths([rows[row] for row in order]) if share else [0] * len(rows)
    places, shared, sources, size = np.zeros(ids.shape, np.int64), [0] * len(rows), [], 0
    for before, row, start in zip([0, *order], order, common, strict=False):
        end, shared[row] = lengths[row], start
        places[row, :start] = places[before, :start]
        places[row, start:end] = np.arange(size, size + end - start)
        places[row, end:] = places[row, end - 1]
        sources.append(row * ids.shape[1] + np.arange(start, end))
        size += end - start
    return torch.from_numpy(places), torch.from_numpy(np.concatenate(sources)), shared
