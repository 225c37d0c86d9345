"""An output folder that one process works in at a time, and that remembers what work it holds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from robust_rlhf.errors import ConfigError
from robust_rlhf.storage import LOCK_FILE, fingerprint, read_json, restore, tidy, write_json

WORK_FILE = "work.json"

_claimed: set[Path] = set()


@dataclass(frozen=True)
class Work:
    """A hash of each setting, so that no text or key is stored."""

    settings: dict[str, str]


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


def require_same_work(folder: str | Path, settings: Mapping[str, Any], note: bool = True) -> None:
    """Note `settings` in a new folder. In a used one, refuse if any differs. Settings of later releases are added.

    Without `note`, nothing is written.
    """
    path = Path(folder, WORK_FILE)
    wanted = {name: fingerprint(value) for name, value in settings.items()}
    noted = read_json(path, Work).settings if path.exists() else {}
    if changed := [name for name in wanted if noted.get(name, wanted[name]) != wanted[name]]:
        raise ConfigError(
            f"{folder} holds work that was done with another {', '.join(changed)}. To continue it, go back to those "
            "settings. To start afresh, choose another --output_dir."
        )
    if note and wanted.keys() - noted.keys():
        write_json(path, Work(noted | wanted))


def rows_fingerprint(rows: Iterable[Mapping[str, Any]]) -> str:
    """Of the content, which a `Dataset`'s own fingerprint is not."""
    return fingerprint([fingerprint(row) for row in rows])
