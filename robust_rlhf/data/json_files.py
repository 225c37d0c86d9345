"""JSON and JSON Lines. Either extension may hold either form, and lines or a list are read a row at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO, cast

from robust_rlhf.data.files import (
    MAX_WRITTEN_CHARACTERS,
    TOO_DEEP,
    IsKnown,
    Row,
    checked_row,
    most_unpacked,
    numbered,
    open_text,
    text_lines,
    too_large,
)
from robust_rlhf.data.folders import AmbiguousSplitError, MissingSplitError, kind_of_part, split_kind
from robust_rlhf.errors import DataError
from robust_rlhf.text.columns import plain_name

_WRAPPERS = ("data", "rows", "items", "records", "pairs", "prompts", "questions")
_BLOCK = 2**16
# Between rows there may also be comments, and the code fence of JSON that was copied from a chat.
_GAP = re.compile(r"(?:\s++|```\w*+|//[^\r\n]*+)*+")


class InvalidJSONError(DataError):
    """The file is not one JSON document."""


@dataclass
class JsonFile:
    """`bare` names the column of rows that are only a text."""

    path: Path
    is_known: IsKnown
    bare: str | None = None

    def key_of(self, split: str | None) -> str | None:
        """The key under which the rows of `split` are listed, if the document is an object that wraps its rows."""
        if not (lists := self._lists):
            return None
        wanted = split or "train"
        found = [key for key in lists if plain_name(key) == plain_name(wanted)]
        found = found or [key for key in lists if (kind_of_part(key) or key) == split_kind(wanted)]
        if not found and (split_kind(wanted) == "train" or not self.has_splits):
            found = [key for key in lists if key.lower() in _WRAPPERS]
        if len(found) != 1:
            error = AmbiguousSplitError if found else MissingSplitError
            problem = f"has {'several lists' if found else 'no list'} of rows for the split {wanted!r}"
            raise error(f"{self.path} {problem}", found or lists)
        return found[0]

    @property
    def has_splits(self) -> bool:
        return any(key.lower() not in _WRAPPERS for key in self._lists)

    def rows(self, key: str | None) -> Iterator[Row]:
        if self._object is not None and key:
            yield from numbered(self._object[key], f"{self.path}, {key} item", bare=self.bare)
        elif self._object is not None:
            yield checked_row(f"{self.path}, line 1", self._object)
        else:
            with open_text(self.path) as file:
                scanner = _Scanner(file, self.path, MAX_WRITTEN_CHARACTERS)
                items = numbered(scanner.items(), f"{self.path}, item", bare=self.bare)
                yield from items if scanner.peek() == "[" else self._lines()

    @cached_property
    def _lists(self) -> list[str]:
        """The keys of the document that hold rows. There are none if the document is itself one row."""
        whole = self._object or {}
        named = (key for key in whole if key.lower() in _WRAPPERS or kind_of_part(key))
        lists = [key for key in named if isinstance(whole[key], list)]
        return [] if sum(self.is_known(key) for key in whole if key not in lists) >= 2 else lists

    @cached_property
    def _object(self) -> dict[str, Any] | None:
        """The document, if it is one object."""
        with open_text(self.path) as file:
            scanner = _Scanner(file, self.path, most_unpacked(self.path))
            if not (opening := scanner.peek(2)).startswith("{"):
                return None
            try:
                whole: dict[str, Any] = scanner.value()
                scanner.require_end()
            except InvalidJSONError:
                if opening[1:] in ("\n", "\r"):
                    raise
                return None
        return whole

    def _lines(self) -> Iterator[Row]:
        for number, line in enumerate(text_lines(self.path), 1):
            where = f"{self.path}, line {number}"
            if _GAP.fullmatch(line):
                continue
            try:
                record = json.loads(line.rstrip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                yield Row(where, {}, _problem(error))
            else:
                yield checked_row(where, record, self.bare)


class _Scanner:
    """Walks the outer list of a document, and leaves each value, of up to `limit` characters, to `json`."""

    def __init__(self, file: TextIO, path: Path, limit: int) -> None:
        self._file, self._path, self._limit = file, path, limit
        self._buffer, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def peek(self, count: int = 1) -> str:
        """What comes next, after any gap. At the end of the file, nothing."""
        while True:
            end = cast(re.Match[str], _GAP.match(self._buffer, self._at)).end() - self._at
            # The buffer may have cut the gap, or the mark that opens a comment or a fence.
            if self._at + end + 3 <= len(self._buffer) or not self._read_more():
                self._at += end
                return self._buffer[self._at : self._at + count]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # A value that the buffer cuts fails in its last few characters, or in a string that is still open.
                is_cut = error.pos + 20 > len(self._buffer) or error.msg.startswith("Unterminated")
                line = self._line_at(error.pos)
                if not (is_cut and self._read_more()):
                    raise self._invalid(_problem(error), line) from error
            except (ValueError, RecursionError) as error:
                raise self._invalid(_problem(error)) from error
            else:
                # A number may go on in the next block.
                size = end - self._at
                if end + 3 <= len(self._buffer) or not self._read_more():
                    self._at += size
                    return value

    def items(self) -> Iterator[Any]:
        self._expect("[")
        while self.peek() != "]":
            yield self.value()
            if self.peek() != "]":
                self._expect(",")
        self._expect("]")
        self.require_end()

    def require_end(self) -> None:
        if self.peek():
            raise self._invalid("invalid JSON (there is more after the end of the document)")

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"invalid JSON (expected {mark!r})")
        self._at += 1

    def _read_more(self) -> bool:
        """Drop what was read, and at least double the rest, so that a long row is parsed only a few times."""
        self._line, self._buffer, self._at = self._line_at(self._at), self._buffer[self._at :], 0
        if len(self._buffer) > self._limit:
            raise too_large(f"{self._path}, line {self._line}")
        more = self._file.read(max(_BLOCK, min(len(self._buffer), self._limit - len(self._buffer))))
        self._buffer += more
        return bool(more)

    def _line_at(self, position: int) -> int:
        return self._line + self._buffer.count("\n", 0, position)

    def _invalid(self, problem: str, line: int | None = None) -> DataError:
        return InvalidJSONError(f"{self._path}, line {line or self._line_at(self._at)}: {problem}. Repair it.")


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON ({error.msg}) near {error.doc[max(0, error.pos - 20) : error.pos + 20]!r}"
    return TOO_DEEP if isinstance(error, RecursionError) else f"invalid JSON ({error})"
