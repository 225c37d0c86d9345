"""An output folder: what may be replaced in it, its lock, and its record of the work that it holds."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from robust_rlhf.errors import ConfigError
from robust_rlhf.io import migrations
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import (
    LOCK_FILE,
    fingerprint,
    format_name_in,
    is_listed,
    is_scratch,
    read_json,
    restore,
    stored,
    tidy,
    write_json,
)

logger = logging.getLogger(__name__)

_ADVICE = "Choose another --output_dir"


def is_ours(path: Path) -> bool:
    """A file that has our stamp or is as its folder's manifest lists it, or a folder of such files or of our work."""
    if path.is_file():
        return bool(format_name_in(path)) or is_listed(path)
    if any(record.is_file() and format_name_in(record) for record in (path / "stage.json", path / "work.json")):
        return True
    return path.is_dir() and all(is_scratch(entry) or is_ours(entry) for entry in path.iterdir())


def is_empty(path: Path) -> bool:
    return path.is_dir() and all(map(is_scratch, path.iterdir()))


def require_replaceable(
    folder: Path, patterns: Iterable[str], inputs: Sequence[Path] = (), may_go: Callable[[Path], bool] = is_ours
) -> None:
    """Refuse if writing the names that match `patterns` would replace one of `inputs`, or what we did not write."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file, and not a folder. {_ADVICE}.")
    found = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if not is_scratch(path)]
    for path in found:
        if used := [given for given in inputs if given.resolve().is_relative_to(path.resolve())]:
            raise ConfigError(f"{used[0]} is an input, which is never overwritten, and {path} would be. {_ADVICE}.")
    for path in found:
        if not may_go(path):
            raise ConfigError(
                f"{path} would be replaced, but it is not as this command wrote it. {_ADVICE}, or move or delete it."
            )


WORK_FILE, STAGE_FILE, EARLIER = "work.json", "stage.json", "earlier"

_claimed: set[Path] = set()


@stored("Work", version=2)
@dataclass(frozen=True)
class Work:
    """A hash of each setting, and the names of the options that were at their defaults."""

    settings: dict[str, str]
    defaults: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Settings) -> "Work":
        return cls(settings.hashes(), sorted(settings.defaults))


@contextmanager
def lock_output_dir(folder: str | Path) -> Iterator[Path]:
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


def changed_settings(folder: str | Path, settings: Settings, name: str = WORK_FILE) -> list[str]:
    """The settings that differ from those that the work in `folder` was done with."""
    if not (file := Path(folder, name)).exists():
        return []
    if (changed := migrations.changed_settings(file, settings)) is not None:
        return changed
    noted = read_json(file, Work)
    return settings.changed_since(noted.settings, noted.defaults)


def require_same_work(folder: str | Path, settings: Settings) -> None:
    """Note `settings` in a new folder. In a used one, refuse if any differs."""
    if changed := changed_settings(folder, settings):
        raise ConfigError(other_work(folder, changed))
    _note(Path(folder, WORK_FILE), settings)


def other_work(folder: str | Path, changed: Iterable[str]) -> str:
    return (
        f"{folder} holds work that was done with another {', '.join(changed)}. To continue it, go back to those "
        "settings. To start afresh, choose another --output_dir."
    )


def open_stage(folder: Path, settings: Settings) -> Path | None:
    """Leave only work with `settings` in `folder`. Returns where any other has gone, since none is ever deleted."""

    def objection(place: Path) -> str | None:
        if not (place / STAGE_FILE).exists():
            return "has no record of its settings"
        changed = changed_settings(place, settings, STAGE_FILE)
        return f"was made with another {', '.join(changed)}" if changed else None

    earlier, moved_to = folder.parent / EARLIER, None
    with lock_output_dir(folder):
        if not is_empty(folder) and (why := objection(folder)):
            moved_to = next(place for n in count(1) if not (place := earlier / f"{folder.name}.{n}").exists())
            earlier.mkdir(exist_ok=True)
            folder.rename(moved_to)
            logger.warning("%s %s. It is kept in %s, and comes back if you return to that.", folder, why, moved_to)
    if moved_to or is_empty(folder):
        kept = (place for place in sorted(earlier.glob(f"{folder.name}.*")) if not objection(place))
        if same := next(kept, None) or migrations.stage_by_another_name(folder, settings):
            logger.info("%s was made with these settings, so it is used as %s.", same, folder)
            shutil.rmtree(folder, ignore_errors=True)
            same.rename(folder)
    _note(folder / STAGE_FILE, settings)
    return moved_to


def rows_fingerprint(rows: Iterable[Mapping[str, Any]]) -> str:
    """Of the content, which a `Dataset`'s own fingerprint is not."""
    return fingerprint([fingerprint(row) for row in rows])


def _note(file: Path, settings: Settings) -> None:
    if not file.exists() or migrations.is_outdated(file) or read_json(file, Work) != Work.of(settings):
        write_json(file, Work.of(settings))
