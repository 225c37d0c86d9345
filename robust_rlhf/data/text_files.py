"""A text file, gzipped or not, read a line at a time."""

import gzip
import io
import json
import logging
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from robust_rlhf.data.rows import MAX_WRITTEN_CHARACTERS, too_large

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 50_000_000
_SAMPLED_MB = 32


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Bytes that do not decode become surrogates, for which their row is named."""
    return io.TextIOWrapper(open_bytes(path), _encoding(path, path.stat().st_mtime_ns), "surrogateescape", newline="")


@lru_cache
def _encoding(path: Path, modified: int) -> str:
    """Excel's plain CSV is Windows-1252. chardet and its like take all of a UTF-8 file with one bad byte for that."""
    with open_bytes(path) as file:
        marked, blocks = json.detect_encoding(file.peek(4)), islice(iter(partial(file.read, 2**20), b""), _SAMPLED_MB)
        runs = list(islice((run for b in blocks if not b.isascii() for run in re.findall(rb"[\x80-\xff]+", b)), 10_000))
    # Its accents stand alone. Longer runs that are not UTF-8 are of another script, whose code page we cannot know.
    accents = sum(len(run) < 4 and run.decode(errors="ignore").encode() != run for run in runs)
    if marked != "utf-8" or 2 * accents <= len(runs):
        return marked
    logger.warning("%s is not UTF-8, and is read as Windows-1252.", path.name)
    return "cp1252"


def text_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_WRITTEN_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_WRITTEN_CHARACTERS:
                raise too_large(f"{path}, line {number}")
            yield line


def most_unpacked(path: Path) -> int:
    """How large a file that is held whole may grow. Real ones unpack to about ten times their size."""
    return max(MAX_UNPACKED_BYTES, 100 * path.stat().st_size)
