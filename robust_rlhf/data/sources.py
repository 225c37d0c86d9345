"""A file, a folder, a Hub name or a Dataset, read as rows that know where they came from."""

import logging
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from robust_rlhf.data.arrow import row_restorer
from robust_rlhf.data.files import (
    MAX_ROW_CHARACTERS,
    IsKnown,
    Row,
    checked_row,
    delimited_rows,
    has_header,
    numbered,
    open_bytes,
    text_lines,
    too_large,
    workbook_rows,
)
from robust_rlhf.data.folders import (
    SUFFIXES,
    AmbiguousSplitError,
    MissingSplitError,
    data_files,
    files_of_split,
    is_pattern,
    kind_of_part,
    listed,
    marked_split,
    suffix_of,
)
from robust_rlhf.data.json_files import JsonFile
from robust_rlhf.data.known_datasets import PREFERENCE_SPLITS
from robust_rlhf.data.layouts import is_known_column
from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

_PARQUET_ROWS = 1000
_UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, zipfile.BadZipFile, pa.ArrowException)
# What openpyxl raises on a zip that lacks a workbook's parts, or has other things in them.
_NO_WORKBOOK = (LookupError, SyntaxError, TypeError, ValueError)

Source: TypeAlias = str | Path | datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset


class RowSource:
    """The rows of one split, which can be read several times.

    `is_known` recognises column names, and so a header below a title. With `bare`, a file may also be a list of
    texts, which become the values of that column.

    Attributes:
        files: the names of the files that are read, relative to their folder.
        split: the split that was chosen, or None if the source has no splits.
        notes: what the user should know about this reading.
        ignored: the lines of the last reading that were not data, counted by kind.
    """

    def __init__(
        self,
        source: Source,
        is_known: IsKnown,
        split: str | None = None,
        config: str | None = None,
        bare: str | None = None,
    ) -> None:
        self.files: list[str] = []
        self.split: str | None = None
        self.notes: list[str] = []
        self.ignored: Counter[str] = Counter()
        self._is_known, self._bare = is_known, bare
        self._readers: list[Callable[[], Iterator[Row]]] = []
        if isinstance(source, str | Path):
            self._add_named(source, split, config)
        else:
            self._add_dataset(list(source) if isinstance(source, Iterator) else source, split, "row")
        self._marked = self._split_to_pick(split or "train")

    def __iter__(self) -> Iterator[Row]:
        for row in self._all_rows():
            if row.problem or self._marked in (None, kind := marked_split(row.values) or "train"):
                yield row
            else:
                self.ignored[f"rows marked as {kind}"] += 1

    def _all_rows(self) -> Iterator[Row]:
        self.ignored.clear()
        return (row for read in self._readers for row in read())

    def _split_to_pick(self, split: str) -> str | None:
        """The split whose rows are picked by their `split` column. With None, all rows are read."""
        wanted = kind_of_part(split) or ("train" if self.split else split)
        marks = (marked_split(row.values) for row in self._all_rows() if not row.problem)
        if (first := next(marks, None)) is None:
            return wanted if wanted == "train" else None
        # Rows that are all of one split are a file that the user named, as a test set is for an audit.
        if len(kinds := {first, *(mark or "train" for mark in marks)}) == 1:
            return None
        if wanted not in kinds:
            raise MissingSplitError(f"No row is marked as the split {split!r}", sorted(kinds))
        self.split = split
        return wanted

    def _add_named(self, source: str | Path, split: str | None, config: str | None) -> None:
        path = Path(source).expanduser()
        if path.is_file():
            self._add_file(path, path.name, split)
        elif (path / "dataset_info.json").exists() or (path / "dataset_dict.json").exists():
            self._add_dataset(datasets.load_from_disk(path), split, f"{path}, row")
        elif path.is_dir():
            self._add_folder(path / (config or ""), split)
        elif suffix_of(path) in SUFFIXES or path.is_absolute():
            raise DataError(f"{source} does not exist.")
        else:
            self._add_dataset({split or "train": load_from_hub(str(source), split, config)}, split, f"{source}, row")

    def _add_dataset(self, data: Any, split: str | None, place: str) -> None:
        if isinstance(data, dict):
            self.split = split or "train"
            if self.split not in data:
                raise MissingSplitError(f"There is no split {self.split!r}", list(data))
            data = data[self.split]
        restore = row_restorer(data.data.schema, decode=False) if isinstance(data, datasets.Dataset) else None
        self._readers.append(lambda: numbered(map(restore, data) if restore else data, place, 0, self._bare))

    def _add_folder(self, folder: Path, split: str | None) -> None:
        try:
            files, unassigned = files_of_split(folder, split, self._holds_rows)
        except AmbiguousSplitError as error:
            forms = ([f"{split or 'train'}_{form}" for form in known] for known in PREFERENCE_SPLITS.values())
            if not (names := next((names for names in forms if set(names) <= set(error.choices)), None)):
                raise
            self._add_folder(folder, names[0])
            logger.warning("Of %s, only %s holds the preference pairs, so it was read.", listed(names), names[0])
            return
        except MissingSplitError:
            # The split may be a key in a JSON file, or a column's value, and not in a file's name.
            files, unassigned = [f for f in data_files(folder) if has_split(str(folder / f), split or "train")], []
            if not files:
                raise
        for file in files:
            self._add_file(folder / file, file.as_posix(), None if is_pattern(split or "") else split)
        self.split = split or "train"
        if unassigned:
            self.notes.append(f"These files name no split, and were not read: {listed(unassigned)}.")

    def _holds_rows(self, path: Path) -> bool:
        """Whether a file has data, and not statistics or settings."""
        try:
            first = next(iter(RowSource(path, self._is_known)), None)
        except DataError:
            return False
        return first is not None and any(map(self._is_known, first.values))

    def _add_file(self, path: Path, name: str, split: str | None) -> None:
        if suffix_of(path) not in SUFFIXES:
            raise DataError(f"{path}: unknown file type. Save it as one of {', '.join(SUFFIXES)}, gzipped or not.")
        with _reading(path):
            reader = self._reader(path, split)

        def read() -> Iterator[Row]:
            with _reading(path):
                yield from reader()

        self.files.append(name)
        self._readers.append(read)

    def _reader(self, path: Path, split: str | None) -> Callable[[], Iterator[Row]]:
        suffix = suffix_of(path)
        if suffix == ".parquet":
            return partial(_parquet_rows, path)
        if suffix == ".xlsx":
            return partial(workbook_rows, path, self._is_known, self.ignored)
        if "json" in suffix:
            document = JsonFile(path, self._is_known, self._bare)
            key = document.key_of(split)
            self.split = key if document.has_splits else self.split
            return partial(document.rows, key)
        if self._bare and suffix == ".txt" and not has_header(path, self._is_known):
            return partial(_text_rows, path, self._bare)
        return partial(delimited_rows, path, self._is_known, self.ignored)


