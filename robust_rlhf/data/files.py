"""Text files, tables and workbooks as rows that know where they came from."""

import csv
import gzip
import io
import json
import logging
import re
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TextIO, TypeVar

from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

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


_MAX_ROW_LINES = 2_000_000
_HEADER_SEARCH_ROWS = 30
_SEPARATORS = ",\t;|"
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?[\d.,]+")

IsKnown = Callable[[str], bool]
_Line = tuple[int, list[Any]]


class _QuotingError(DataError):
    """The file's quotes do not follow the rules of CSV."""


def delimited_rows(path: Path, is_known: IsKnown, ignored: Counter[str]) -> Iterator[Row]:
    """`ignored` counts the lines that are not data, by kind."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_WRITTEN_CHARACTERS))

    def quality(number: int, cells: list[str]) -> tuple[int, int, int]:
        # Of two rows with as many known names, the later is data that happens to start with such a word.
        known = _known(cells, is_known)
        return known, -number if known else 0, len(cells)

    candidates = [(mark, *row) for mark, top in _openings(path).items() for row in enumerate(top)]
    separator, _, header = max(candidates, key=lambda found: quality(*found[1:]), default=(",", 0, []))
    lines = partial(_delimited_lines, path, separator, header)
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":
        try:
            deque(lines(quoting), maxlen=0)
        except _QuotingError:
            # Tab-separated files are often written with no quoting, and then a quote is just text.
            quoting = csv.QUOTE_NONE
    return _table_rows(f"{path}, line", lines(quoting, refuse_merged=separator == "\t"), is_known, ignored)


def has_header(path: Path, is_known: IsKnown) -> bool:
    """Whether a file opens with column names, and not with sentences. Below a title, it takes two names."""
    return any(
        _known(cells, is_known) >= (2 if number else 1) and not any(re.search(r"[?!]|\.$|( \S+){3}", c) for c in cells)
        for top in _openings(path).values()
        for number, cells in enumerate(filter(None, top))
    )


def workbook_rows(path: Path, is_known: IsKnown, ignored: Counter[str]) -> Iterator[Row]:
    with open_bytes(path) as file:
        # The reader holds all of a workbook's text at once.
        unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
        if unpacked > most_unpacked(path):
            raise DataError(f"{path} unpacks to {unpacked:,} bytes, which is over the limit. Save it as CSV.")
        with closing(import_module("openpyxl").load_workbook(file, read_only=True, data_only=True)) as workbook:
            tops = {sheet: list(islice(_sheet_lines(sheet), _HEADER_SEARCH_ROWS)) for sheet in workbook.worksheets}
            known = {
                sheet: max((_known(cells, is_known) for _, cells in top), default=0) for sheet, top in tops.items()
            }
            tables = [sheet for sheet, count in known.items() if count >= 2]
            if len(tables) > 1:
                titles = ", ".join(sheet.title for sheet in tables)
                raise DataError(f"{path} has data on several sheets ({titles}). Save each as its own file.")
            sheet = max(known, key=known.__getitem__)
            filled = (at for _, cells in tops[sheet] for at, cell in enumerate(cells, 1) if cell is not None)
            yield from _table_rows(f"{path}, row", _sheet_lines(sheet, max(filled, default=1)), is_known, ignored)


def _sheet_lines(sheet: Any, width: int | None = None) -> Iterator[_Line]:
    # A sheet's stated size takes in every cell that was ever formatted, and may also be too small.
    sheet.reset_dimensions()
    rows = enumerate(sheet.iter_rows(max_col=width, values_only=True), 1)
    return ((number, list(cells)) for number, cells in rows if cells.count(None) < len(cells))


def _openings(path: Path) -> dict[str, list[list[str]]]:
    """The first rows, as each separator would split them."""
    with open_text(path) as file:
        opening = file.read(100_000)
    readers = {mark: csv.reader(io.StringIO(opening, newline=""), delimiter=mark) for mark in _SEPARATORS}
    return {mark: list(islice(reader, _HEADER_SEARCH_ROWS)) for mark, reader in readers.items()}


def _delimited_lines(
    path: Path, separator: str, header: list[str], quoting: Any, refuse_merged: bool = False
) -> Iterator[_Line]:
    start, size = 1, 0
    written: list[str] = []

    def counted() -> Iterator[str]:
        nonlocal size
        for line in text_lines(path):
            size += len(line)
            if size > MAX_WRITTEN_CHARACTERS or len(written) > _MAX_ROW_LINES:
                raise too_large(f"{path}, line {start}")
            written.append(line)
            yield line

    # An answer's leading space matters, so spaces are skipped only if the header has them too.
    spaced = all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(counted(), delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True)
    try:
        for cells in reader:
            if refuse_merged and _are_whole_rows(written, len(header)):
                raise DataError(
                    f"{path}, lines {start} to {reader.line_num} may be one row with a quoted cell, or separate "
                    "rows with stray quotes. If they are separate, remove the quote that opens a cell on line "
                    f"{start}. If they are one, save the table as CSV."
                )
            yield start, cells
            start, size = reader.line_num + 1, 0
            written.clear()
    except csv.Error as error:
        raise _QuotingError(f"{path}, line {start}: {error}. Check this row's quotes.") from error


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Whether the lines of one quoted row would each be a row of their own. Indented lines of code would not."""
    filled = [line for line in lines if line.strip()]
    return len(filled) > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in filled)


def _known(cells: list[Any], is_known: IsKnown) -> int:
    return sum(isinstance(cell, str) and is_known(cell) for cell in cells)


def _table_rows(place: str, lines: Iterable[_Line], is_known: IsKnown, ignored: Counter[str]) -> Iterator[Row]:
    lines = ((number, ["" if cell is None else cell for cell in cells]) for number, cells in lines)
    lines = ((number, cells) for number, cells in lines if any(str(cell).strip() for cell in cells))
    if not (top := list(islice(lines, _HEADER_SEARCH_ROWS))):
        return
    header_line, header = max(top, key=lambda line: _known(line[1], is_known))
    names = [str(cell).strip() for cell in header]
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        raise DataError(f"{place} {header_line}: two columns have the same name. Rename one.")
    width = max((position + 1 for position, name in enumerate(names) if name), default=0)
    for (number, cells), (following, _) in pairwise(chain(top, lines, [(0, [])])):
        if number < header_line:
            ignored["lines above the header"] += 1
        elif cells == header:
            ignored["repeated headers"] += number != header_line
        elif not following and _is_footer(cells):
            ignored["totals rows and other footers"] += 1
        elif len(cells) < width or any(str(cell).strip() for cell in cells[len(names) :]):
            yield Row(f"{place} {number}", {}, f"{len(cells)} cells under a header of {width}; check its quotes")
        else:
            values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield checked_row(f"{place} {number}", values)


def _is_footer(cells: list[Any]) -> bool:
    """A row of totals, or the end of the code fence that a table was copied with."""
    filled = [text for cell in cells if (text := str(cell).strip())]
    labels = [text for text in filled if not _FIGURE.fullmatch(text)]
    return filled == ["```"] or (len(labels) == 1 < len(filled) and bool(_TOTAL.fullmatch(labels[0])))
