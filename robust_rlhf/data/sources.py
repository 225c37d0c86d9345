"""A file, a folder, a Hub name or a Dataset, read as rows that know where they came from."""

import csv
import gzip
import io
import json
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from bs4 import UnicodeDammit

from robust_rlhf.columns import words
from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 10_000_000
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_HEADER_SEARCH_ROWS = 30
_UNREADABLE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid)

Source: TypeAlias = str | Path | datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset
IsKnown = Callable[[str], bool]
_Line = tuple[int, list[Any]]


@dataclass(frozen=True)
class Row:
    where: str
    values: dict[str, Any]
    problem: str | None = None


def read_rows(source: Source, is_known: IsKnown, split: str | None = None, config: str | None = None) -> Iterator[Row]:
    """Read every row that is not blank. `is_known` recognises column names, and so a header below a title."""
    if not isinstance(source, str | Path):
        return _numbered(_pick_split(source, split), "row", start=0)
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path, is_known)
    if (path / "dataset_info.json").exists() or (path / "dataset_dict.json").exists():
        return _numbered(_pick_split(datasets.load_from_disk(path), split), f"{path}, row", start=0)
    if path.is_dir():
        files = _files_of_split(path / (config or ""), split)
        return (row for file in files for row in _read_file(file, is_known))
    if _suffix(path) in SUFFIXES or path.is_absolute():
        raise DataError(f"{source} does not exist.")
    return _numbered(load_from_hub(str(source), split, config), f"{source}, row", start=0)


def has_split(source: str, split: str, config: str | None = None) -> bool:
    """A single file, or a single saved Dataset, has no splits."""
    if Path(source).is_file() or Path(source, "dataset_info.json").exists():
        return False
    try:
        read = read_rows(source, bool, split, config)
    except DataError:
        return False
    return next(read, None) is not None


def load_from_hub(name: str, split: str | None, config: str | None, streaming: bool = False) -> Any:
    try:
        return datasets.load_dataset(name, name=config, split=split or "train", streaming=streaming)
    except (OSError, ValueError) as error:
        raise DataError(f"{name} is no local file or folder, and the Hub could not supply it: {error}") from error


def _pick_split(data: Any, split: str | None) -> Iterable[dict[str, Any]]:
    if not isinstance(data, dict):
        return data
    name = split or "train"
    if name not in data:
        raise DataError(f"There is no split {name!r}. Choose one of: {', '.join(data)}.")
    return data[name]


def _files_of_split(folder: Path, split: str | None) -> list[Path]:
    files = sorted(
        file
        for file in folder.rglob("*")
        if _suffix(file) in set(SUFFIXES) - {".txt"}
        and not any(part.startswith((".", "~")) for part in file.relative_to(folder).parts)
    )
    named = {file: set(words(file.relative_to(folder))) for file in files}
    wanted = set(words(split or "train"))
    has_splits = any(parts & {"train", "test", "validation", "dev"} for parts in named.values())
    if has_splits or wanted != {"train"}:
        files = [file for file in files if wanted <= named[file]]
    if not files:
        raise DataError(f"{folder} has no data file for the split {split or 'train'!r}. Name a split or a file.")
    return files


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, is_known: IsKnown) -> Iterator[Row]:
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        raise DataError(f"{path}: unknown file type. Save it as one of {', '.join(SUFFIXES)}, gzipped or not.")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        if suffix == ".parquet":
            yield from _numbered(pq.read_table(io.BytesIO(data)).to_pylist(), f"{path}, row")
        elif suffix == ".xlsx":
            yield from _workbook_rows(path, data, is_known)
        else:
            decoded = UnicodeDammit(data or b" ", user_encodings=["utf-8", "windows-1252"])
            if not str(decoded.original_encoding).startswith("utf"):
                logger.warning("%s is not UTF-8, and was read as %s.", path, decoded.original_encoding)
            text = decoded.unicode_markup or ""
            yield from _json_rows(path, text) if "json" in suffix else _delimited_rows(path, text, is_known)
    except _UNREADABLE as error:
        raise DataError(f"{path} cannot be read as {suffix}: {error}") from error


