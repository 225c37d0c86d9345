"""`reward.json`: a reward that has no weights of its own, saved as its spec."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from robust_rlhf.errors import ConfigError
from robust_rlhf.outputs import require_replaceable
from robust_rlhf.storage import fingerprint, read_json, stored, write_json

REWARD_FILE = "reward.json"


@stored("SavedReward")
@dataclass(frozen=True)
class SavedReward:
    spec: dict[str, Any]


def save_reward(folder: str | Path, spec: dict[str, Any]) -> None:
    require_no_model(folder)
    require_replaceable(Path(folder), [REWARD_FILE])
    write_json(Path(folder, REWARD_FILE), SavedReward(spec))
    with suppress(OSError):
        _receipt(folder).touch()


def was_saved_here(folder: str | Path) -> bool:
    """Whether this user wrote the file that is now in `folder`, and did not download it."""
    with suppress(OSError):
        return _receipt(folder).exists()
    return False


def require_no_model(folder: str | Path) -> None:
    if any(Path(folder, name).exists() for name in ("config.json", "adapter_config.json")):
        raise ConfigError(f"{folder} holds a model, which this reward would hide. Choose another folder.")


def saved_spec(folder: str | Path) -> dict[str, Any] | None:
    file = Path(folder, REWARD_FILE)
    return read_json(file, SavedReward).spec if file.is_file() else None


def _receipt(folder: str | Path) -> Path:
    file = Path(folder, REWARD_FILE).resolve()
    return cached_assets_path("robust_rlhf", "saved") / fingerprint(str(file), file.read_bytes().hex())
