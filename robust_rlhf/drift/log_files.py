"""The files of a rollout log, and their rows with one rollout in each."""

import glob
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from robust_rlhf.data.folders import SUFFIXES, listed, suffix_of
from robust_rlhf.data.rows import Row, checked_row
from robust_rlhf.data.sources import RowSource
from robust_rlhf.data.tables import IsKnown
from robust_rlhf.data.text_files import open_text
from robust_rlhf.errors import DataError
from robust_rlhf.storage import format_name_in

HOW_TO_LOG = "TRL and ms-swift write rollouts with `log_completions`, and verl with `trainer.rollout_data_dir`."
# A run's folder may hold its rollouts several times over. The trainer's own files are whole, and W&B's may be cut.
_BY_PREFERENCE = (r"completions_\*\.parquet|completions\.jsonl.*|\*\.jsonl.*", r".*\.table\.json", r".*")
_NUMBERS = re.compile(r"\d+_[0-9a-f]{8,}(?=\.table\.json)|\d+")
_MESSAGE = re.compile(r'\{(?=.*"role":"\w+")', re.DOTALL)
_TABLE_OPENING = re.compile(r'\s*\{\s*"(?:columns|column_types|_type)"\s*:')


def find_log_files(source: str | Path, is_known: IsKnown) -> list[Path]:
    """The files of one run, in the order of the numbers in their names. `source` is a file, a folder or a pattern."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        if not (matches := [Path(match) for match in glob.glob(str(path)) if Path(match).is_file()]):  # noqa: PTH207
            raise DataError(f"{source} does not exist. Name a log of rollouts, or its folder. {HOW_TO_LOG}")
        return sorted(matches, key=_in_order)
    series = defaultdict(list)
    for file in sorted(path.rglob("*"), key=_in_order):
        hidden = any(part.startswith((".", "~", "checkpoint-")) for part in file.relative_to(path).parts)
        if not hidden and suffix_of(file) in set(SUFFIXES) - {".txt"} and file.is_file():
            series[file.with_name(_NUMBERS.sub("*", file.name))].append(file)
    for name in _BY_PREFERENCE:
        found = [pattern for pattern in series if re.fullmatch(name, pattern.name)]
        # In a file of any name, a step or a reward beside the two texts tells a log from training data.
        least = 3 if name == _BY_PREFERENCE[-1] else 2
        found = [one for one in found if any(_known_columns(file, is_known) >= least for file in series[one])]
        if len(found) > 1:
            raise DataError(
                f"{source} holds several logs, which may be of different runs: {listed(found)}. Name one, or give "
                "a pattern in quotes for files that belong together."
            )
        if found:
            return series[found[0]]
    unread = f" in {listed([pattern.relative_to(path) for pattern in series])}" if series else ""
    raise DataError(f"{source} has no rollouts{unread}. {HOW_TO_LOG} For another table, name the file itself.")


def file_rows(path: Path, is_known: IsKnown, dropped: Counter[str]) -> Iterator[Row]:
    if not path.stat().st_size:
        return
    if suffix_of(path) == ".json" and (table := _wandb_table(path)):
        for number, cells in enumerate(table["data"], 1):
            where = f"{path}, row {number}"
            if isinstance(cells, list) and len(cells) == len(table["columns"]):
                yield checked_row(where, dict(zip(map(str, table["columns"]), cells, strict=True)))
            else:
                yield Row(where, {}, f"expected a list of {len(table['columns'])} cells")
        return
    yield from map(_with_messages, source := RowSource(path, is_known))
    dropped.update(source.ignored)


def one_by_one(row: Row, completion: str) -> list[Row]:
    """ms-swift writes a whole batch on a line, as parallel lists. A list of messages is one value."""

    def is_parallel(value: Any) -> bool:
        return isinstance(value, list) and not (value and isinstance(value[0], dict))

    if not is_parallel(answers := row.values[completion]):
        return [row]
    lists = {name: value for name, value in row.values.items() if is_parallel(value) and value}
    if uneven := [name for name, value in lists.items() if len(value) != len(answers)]:
        return [Row(row.where, {}, f"{uneven[0]!r} has {len(lists[uneven[0]])} values for {len(answers)} completions")]
    return [
        Row(f"{row.where}, rollout {place + 1}", row.values | {name: value[place] for name, value in lists.items()})
        for place in range(len(answers))
    ]


def _with_messages(row: Row) -> Row:
    """Where messages differ in their fields, as with tool calls, TRL's Parquet holds each one as JSON."""
    lists = {name: value for name, value in row.values.items() if isinstance(value, list) and value}
    for name, items in lists.items():
        if all(isinstance(item, str) and _MESSAGE.match(item) for item in items):
            with suppress(ValueError, RecursionError):
                row.values[name] = list(map(json.loads, items))
    return row


def _wandb_table(path: Path) -> dict[str, Any] | None:
    with open_text(path) as file:
        if not _TABLE_OPENING.match(opening := file.read(200)):
            return None
        try:
            table = json.loads(opening + file.read())
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not a whole W&B table: {error}. Download it again.") from error
    return table if all(isinstance(table.get(key), list) for key in ("columns", "data")) else None


def _known_columns(path: Path, is_known: IsKnown) -> int:
    if path.suffix == ".json" and format_name_in(path):
        return 0
    try:
        first = next((row for row in file_rows(path, is_known, Counter()) if not row.problem), None)
    except DataError:
        return 0
    return sum(map(is_known, first.values)) if first else 0


def _in_order(path: Path) -> list[Any]:
    """Step 10 comes after step 9."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", str(path)))]
