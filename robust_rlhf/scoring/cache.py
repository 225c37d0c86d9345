"""Head inputs on disk, so that another audit or shaping of the same backbone computes nothing twice."""

import hashlib
import logging
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from robust_rlhf.scoring.head import head_layer
from robust_rlhf.scoring.identity import adapter_scales, weights_hash
from robust_rlhf.storage import Format, atomic, fingerprint

logger = logging.getLogger(__name__)

_FORMAT = Format("StateCache", version=2)


class MemoryCache:
    def __init__(self) -> None:
        self._states: dict[bytes, Tensor] = {}

    def get(self, ids: Sequence[int]) -> Tensor | None:
        return self._states.get(_key(ids))

    def add(self, rows: Sequence[Sequence[int]], states: Tensor, store: bool = True) -> None:
        """Without `store`, they are only remembered, as when another process stores them."""
        keys = [_key(ids) for ids in rows]
        self._states.update(zip(keys, states, strict=True))
        if store:
            self._store(keys, states)

    def _store(self, keys: list[bytes], states: Tensor) -> None:
        pass


class StateCache(MemoryCache):
    """Valid for the weights that `model` has now. The default folder is in the Hugging Face assets cache."""

    def __init__(self, model: PreTrainedModel, folder: str | Path | None = None) -> None:
        root = Path(folder) if folder else cached_assets_path("robust_rlhf", "states")
        # States depend on the precision and the config too.
        config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
        key = fingerprint(weights_hash(model, head_layer(model)[1]), model.dtype, str(config), adapter_scales(model))
        self._folder = root / f"v{_FORMAT.version}-{key}"
        super().__init__()
        for file in sorted(self._folder.glob("*.safetensors")):
            self._states.update(read_states(file))

    def _store(self, keys: list[bytes], states: Tensor) -> None:
        packed = torch.frombuffer(bytearray(b"".join(keys)), dtype=torch.uint8).view(len(keys), -1)
        stamp = {name: str(value) for name, value in _FORMAT.stamp.items()}
        try:
            with atomic(self._folder / f"{fingerprint(keys)}.safetensors") as draft:
                save_file({"keys": packed, "states": states.contiguous()}, draft, metadata=stamp)
        except (OSError, SafetensorError) as error:
            logger.warning("The states could not be cached, and will be computed again next time: %s", error)


def read_states(file: Path) -> dict[bytes, Tensor]:
    """One file of the cache. A damaged one holds nothing."""
    try:
        shard = load_file(file)
    except SafetensorError:
        return {}
    return dict(zip(map(bytes, shard["keys"].tolist()), shard["states"], strict=True))


def _key(ids: Sequence[int]) -> bytes:
    return hashlib.blake2b(array("q", ids).tobytes(), digest_size=16).digest()
