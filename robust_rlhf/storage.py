"""Atomic, versioned files: everything we store goes through here."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pandas as pd
import pydantic

from robust_rlhf.errors import DataError

FORMAT_VERSION = 1

T = TypeVar("T")
Number = Annotated[float, pydantic.BeforeValidator(lambda value: float("nan") if value is None else value)]
"""A float that may be NaN, which JSON holds as null."""


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` only if the block succeeds."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        draft = Path(scratch, path.name)
        yield draft
        if path.is_dir():
            # A folder cannot be renamed over another, so the old one steps aside first.
            shutil.move(path, Path(scratch, f"{path.name}.old"))
        draft.replace(path)


def write_text(path: str | Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: str | Path, record: Any) -> None:
    """Save a dataclass with its format's name and version. A number that is not finite becomes null."""
    fields = json.loads(pydantic.TypeAdapter(type(record)).dump_json(record))
    stamped = {"format": type(record).__name__, "format_version": FORMAT_VERSION, **fields}
    write_text(path, json.dumps(stamped, indent=2, ensure_ascii=False) + "\n")


def read_json(path: str | Path, kind: type[T]) -> T:
    """Open what `write_json` saved, as the dataclass `kind`."""
    try:
        fields = json.loads(Path(path).read_bytes())
        _check_stamp(path, fields, kind.__name__)
        return pydantic.TypeAdapter(kind).validate_python(fields)
    except (json.JSONDecodeError, pydantic.ValidationError) as error:
        raise DataError(f"{path} is damaged: {error}") from error


def write_table(path: str | Path, table: pd.DataFrame, name: str) -> None:
    stamped = table.copy(deep=False)
    stamped.attrs = {**table.attrs, "format": name, "format_version": FORMAT_VERSION}
    with atomic(path) as draft:
        stamped.to_parquet(draft, index=False)


def read_table(path: str | Path, name: str) -> pd.DataFrame:
    table = pd.read_parquet(path)
    _check_stamp(path, table.attrs, name)
    return table


def fingerprint(*parts: Any) -> str:
    """A short hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _check_stamp(path: str | Path, stamp: dict[Any, Any], name: str) -> None:
    if stamp.get("format") != name:
        raise DataError(f"{path} holds {stamp.get('format', 'something else')}, not {name}.")
    if stamp["format_version"] > FORMAT_VERSION:
        raise DataError(f"{path} has format version {stamp['format_version']}. Upgrade robust-rlhf to open it.")
