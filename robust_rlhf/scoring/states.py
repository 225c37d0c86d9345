"""Token ids through a reward model, in batches that change no row's result, and a cache of those results."""

import hashlib
import logging
import math
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from robust_rlhf.errors import ModelError
from robust_rlhf.io.storage import Format, atomic, fingerprint
from robust_rlhf.scoring.batching import (
    evaluating,
    is_encoder,
    joined,
    length_groups,
    padded_size,
    prefix_groups,
    rope_groups,
)
from robust_rlhf.scoring.head import ScoringPath, batch_outputs, head_inputs, head_layer
from robust_rlhf.scoring.identity import adapter_scales, weights_hash
from robust_rlhf.scoring.packing import say_once, why_packing_unsupported
from robust_rlhf.scoring.processes import map_work

logger = logging.getLogger(__name__)

_FORMAT = Format("StateCache", version=2)


class StateCache:
    """In memory, and for a `model` on disk too, valid for the weights that it has now.

    The default folder is in the Hugging Face assets cache.
    """

    def __init__(self, model: PreTrainedModel | None = None, folder: str | Path | None = None) -> None:
        self._states: dict[bytes, Tensor] = {}
        self._folder = None if model is None else _folder_for(model, folder)
        for file in sorted(self._folder.glob("*.safetensors")) if self._folder else ():
            # A damaged file holds nothing.
            with suppress(SafetensorError):
                shard = load_file(file)
                self._states.update(zip(map(bytes, shard["keys"].tolist()), shard["states"], strict=True))

    def get(self, ids: Sequence[int]) -> Tensor | None:
        return self._states.get(_key(ids))

    def add(self, rows: Sequence[Sequence[int]], states: Tensor, store: bool = True) -> None:
        """Without `store`, they are only remembered, as when another process stores them."""
        keys = [_key(ids) for ids in rows]
        self._states.update(zip(keys, states, strict=True))
        if not (store and self._folder):
            return
        packed = torch.frombuffer(bytearray(b"".join(keys)), dtype=torch.uint8).view(len(keys), -1)
        stamp = {name: str(value) for name, value in _FORMAT.stamp.items()}
        try:
            with atomic(self._folder / f"{fingerprint(keys)}.safetensors") as draft:
                save_file({"keys": packed, "states": states.contiguous()}, draft, metadata=stamp)
        except (OSError, SafetensorError) as error:
            logger.warning("The states could not be cached, and will be computed again next time: %s", error)


def _folder_for(model: PreTrainedModel, root: str | Path | None) -> Path:
    # States depend on the precision and the config too.
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    key = fingerprint(weights_hash(model, head_layer(model)[1]), model.dtype, str(config), adapter_scales(model))
    return Path(root or cached_assets_path("robust_rlhf", "states"), f"v{_FORMAT.version}-{key}")


def _key(ids: Sequence[int]) -> bytes:
    return hashlib.blake2b(array("q", ids).tobytes(), digest_size=16).digest()


# A GPU is idle on a few short texts, so there a batch grows to this many tokens for each text of `batch_size`.
_GPU_TOKENS = 512


def compute_states(
    model: PreTrainedModel,
    rows: Sequence[Sequence[int]],
    path: ScoringPath,
    *,
    batch_size: int,
    separator: int | None,
    pack: bool,
    sharded: bool,
) -> Tensor:
    """The head's input for each row, or the model's outputs if `path` has no linear head. On the CPU."""
    pack = pack and path.linear_head and path.batched
    if reason := pack and why_packing_unsupported(model, max(map(len, rows))):
        say_once(f"Scoring in batches of similar length: {reason}.")
    by_prefix = pack and not reason and not is_encoder(model)
    size, tokens = (batch_size, _batch_tokens(model.device, batch_size)) if path.batched else (1, 0)
    batches = [
        [alike[place] for place in batch]
        for alike in rope_groups(model.config, map(len, rows))
        for batch in _batches([rows[row] for row in alike], size, tokens, by_prefix)
    ]
    outputs = head_inputs if path.linear_head else batch_outputs
    read = _WithinMemory(lambda batch: outputs(model, [rows[row] for row in batch], separator, pack).cpu(), rows)
    with evaluating(model):
        states = torch.cat(map_work(read, batches, "Scoring", sharded=sharded))
    return states[torch.tensor([row for batch in batches for row in batch]).argsort()]


class _WithinMemory:
    """Reads a batch in halves if it does not fit, and from then on does not try one that large."""

    def __init__(self, read: Callable[[list[int]], Tensor], rows: Sequence[Sequence[int]]) -> None:
        self._read, self._lengths, self._too_many = read, [len(row) for row in rows], math.inf

    def __call__(self, batch: list[int]) -> Tensor:
        tokens = padded_size(batch, self._lengths)
        if len(batch) == 1 or tokens < self._too_many:
            try:
                return self._read(batch)
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise ModelError(
                        f"One text of {tokens:,} tokens does not fit in the device's memory. Lower max_length, or load "
                        'the model with device_map="auto" or in 4 bits.'
                    ) from error
            # Only here, past the handler, are the failed pass's tensors free.
            self._too_many = tokens
            say_once("Scoring ran out of memory, and goes on in smaller batches.")
        return torch.cat([self(batch[: len(batch) // 2]), self(batch[len(batch) // 2 :])])


def _batch_tokens(device: torch.device, batch_size: int) -> int:
    return 0 if device.type == "cpu" else batch_size * _GPU_TOKENS


def _batches(rows: Sequence[Sequence[int]], size: int, tokens: int, by_prefix: bool) -> list[list[int]]:
    lengths = [len(row) for row in rows]
    groups = prefix_groups(rows, size) if by_prefix else length_groups(lengths, size, on_gpu=tokens > 0)
    return joined(groups, lengths, tokens)
