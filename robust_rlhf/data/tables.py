"""CSV, TSV and workbooks: finding the header, and the rows of data below it."""

import csv
import io
import re
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from robust_rlhf.data.rows import MAX_WRITTEN_CHARACTERS, Row, checked_row, too_large
from robust_rlhf.data.text_files import most_unpacked, open_bytes, open_text, text_lines
from robust_rlhf.errors import DataError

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
