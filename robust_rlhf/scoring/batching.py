"""Running a model in batches: what its architecture allows, and groups that waste little on padding."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress, count
from operator import ne
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

# In these, tokens meet only in attention and know their place only from `position_ids`.
DECODERS = frozenset(
    "cohere gemma gemma3_text glm4 gpt2 gpt_neox granite llama mistral mixtral olmo olmo2 phi phi3 qwen2 qwen3 "
    "qwen3_moe smollm3 starcoder2".split()
)
ENCODERS = frozenset(("bert", "electra", "roberta", "xlm-roberta"))


def backbone_of(model: Any) -> Any:
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


def is_encoder(model: Any) -> bool:
    """Whether it is built as BERT is: embeddings that hold the positions, and then a stack of layers."""
    return all(hasattr(backbone_of(model), part) for part in ("embeddings", "encoder"))


def looks_ahead(model: Any) -> bool:
    config = model.config.get_text_config()
    return not getattr(config, "is_causal", True) or bool(getattr(config, "use_bidirectional_attention", False))


def has_plain_adapters(model: Any) -> bool:
    """Whether every adapter treats each token alike, whatever stands before it."""
    adapters = getattr(model, "peft_config", {}).values()
    return all(one.peft_type == "LORA" and not getattr(one, "alora_invocation_tokens", None) for one in adapters)


def shares_prefixes(model: Any, width: int = 0) -> bool:
    """Whether rows of up to `width` tokens may go on from one KV cache of their common start."""
    config = model.config
    return (
        config.model_type in DECODERS
        and type(backbone_of(model)).__module__.startswith("transformers.")
        and config._attn_implementation == "sdpa"
        and has_plain_adapters(model)
        and not looks_ahead(model)
        and not getattr(config, "output_router_logits", False)
        and width <= (getattr(config, "sliding_window", None) or width)
    )


_LOCKS: "WeakKeyDictionary[nn.Module, RLock]" = WeakKeyDictionary()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients and no other thread, since hooks change the model. It is left as it was found."""
    with _LOCKS.setdefault(model, RLock()), torch.no_grad():
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training


# A forward pass costs about as much as this many tokens before it has read any. A GPU's is an estimate.
_PASS_COST, _GPU_PASS_COST = 64, 1024


def length_groups(lengths: Sequence[int], max_rows: int | None = None, on_gpu: bool = False) -> list[list[int]]:
    """Row numbers in groups, longest first. A new group starts where padding would cost more than another pass."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if groups:
            padding += lengths[groups[-1][0]] - lengths[row]
        if not groups or len(groups[-1]) == max_rows or padding > 2 * (_GPU_PASS_COST if on_gpu else _PASS_COST):
            groups.append([])
            padding = 0
        groups[-1].append(row)
    return groups


def prefix_groups(rows: Sequence[Sequence[int]], max_rows: int) -> list[list[int]]:
    """Row numbers in groups whose rows start alike. A group ends where that parts the fewest shared tokens."""
    order = sorted(range(len(rows)), key=lambda row: tuple(rows[row]))
    shared = shared_lengths([rows[row] for row in order])
    groups, start = [], 0
    while start < len(order):
        end = start + max_rows
        if end < len(order):
            end = min(range(end, start + max_rows // 2, -1), key=shared.__getitem__)
        groups.append(order[start:end])
        start = end
    return groups


def padded_size(group: Sequence[int], lengths: Sequence[int]) -> int:
    return len(group) * max(lengths[row] for row in group)


def joined(groups: Sequence[list[int]], lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Neighbouring groups become one while that has at most `tokens`, padding included."""
    result: list[list[int]] = []
    for group in groups:
        if result and padded_size(result[-1] + group, lengths) <= tokens:
            group = result.pop() + group
        result.append(group)
    return result


def longrope_thresholds(config: Any) -> list[int]:
    """The lengths above which LongRoPE changes its frequencies, which it does for a whole batch at once."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [part for part in (rope, *rope.values()) if isinstance(part, dict)]
    return [part["original_max_position_embeddings"] for part in by_layer_type if part.get("rope_type") == "longrope"]


def rope_groups(config: Any, lengths: Iterable[int]) -> list[list[int]]:
    """Row numbers in groups whose rows may share a batch, because each alone would get the same frequencies."""
    thresholds = longrope_thresholds(config)
    groups: dict[int, list[int]] = {}
    for row, length in enumerate(lengths):
        groups.setdefault(sum(length > threshold for threshold in thresholds), []).append(row)
    return list(groups.values())


def shared_lengths(rows: Sequence[Sequence[int]]) -> list[int]:
    """How many first tokens each row has in common with the row before it."""
    return [
        next(compress(count(), map(ne, before, row)), min(len(before), len(row)))
        for before, row in zip([(), *rows], rows, strict=False)
    ]


@contextmanager
def with_pad_id(model: Any, rows: Sequence[Sequence[int]]) -> Iterator[int]:
    """A model with no pad id reads a lone row's last token. An id that no row holds gives a batch the same rule."""
    config = model.config.get_text_config()
    if (own := getattr(config, "pad_token_id", None)) is None:
        used = {token for row in rows for token in row}
        config.pad_token_id = next(token for token in count() if token not in used)
    try:
        yield config.pad_token_id
    finally:
        config.pad_token_id = own


def pad(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device, side: str = "right") -> dict[str, Tensor]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask if side == "right" else mask[:, ::-1]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(rows), np.int64)
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask * 1, device=device)}