def _numbered(records: Iterable[Any], place: str, start: int = 1) -> Iterator[Row]:
    return (_row(f"{place} {number}", record) for number, record in enumerate(records, start))


def _row(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        return Row(where, {}, f"expected an object with named fields, found {type(record).__name__}")
    if _characters(record) > MAX_ROW_CHARACTERS:
        raise DataError(f"{where}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Remove it.")
    return Row(where, record)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Either extension may hold either form: one document, or one object a line."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("[", "{\n", "{\r")):
            raise DataError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}). Repair it.") from error
        yield from _json_lines(path, text)
        return
    if isinstance(document, dict):
        wrapped = [document[key] for key in document if key.lower() in ("data", "rows", "items", "records", "train")]
        document = wrapped[0] if wrapped and isinstance(wrapped[0], list) else document
    if isinstance(document, list):
        yield from _numbered(document, f"{path}, item")
    else:
        yield _row(f"{path}, line 1", document)


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield _row(where, json.loads(line))
        except json.JSONDecodeError as error:
            yield Row(where, {}, f"invalid JSON at column {error.colno} ({error.msg})")


def _delimited_rows(path: Path, text: str, is_known: IsKnown) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))

    def header(separator: str) -> list[str]:
        top = islice(csv.reader(io.StringIO(text[:100_000], newline=""), delimiter=separator), _HEADER_SEARCH_ROWS)
        return max(top, key=quality, default=[])

    def quality(cells: list[str]) -> tuple[int, int]:
        return _known(cells, is_known), len(cells)

    def lines(quoting: Any) -> Iterator[_Line]:
        # An answer's leading space matters, so spaces are skipped only if the header has them too.
        spaced = all(name.startswith(" ") for name in header(separator)[1:])
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True
        )
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{path}, line {start}: {error}. Check this row's quotes and size.") from error

    separator = max(",\t;|", key=lambda separator: quality(header(separator)))
    try:
        table = list(lines(csv.QUOTE_MINIMAL))
    except DataError:
        if separator != "\t":
            raise
        # Tab-separated files are often written with no quoting, and then a quote is just text.
        table = list(lines(csv.QUOTE_NONE))
    return _table_rows(f"{path}, line", table, is_known)


def _workbook_rows(path: Path, data: bytes, is_known: IsKnown) -> Iterator[Row]:
    sheets = {
        sheet.title: list(enumerate(map(list, sheet.iter_rows(values_only=True)), 1))
        for sheet in openpyxl.load_workbook(io.BytesIO(data), data_only=True).worksheets
    }
    tables = [
        title
        for title, lines in sheets.items()
        if any(_known(cells, is_known) >= 2 for _, cells in lines[:_HEADER_SEARCH_ROWS])
    ]
    if len(tables) > 1:
        raise DataError(f"{path} has data on several sheets ({', '.join(tables)}). Save each as its own file.")
    return _table_rows(f"{path}, row", sheets[(tables or list(sheets))[0]], is_known)


def _known(cells: list[Any], is_known: IsKnown) -> int:
    return sum(isinstance(cell, str) and is_known(cell) for cell in cells)


def _table_rows(place: str, lines: list[_Line], is_known: IsKnown) -> Iterator[Row]:
    lines = [(number, ["" if cell is None else cell for cell in cells]) for number, cells in lines]
    lines = [(number, cells) for number, cells in lines if any(str(cell).strip() for cell in cells)]
    if not lines:
        return
    header_line, header = max(lines[:_HEADER_SEARCH_ROWS], key=lambda line: _known(line[1], is_known))
    names = [str(cell).strip() for cell in header]
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        raise DataError(f"{place} {header_line}: two columns have the same name. Rename one.")
    width = max((position + 1 for position, name in enumerate(names) if name), default=0)
    for number, cells in lines:
        if number <= header_line or cells == header:
            continue
        if len(cells) < width or any(str(cell).strip() for cell in cells[len(names) :]):
            yield Row(f"{place} {number}", {}, f"{len(cells)} cells under a header of {width}; check its quotes")
        else:
            yield _row(f"{place} {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name})
