"""Fields inside a row's cells, named by a path such as `question.text` or `completions.0.score`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from robust_rlhf.columns import plain_name
from robust_rlhf.data.cells import JSON_RECORDS, as_list, deserialise, is_blank
from robust_rlhf.errors import DataError

_INDEX = re.compile(r"-?\d+")


def value_at(row: Mapping[str, Any], path: str) -> Any:
    """The value at `path`, or None. Of the paths in `a|b`, the first that has a value counts.

    A number picks from a list. A name after a list is taken from each item, and `*` lists the values of an object.
    """
    if path in row:
        return row[path]
    found = (_follow(row, option.split(".")) for option in path.split("|"))
    return next((value for value in found if not is_blank(value)), None)


def with_fields(row: Mapping[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """The row with a further column for each path."""
    return {**row, **{path: value_at(row, path) for path in paths}}


def nested_paths(sample: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that lead into a cell, and are no column themselves."""
    columns = set(map(plain_name, sample))
    paths = dict.fromkeys(name for name in names if "." in name and plain_name(name) not in columns)
    roots = {path: [option.partition(".")[0] for option in path.split("|")] for path in paths}
    return [path for path in paths if any(root == "*" or plain_name(root) in columns for root in roots[path])]


def unpacked(value: Any) -> Any:
    """A list or an object that a table's cell holds as text. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    if not JSON_RECORDS.match(value):
        return as_list(value) or ([] if value.strip() == "[]" else value)
    try:
        return deserialise(value, "")
    except DataError:
        return value


def inner_fields(sample: Mapping[str, Any], depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Each path that leads into the cells, with its value. Messages are text, and are not looked into."""
    for name, cell in sample.items():
        value = unpacked(cell)
        records = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
        if depth and records and not is_message(records[0]):
            inner = {f"{name}.{key}": _follow(value, [key]) for record in records for key in record}
            yield from inner.items()
            yield from inner_fields(inner, depth - 1)


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _follow(value: Any, steps: list[str]) -> Any:
    if not steps:
        return value
    value, (step, *rest) = unpacked(value), steps
    if isinstance(value, Mapping):
        if step == "*":
            return [_follow(item, rest) for item in map(unpacked, value.values()) if isinstance(item, dict) or not rest]
        key = step if step in value else next((key for key in value if plain_name(key) == plain_name(step)), None)
        return _follow(value.get(key), rest)
    if not isinstance(value, list):
        return None
    if _INDEX.fullmatch(step):
        return _follow(value[int(step)], rest) if -len(value) <= int(step) < len(value) else None
    return [_follow(item, rest if step == "*" else steps) for item in value]
