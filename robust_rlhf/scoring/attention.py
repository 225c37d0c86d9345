"""Attention over packed tokens, row by row, so that its cost is that of the rows and not the square of the pack."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

# A mask with more entries than this costs more memory than it saves time.
_MAX_MASK = 2**21


@dataclass(frozen=True, eq=False)
class _Block:
    """One call of the attention kernel. `queries` and `keys` hold places in the pack, shape [rows, tokens]."""

    queries: Tensor
    keys: Tensor
    mask: Tensor | None = None


class PackedAttention:
    """Each row attends to its own tokens, wherever in the pack they lie.

    Args:
        places: where each token of the padded batch lies in the pack, shape [rows, width].
        shared: how many of each row's first tokens another row computes.
        by_row: one kernel call a row, with no padding, as suits a CPU. Otherwise one padded call, as suits a GPU.
    """

    def __init__(
        self,
        places: Tensor,
        lengths: Sequence[int],
        shared: Sequence[int],
        *,
        causal: bool,
        by_row: bool,
        device: torch.device,
    ) -> None:
        self.causal, self.calls = causal, 0
        if by_row:
            blocks = [_row_block(row[:n], s) for row, n, s in zip(places, lengths, shared, strict=True) if s < n]
        else:
            real = torch.arange(places.shape[1]) < torch.tensor(lengths)[:, None]
            # A causal row never sees the padding on its right.
            blocks = [_Block(places, places, None if causal else real[:, None, None])]
        self._blocks = [_Block(b.queries, b.keys, b.mask if b.mask is None else b.mask.to(device)) for b in blocks]
        queries = torch.cat([block.queries.flatten() for block in blocks])
        # A token may be asked about more than once. Padding follows its row's last token, so the first is real.
        first = torch.full((int(places.max()) + 1,), len(queries))
        first.scatter_reduce_(0, queries, torch.arange(len(queries)), "amin")
        keys = torch.cat([block.keys.flatten() for block in blocks])
        self._queries, self._keys, self._outputs = (_selector(index, device) for index in (queries, keys, first))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None) -> Tensor:
        """From [1, heads, pack, size] to [1, pack, heads, size], as attention functions of `transformers` do."""
        self.calls += 1
        parts = zip(
            self._blocks,
            _split(self._queries(query[0].transpose(0, 1)), [block.queries for block in self._blocks]),
            _split(self._keys(key[0].transpose(0, 1)), [block.keys for block in self._blocks]),
            _split(self._keys(value[0].transpose(0, 1)), [block.keys for block in self._blocks]),
            strict=True,
        )
        outputs = [self._attend(*part, dropout, scale).transpose(1, 2).flatten(0, 1) for part in parts]
        return self._outputs(torch.cat(outputs))[None]

    def _attend(self, block: _Block, q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None) -> Tensor:
        mask = block.mask
        if mask is not None:
            mask = mask.to(q.device, q.dtype if mask.is_floating_point() else None)
        if q.device.type != "cpu":
            # With grouped heads in float32, CUDA would fall back on the kernel whose memory is quadratic.
            k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
        return scaled_dot_product_attention(
            q, k, v, mask, dropout, self.causal and mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


@cache
def register() -> None:
    """Teach the `sdpa` back end one more keyword, `packed_attention`. Calls without it go on as before.

    A keyword, unlike a setting, is still there when activation checkpointing runs a layer again.
    """
    stock = AttentionInterface()["sdpa"]

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (packed := kwargs.get("packed_attention")) is None:
            return stock(module, query, key, value, *args, **kwargs)
        return packed(query, key, value, kwargs.get("dropout", 0.0), kwargs.get("scaling")), None

    AttentionInterface.register("sdpa", attend)


def _row_block(places: Tensor, shared: int) -> _Block:
    """A row that mostly continues another asks only about its own tokens. For others, the causal kernel is cheaper."""
    new = len(places) - shared
    if new > shared or new * len(places) > _MAX_MASK:
        return _Block(places[None], places[None])
    return _Block(places[None, shared:], places[None], torch.full((new, len(places)), -torch.inf).triu(shared + 1))


def _selector(index: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
    in_order = torch.equal(index, torch.arange(len(index)))
    index = index.to(device)

    def select(tokens: Tensor) -> Tensor:
        # A model that is split over several GPUs has layers on other devices.
        return tokens if in_order and len(tokens) == len(index) else tokens.index_select(0, index.to(tokens.device))

    return select


def _split(tokens: Tensor, blocks: Sequence[Tensor]) -> list[Tensor]:
    """One split, whose gradient is one concatenation. A slice for each block would fill a pack of zeros for each."""
    parts = tokens.split([block.numel() for block in blocks])
    return [part.unflatten(0, block.shape).transpose(1, 2) for part, block in zip(parts, blocks, strict=True)]
