"""The rule for every command's output folder: we replace only what we wrote, and never an input."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from robust_rlhf.errors import ConfigError
from robust_rlhf.storage import format_name_in, is_listed, is_scratch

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
