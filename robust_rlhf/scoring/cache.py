"""Head inputs on disk, so that another audit or shaping of the same backbone computes nothing twice."""

import hashlib
import logging
from array import array
from collections.abc import Sequence
from contextlib import suppress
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
