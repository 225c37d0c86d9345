"""What makes a model the same one, for caches, stages and resuming."""

import hashlib
import re
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from accelerate.utils import align_module_device
from peft import PeftConfig
from peft.tuners.lora import LoraLayer

from robust_rlhf.settings import Settings
from robust_rlhf.storage import fingerprint

_FILES = {
    "weights": r".*\.(safetensors|gguf|py)|(?!training_args|optimizer|scheduler|scaler|rng_state).*\.(bin|pt|pth)"
    r"|(adapter_|generation_)?config\.json",
    "tokenizer": r"(tokenizer|tekken|vocab|merges|special_tokens_map|added_tokens).*|.*\.(model|tiktoken)",
    "template": r".*\.jinja|chat_template\.json",
}


@dataclass(frozen=True)
class ModelIdentity:
    """Hashes of the three things that decide what a model does with a text."""

    weights: str
    tokenizer: str
    template: str

    @classmethod
    def of_checkpoint(cls, name: str, revision: str | None = None) -> "ModelIdentity":
        """From a folder's files, and those of an adapter's base. A Hub model is known by name and revision."""
        folder = Path(name)
        if not (name and folder.is_dir()):
            return cls(fingerprint(name, revision or "main"), "", "")
        files = sorted(
            file for file in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")) if file.is_file()
        )
        base = base_of(name)
        inherited = vars(cls.of_checkpoint(base)) if base else {}
        return cls(
            **{
                part: fingerprint([file_hash(f) for f in files if re.fullmatch(names, f.name)], inherited.get(part))
                for part, names in _FILES.items()
            }
        )

    @classmethod
    def of_loaded(cls, model: Any, tokenizer: Any) -> "ModelIdentity":
        """It leaves out the config, which gains fields and a version with every release of `transformers`."""
        special = [getattr(tokenizer, f"{role}_token", None) for role in ("bos", "eos", "sep", "cls")]
        return cls(
            fingerprint(sampled_weights(model), adapter_scales(model)),
            fingerprint(tokenizer.get_vocab(), special),
            fingerprint(tokenizer.chat_template),
        )

    def settings(self, role: str) -> Settings:
        """The three as separate facts, so that a message can say which has changed."""
        parts = {f"set of {role} weights": self.weights, f"{role} tokenizer": self.tokenizer}
        return Settings(parts | {f"{role} chat template": self.template})


def base_of(name: str) -> str | None:
    """The model under the adapter in the folder `name`, if it holds one."""
    if not Path(name, "adapter_config.json").is_file():
        return None
    base = PeftConfig.from_pretrained(name).base_model_name_or_path
    return base if base and Path(base).resolve() != Path(name).resolve() else None


def file_hash(file: Path) -> str:
    status = file.stat()
    return _file_hash(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def sampled_weights(model: Any, without: Any = None) -> str:
    """Samples of each tensor tell loaded models apart, and take no time even at billions of weights."""
    skipped = {id(weight) for weight in without.parameters()} if without else set()
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if id(weight) not in skipped:
            with align_module_device(model.get_submodule(name.rpartition(".")[0])) if weight.is_meta else nullcontext():
                weight = model.get_parameter(name)
            digest.update(weight.detach().flatten()[:: weight.numel() // 4096 | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def adapter_scales(model: Any) -> list[Any]:
    return [module.scaling for module in model.modules() if isinstance(module, LoraLayer)]


@cache
def _file_hash(file: Path, *version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
