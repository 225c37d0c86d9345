"""What makes a model the same one, for caches, stages and resuming."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import snapshot_download

from robust_rlhf.settings import Settings
from robust_rlhf.storage import fingerprint

_FILES = {
    "weights": r".*\.(safetensors|gguf|py)|(?!training_args|optimizer|scheduler|scaler|rng_state).*\.(bin|pt|pth)"
    r"|(adapter_|generation_)?config\.json",
    "tokenizer": r"(tokenizer|tekken|vocab|merges|special_tokens_map|added_tokens).*|.*\.(model|tiktoken)",
    "template": r".*\.jinja|chat_template\.json",
}
# What loading fetches anyway. A repository's card, and copies of its weights in other formats, are not downloaded.
_HUB_FILES = ["config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_HUB_WEIGHTS = (["model*.safetensors", "adapter_model.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class ModelIdentity:
    """Hashes of the three things that decide what a model does with a text."""

    weights: str
    tokenizer: str
    template: str

    @classmethod
    def of_checkpoint(cls, name: str, revision: str | None = None, *, loaded: bool = False) -> "ModelIdentity":
        """From the files of a folder or of a repository on the Hub, and those of an adapter's base.

        If the model is `loaded` already, its files are in the cache, and the Hub's may be newer.
        """
        is_local = name and Path(name).is_dir()
        folder, files = (Path(name), files_in(Path(name))) if is_local else _fetched(name, revision, loaded)
        if not files:
            return cls(name, "", "")
        base = base_of(str(folder))
        return cls.of_files(files, vars(cls.of_checkpoint(base)) if base else {})

    @classmethod
    def of_files(cls, files: list[Path], inherited: dict[str, str]) -> "ModelIdentity":
        return cls(
            **{
                part: fingerprint([file_hash(f) for f in files if re.fullmatch(names, f.name)], inherited.get(part))
                for part, names in _FILES.items()
            }
        )

    @classmethod
    def of_loaded(cls, model: Any, tokenizer: Any) -> "ModelIdentity":
        """It leaves out the config, which gains fields and a version with every release of `transformers`."""
        return cls.with_tokenizer(fingerprint(weights_hash(model), adapter_scales(model)), tokenizer)

    @classmethod
    def with_tokenizer(cls, weights: str, tokenizer: Any) -> "ModelIdentity":
        special = [getattr(tokenizer, f"{role}_token", None) for role in ("bos", "eos", "sep", "cls")]
        return cls(weights, fingerprint(tokenizer.get_vocab(), special), fingerprint(tokenizer.chat_template))

    def settings(self, role: str) -> Settings:
        """The three as separate facts, so that a message can say which has changed."""
        parts = {f"set of {role} weights": self.weights, f"{role} tokenizer": self.tokenizer}
        return Settings(parts | {f"{role} chat template": self.template})


def base_of(name: str) -> str | None:
    """The model under the adapter in the folder `name`, if it holds one."""
    if not Path(name, "adapter_config.json").is_file():
        return None
    base = json.loads(Path(name, "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    return base if base and Path(base).resolve() != Path(name).resolve() else None


def file_hash(file: Path) -> str:
    status = file.stat()
    return _file_hash(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")) if file.is_file())


def weights_hash(model: Any, without: Any = None) -> str:
    """Of every value of a loaded model, whatever its device, and whether or not it was widened to float32."""
    skipped = {id(weight) for weight in without.parameters()} if without else set()
    digest = xxhash.xxh3_128()
    named = [(name, weight) for name, weight in model.state_dict(keep_vars=True).items() if id(weight) not in skipped]
    for weight in saved_weights(model, named):
        for values in weight.flatten().split(_VALUES_AT_ONCE):
            digest.update(values.cpu().float().numpy())
    return digest.hexdigest()


def saved_weights(model: Any, named: Iterable[tuple[str, Any]]) -> Iterator[Any]:
    """The tensors themselves, even those that are offloaded."""
    align_module_device = import_module("accelerate.utils").align_module_device
    for name, weight in named:
        owner, _, own_name = name.rpartition(".")
        with align_module_device(model.get_submodule(owner)) if weight.is_meta else nullcontext():
            yield (getattr(model.get_submodule(owner), own_name) if weight.is_meta else weight).detach()


def adapter_scales(model: Any) -> list[Any]:
    return [module.scaling for module in model.modules() if hasattr(module, "lora_A")]


def _fetched(name: str, revision: str | None, cached: bool) -> tuple[Path, list[Path]]:
    """A model that cannot be found has no files. Loading it will say why."""
    for weights in _HUB_WEIGHTS:
        with suppress(OSError, ValueError):
            wanted = [*_HUB_FILES, *weights]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, local_files_only=cached))
            if found := [file for file in files_in(folder) if any(fnmatch(file.name, one) for one in weights)]:
                return folder, sorted([*found, *(file for file in files_in(folder) if file.name in _HUB_FILES)])
    return Path(name), []


@cache
def _file_hash(file: Path, *version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
