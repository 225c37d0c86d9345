"""Attention over packed tokens, in which each row sees only its own, so that the cost is not the pack's square."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from robust_rlhf.scoring.layout import Layout, to_device
from robust_rlhf.scoring.varlen import VarlenAttention, is_exact

BACK_ENDS = ("sdpa", "eager")
_NAME = "robust_rlhf_packed"
# A mask with more entries than this costs more memory than it saves time.
_MAX_MASK = 2**21

# Takes q, k and v as [rows, heads, tokens, size], and a mask. Gives [rows, tokens, heads, size].
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Call:
    """What a layer asked of attention. `extras` names any further tensors, which would be of the pack's shape."""

    window: int | None
    dtype: torch.dtype
    extras: tuple[str, ...]


class PackedAttention:
    """The attention of one pack, for all of a model's layers.

    Args:
        by_row: one kernel call a row, as suits a CPU. Otherwise one variable-length call, or else one padded call.
    """

    def __init__(self, layout: Layout, *, causal: bool, by_row: bool) -> None:
        self.layout, self.causal, self.by_row = layout, causal, by_row
        self.calls: list[Call] = []
        self._varlen: dict[torch.device, VarlenAttention] = {}
        self._blocks: dict[tuple[Any, ...], _Blocks] = {}

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """From [1, heads, pack, size] to [1, pack, heads, size], as attention functions of `transformers` do."""
        device, scale, dropout = query.device, options.get("scaling"), options.get("dropout", 0.0)
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else query.dtype
        extras = [name for name, given in options.items() if isinstance(given, Tensor) and given.ndim > 2]
        self.calls.append(Call(window := options.get("sliding_window"), dtype, tuple(extras)))
        window = window if window and window < max(self.layout.lengths) else None
        q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
        eager = layer.config.own._attn_implementation == "eager"
        shapes = tuple(part.shape[1:] for part in (q, k, v))
        if not (self.by_row or eager or dropout) and is_exact(device, dtype, shapes, self.causal):
            if device not in self._varlen:
                self._varlen[device] = VarlenAttention(self.layout, self.causal, device)
            return self._varlen[device](q.to(dtype), k.to(dtype), v.to(dtype), scale, window)[None]

        def own_code(*arguments: Any) -> Tensor:
            """Only the model's own function knows its soft caps and sinks."""
            return sys.modules[type(layer).__module__].eager_attention_forward(layer, *arguments, **options)[0]

        def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            if device.type != "cpu":
                # With grouped heads in float32, CUDA would fall back on the kernel whose memory is quadratic.
                k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
            settings: Any = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
            causal = self.causal and mask is None
            return scaled_dot_product_attention(q, k, v, mask, dropout, causal, **settings).transpose(1, 2)

        if (kind := (window, eager, device, q.dtype)) not in self._blocks:
            self._blocks[kind] = _Blocks(self, *kind)
        return self._blocks[kind].attend(own_code if eager else sdpa, q, k, v)[None]


class _Blocks:
    """Calls of a padded kernel. Each has the places of its queries and keys, shape [rows, tokens], and a mask."""

    def __init__(
        self, pack: PackedAttention, window: int | None, eager: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        layout, width = pack.layout, max(pack.layout.lengths)

        def mask(start: int, end: int) -> Tensor | None:
            if not (pack.causal and (start or window or eager)):
                return None
            hidden = torch.full((1, 1, end - start, end), -torch.inf, dtype=dtype, device=device)
            return hidden.triu(start + 1) + hidden.tril(start - window) if window else hidden.triu(start + 1)

        if pack.by_row or eager:
            spans = [
                # A row that mostly continues another asks only about its own tokens. Otherwise no mask is cheaper.
                (places, start if eager or end - start <= min(start, _MAX_MASK // end) else 0, end)
                for places, start, end in zip(layout.places, layout.shared, layout.lengths, strict=True)
                if start < end
            ]
            self._queries = [places[None, start:end] for places, start, end in spans]
            self._keys = [places[None, :end] for places, _, end in spans]
            self._masks = [mask(start, end) for _, start, end in spans]
        else:
            self._queries = self._keys = [layout.places[:, :width]]
            real = np.arange(width) < np.array(layout.lengths)[:, None, None, None]
            # A causal row never sees the padding on its right.
            self._masks = [mask(0, width) if pack.causal else to_device(real, device)]
        queries, keys = (np.concatenate([block.ravel() for block in part]) for part in (self._queries, self._keys))
        # A token may be asked about more than once. Padding follows its row's last token, so the first is real.
        first = np.unique(queries, return_index=True)[1]
        self._asked, self._seen, self._outputs = (_selector(index, device) for index in (queries, keys, first))

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (_split(self._seen(part), self._keys) for part in (key, value))
        outputs = map(kernel, _split(self._asked(query), self._queries), keys, values, self._masks)
        return self._outputs(torch.cat([output.flatten(0, 1) for output in outputs]))


def attention_layers(backbone: nn.Module) -> list[nn.Module]:
    return [part for part in backbone.modules() if type(part).__name__.endswith("Attention") and "config" in vars(part)]


def accept_packs(backbone: Any) -> None:
    """From now on, a layer that gets the keyword `packed_attention` uses it. Other calls go on as before.

    A keyword, unlike a setting, is still there when activation checkpointing runs a layer again.
    """
    if not getattr(backbone, "accepts_packs", False):
        for layer in attention_layers(backbone):
            layer.register_forward_pre_hook(_choose_back_end, with_kwargs=True)
            layer.register_forward_hook(_restore_back_end, always_call=True)
        backbone.accepts_packs = True


class _OurBackEnd:
    """A layer's config for the length of one call. The model's own config, which layers share, never changes."""

    _attn_implementation = _NAME

    def __init__(self, own: Any) -> None:
        self.own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)


def _choose_back_end(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    # An interrupt skips the hook that follows a call.
    _restore_back_end(layer)
    if "packed_attention" in kwargs:
        layer.config = _OurBackEnd(layer.config)


def _restore_back_end(layer: Any, *_: Any) -> None:
    if isinstance(layer.config, _OurBackEnd):
        layer.config = layer.config.own


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return options.pop("packed_attention")(layer, query, key, value, options), None


def _selector(index: np.ndarray, device: torch.device) -> Callable[[Tensor], Tensor]:
    in_order, places = np.array_equal(index, np.arange(len(index))), to_device(index, device)
    return lambda tokens: tokens if in_order and len(tokens) == len(index) else tokens.index_select(0, places)


def _split(tokens: Tensor, blocks: Sequence[np.ndarray]) -> list[Tensor]:
    """One split, whose gradient is one concatenation. A slice for each block would fill a pack of zeros for each."""
    parts = tokens.split([block.size for block in blocks])
    return [part.unflatten(0, block.shape).transpose(1, 2) for part, block in zip(parts, blocks, strict=True)]


AttentionInterface.register(_NAME, _attend)
