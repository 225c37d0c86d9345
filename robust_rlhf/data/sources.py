"""A file, a folder, a Hub name or a Dataset, read as rows that know where they came from."""

import codecs
import csv
import gzip
import io
import json
import logging
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeAlias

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
_PARQUET_ROWS = 1000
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
        opened: Any = partial(gzip.open if path.suffix.lower() == ".gz" else open, path, "rb")
        if suffix == ".parquet":
            with opened() as file:
                batches = pq.ParquetFile(file).iter_batches(_PARQUET_ROWS)
                yield from _numbered((row for batch in batches for row in batch.to_pylist()), f"{path}, row")
        elif suffix == ".xlsx":
            with opened() as file:
                yield from _workbook_rows(path, file.read(), is_known)
        else:
            with _as_text(path, opened) as text:
                yield from _json_rows(path, text) if "json" in suffix else _delimited_rows(path, text, is_known)
    except _UNREADABLE as error:
        raise DataError(f"{path} cannot be read as {suffix}: {error}") from error


def _as_text(path: Path, opened: Callable[[], BinaryIO]) -> TextIO:
    """UTF-8 is read as it is needed. A file in another encoding is decoded whole."""
    with opened() as file, suppress(UnicodeDecodeError):
        for _ in codecs.iterdecode(iter(partial(file.read, 2**20), b""), "utf-8"):
            pass
        return io.TextIOWrapper(opened(), "utf-8-sig", newline="")
    with opened() as file:
        decoded = UnicodeDammit(file.read(), user_encodings=["utf-8", "windows-1252"])
    if not str(decoded.original_encoding).startswith("utf"):
        _warn_of_encoding(path, path.stat().st_mtime_ns, decoded.original_encoding)
    return io.StringIO(decoded.unicode_markup or "", newline="")


@cache
def _warn_of_encoding(path: Path, version: int, encoding: str) -> None:
    """Once, though pairs are read in two passes."""
    logger.warning("%s is not UTF-8, and was read as %s.", path, encoding)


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


def _json_rows(path: Path, file: TextIO) -> Iterator[Row]:
    """Either extension may hold either form: one document, which is read whole, or one object a line."""
    top = list(islice(filter(str.strip, file), 2))
    file.seek(0)
    if len(top) == 2 and _is_object(top[0]):
        yield from _json_lines(path, file)
        return
    text = file.read()
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("[", "{\n", "{\r")):
            raise DataError(f"{path}, line {error.lineno}: invalid JSON ({error.msg}). Repair it.") from error
        yield from _json_lines(path, io.StringIO(text, newline=None))
        return
    if isinstance(document, dict):
        wrapped = [document[key] for key in document if key.lower() in ("data", "rows", "items", "records", "train")]
        document = wrapped[0] if wrapped and isinstance(wrapped[0], list) else document
    if isinstance(document, list):
        yield from _numbered(document, f"{path}, item")
    else:
        yield _row(f"{path}, line 1", document)


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except json.JSONDecodeError:
        return False


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        where = f"{path}, line {number}"
        try:
            if line.strip():
                yield _row(where, json.loads(line))
        except json.JSONDecodeError as error:
            yield Row(where, {}, f"invalid JSON at column {error.colno} ({error.msg})")


def _delimited_rows(path: Path, file: TextIO, is_known: IsKnown) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    opening = file.read(100_000)

    def header(separator: str) -> list[str]:
        top = islice(csv.reader(io.StringIO(opening, newline=""), delimiter=separator), _HEADER_SEARCH_ROWS)
        return max(top, key=quality, default=[])

    def quality(cells: list[str]) -> tuple[int, int]:
        return _known(cells, is_known), len(cells)

    def lines(quoting: Any) -> Iterator[_Line]:
        # An answer's leading space matters, so spaces are skipped only if the header has them too.
        spaced = all(name.startswith(" ") for name in header(separator)[1:])
        file.seek(0)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True)
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{path}, line {start}: {error}. Check this row's quotes and size.") from error

    separator = max(",\t;|", key=lambda separator: quality(header(separator)))
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":
        try:
            deque(lines(quoting), maxlen=0)
        except DataError:
            # Tab-separated files are often written with no quoting, and then a quote is just text.
            quoting = csv.QUOTE_NONE
    return _table_rows(f"{path}, line", lines(quoting), is_known)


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


def _table_rows(place: str, lines: Iterable[_Line], is_known: IsKnown) -> Iterator[Row]:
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
    for number, cells in chain(top, lines):
        if number <= header_line or cells == header:
            continue
        if len(cells) < width or any(str(cell).strip() for cell in cells[len(names) :]):
            yield Row(f"{place} {number}", {}, f"{len(cells)} cells under a header of {width}; check its quotes")
        else:
            yield _row(f"{place} {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name})