def read_rows(
    source: Source, is_known: IsKnown, split: str | None = None, config: str | None = None, bare: str | None = None
) -> Iterator[Row]:
    """Read a `RowSource` once, and log what was read."""
    rows = RowSource(source, is_known, split, config, bare)
    yield from (read := list(rows))
    logger.info("Read %d rows%s.%s", len(read), origin(rows.files, rows.split), left_out(+rows.ignored))
    for note in rows.notes:
        logger.warning("%s", note)


def origin(files: list[str], split: str | None) -> str:
    """The end of a sentence that says what was read."""
    return (f" of {listed(files)}" if files else "") + (f" as the split {split!r}" if split else "")


def left_out(ignored: dict[str, int]) -> str:
    return f" Left out {', '.join(f'{kind} ({count:,})' for kind, count in ignored.items())}." if ignored else ""


def has_split(source: str, split: str, config: str | None = None) -> bool:
    """Whether there is a held-out `split`. One with several readings is an error."""
    if suffix_of(Path(source)) == ".txt":
        return False
    try:
        rows = RowSource(source, is_known_column, split, config)
    except MissingSplitError:
        return False
    except AmbiguousSplitError as error:
        raise AmbiguousSplitError(error.problem, error.choices, "--dataset_test_split") from error
    return rows.split is not None and next(iter(rows), None) is not None


def load_from_hub(name: str, split: str | None, config: str | None, streaming: bool = False) -> Any:
    split = split or "train"
    if name in PREFERENCE_SPLITS and split in ("train", "test"):
        split += f"_{PREFERENCE_SPLITS[name][0]}"
    try:
        return datasets.load_dataset(name, name=config, split=split, streaming=streaming)
    except (OSError, ValueError) as error:
        problem = f"{name} is no local file or folder, and the Hub could not supply it: {error}"
        raise MissingSplitError(problem) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    suffix = suffix_of(path)
    failures: tuple[type[Exception], ...] = _UNREADABLE + _NO_WORKBOOK if suffix == ".xlsx" else _UNREADABLE
    try:
        yield
    except DataError:
        raise
    except failures as error:
        raise DataError(f"{path} cannot be read as {suffix}: {error}. Export or download it again.") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    with open_bytes(path) as file:
        table, start = pq.ParquetFile(file), 1
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            # A character takes at most four bytes.
            if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(1, group.num_rows):
                raise too_large(f"{path}, in rows {start} to {start + group.num_rows - 1}")
            start += group.num_rows
        rows = (row for batch in table.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
        restore = row_restorer(table.schema_arrow, decode=True)
        yield from numbered(map(restore, rows) if restore else rows, f"{path}, row")


def _text_rows(path: Path, column: str) -> Iterator[Row]:
    for number, line in enumerate(text_lines(path), 1):
        if line.strip():
            yield checked_row(f"{path}, line {number}", line.strip(), column)
