"""A text file, gzipped or not, read a line at a time."""

import gzip
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from robust_rlhf.data.rows import MAX_WRITTEN_CHARACTERS, too_large


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@dataclass
class TextFile:
    path: Path

    def open(self) -> TextIO:
        """UTF-8, UTF-16 or UTF-32. Bytes that do not decode become surrogates, for which their row is named."""
        file = open_bytes(self.path)
        return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape", newline="")

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_WRITTEN_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_WRITTEN_CHARACTERS:
                    raise too_large(f"{self.path}, line {number}")
                yield line
