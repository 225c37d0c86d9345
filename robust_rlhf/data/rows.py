"""A row that knows where it came from, and the limits on what one may hold."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from robust_rlhf.errors import DataError

T = TypeVar("T")
MAX_ROW_CHARACTERS = 10_000_000
# Quotes and escapes make a row longer in its file. No reader holds more than this of one row.
MAX_WRITTEN_CHARACTERS = 2 * MAX_ROW_CHARACTERS
MAX_DEPTH = 40
TOO_DEEP = f"lists or objects are nested more than {MAX_DEPTH} deep"


@dataclass(frozen=True)
class Row:
    where: str
    values: dict[str, Any]
    problem: str | None = None


def broken_row(where: str, problem: object) -> DataError:
    return DataError(f"{where}: {problem}. Fix the row, or pass `--skip_bad_rows`.")


def converted(rows: Iterable[Row], convert: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Stops at the first row that is broken, or that `convert` refuses, and names it."""
    for row in rows:
        try:
            if row.problem:
                raise DataError(row.problem)
            yield convert(row.values)
        except DataError as error:
            raise DataError(f"{row.where}: {str(error).rstrip('.')}.") from error


def too_large(where: str) -> DataError:
    return DataError(f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Remove it.")


def numbered(records: Iterable[Any], place: str, start: int = 1, bare: str | None = None) -> Iterator[Row]:
    return (checked_row(f"{place} {number}", record, bare) for number, record in enumerate(records, start))


def checked_row(where: str, record: Any, bare: str | None = None) -> Row:
    """With `bare`, a record that is only a text or a list of messages is the value of that column."""
    if bare and isinstance(record, str | list):
        record = {bare: record}
    if not isinstance(record, dict):
        return Row(where, {}, f"expected an object with named fields, found {type(record).__name__}")
    try:
        size = checked_size(record)
    except DataError as error:
        return Row(where, {}, str(error))
    if size > MAX_ROW_CHARACTERS:
        raise too_large(where)
    return Row(where, record)


def checked_size(value: Any, depth: int = 0) -> int:
    """The number of characters in `value`. Refuses what neither Arrow nor a tokenizer can take."""
    if isinstance(value, str):
        _require_whole_characters(value)
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if depth > MAX_DEPTH:
        raise DataError(TOO_DEEP)
    if isinstance(value, dict):
        _require_whole_characters("".join(map(str, value)))
    return sum(checked_size(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def _require_whole_characters(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.end][:40]
        raise DataError(
            f"the text {near!r} ends in a character that is cut, or else the file must be saved as UTF-8 "
            '("CSV UTF-8" in Excel)'
        ) from error
