"""A text file, gzipped or not, read a line at a time."""

import gzip
import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from robust_rlhf.data.rows import MAX_WRITTEN_CHARACTERS, too_large

MAX_UNPACKED_BYTES = 50_000_000


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> TextIO:
    """UTF-8, UTF-16 or UTF-32. Bytes that do not decode become surrogates, for which their row is named."""
    file = open_bytes(path)
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape", newline="")


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_WRITTEN_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_WRITTEN_CHARACTERS:
                raise too_large(f"{path}, line {number}")
            yield line


def most_unpacked(path: Path) -> int:
    """How large a file that is held whole may grow. Real ones unpack to about ten times their size."""
    return max(MAX_UNPACKED_BYTES, 100 * path.stat().st_size)
