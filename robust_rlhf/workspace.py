"""An output folder that one process works in at a time, and that remembers what work it holds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from robust_rlhf.errors import ConfigError
from robust_rlhf.settings import Settings
from robust_rlhf.storage import LOCK_FILE, fingerprint, read_json, restore, stored, tidy, write_json

WORK_FILE = "work.json"
BY_OPENING = "grouping of prompts"
"""The fact under which work that rests on a split notes `begun_by_opening`."""

_claimed: set[Path] = set()


@stored("Work", version=2)
@dataclass(frozen=True)
class Work:
    """A hash of each setting, and the names of the options that were at their defaults."""

    settings: dict[str, str]
    defaults: list[str] = field(default_factory=list)


@contextmanager
def claimed(folder: str | Path) -> Iterator[Path]:
    """Hold `folder` for this process. The system frees the lock when its holder dies, however it dies."""
    restore(Path(folder).resolve())
    lock = filelock.FileLock(Path(folder, LOCK_FILE), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"Another run is writing to {folder}. Wait for it, or choose another --output_dir.") from None
    _claimed.add(held := Path(folder).resolve())
    try:
        tidy(Path(folder))
        yield Path(folder)
    finally:
        _claimed.discard(held)
        lock.release()


def is_claimed_here(folder: str | Path) -> bool:
    return Path(folder).resolve() in _claimed


def changed_settings(folder: str | Path, settings: Settings) -> list[str]:
    """The settings that differ from those that the work in `folder` was done with."""
    if not Path(folder, WORK_FILE).exists():
        return []
    noted = read_json(Path(folder, WORK_FILE), Work)
    return settings.changed_since(noted.settings, noted.defaults)


def require_same_work(folder: str | Path, settings: Settings) -> None:
    """Note `settings` in a new folder. In a used one, refuse if any differs, and add those of later releases."""
    if changed := changed_settings(folder, settings):
        raise ConfigError(other_work(folder, changed))
    path, work = Path(folder, WORK_FILE), Work(settings.hashes(), sorted(settings.defaults))
    if not path.exists() or read_json(path, Work) != work:
        write_json(path, work)


def begun_by_opening(folder: str | Path) -> bool:
    """Whether the work in `folder` groups prompts by their opening turn, as earlier releases did, and so must go on."""
    path = Path(folder, WORK_FILE)
    return path.exists() and read_json(path, Work).settings.get(BY_OPENING) != fingerprint(False)


def other_work(folder: str | Path, changed: Iterable[str]) -> str:
    return (
        f"{folder} holds work that was done with another {', '.join(changed)}. To continue it, go back to those "
        "settings. To start afresh, choose another --output_dir."
    )


def folder_for(parent: Path, prefix: str, settings: Settings) -> Path:
    """The folder that holds the work for `settings`, whichever release named it, or else a new one."""
    noted = (file.parent for file in sorted(parent.glob(f"{prefix}-*/{WORK_FILE}")))
    new = parent / f"{prefix}-{settings.key()[:8]}"
    return next((folder for folder in noted if not changed_settings(folder, settings)), new)


def rows_fingerprint(rows: Iterable[Mapping[str, Any]]) -> str:
    """Of the content, which a `Dataset`'s own fingerprint is not."""
    return fingerprint([fingerprint(row) for row in rows])
