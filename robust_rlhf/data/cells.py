"""One cell's value, however it was saved, and the fields inside it."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from robust_rlhf.data.files import checked_size
from robust_rlhf.errors import DataError
from robust_rlhf.text.columns import plain_name
from robust_rlhf.text.conversation import Message, Text
from robust_rlhf.text.responses import REASONING_FIELDS, ToolCall, tool_calls

_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_CALLERS = ("function_call", "tool_call")
_ROLES |= {"observation": "tool", "tool_response": "tool", **dict.fromkeys(_CALLERS, "assistant")}
_SPEAKERS = {*_ROLES, "system", "developer", "user", "assistant", "tool", "function", "ipython"}
_SERIALISED_MESSAGES = re.compile(r"\s*\[\s*\{\s*[\"'](role|from|content|value)[\"']\s*:")
JSON_RECORDS = re.compile(r"\s*+(?:\[\s*+)*+\{\s*+[\"']")
_SPEAKER = re.compile(rf"[\"'](?:role|from)[\"']\s*:\s*[\"']\s*(?:{'|'.join(_SPEAKERS)})\s*[\"']", re.IGNORECASE)
_LIST_ITEM = r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | null | None | -?\d++(?:\.\d++)? """
_LIST = re.compile(rf"\s*\[(?:\s*+(?:{_LIST_ITEM})\s*+,?)++\s*\]\s*", re.VERBOSE)
# Two kinds of mark, or one kind twice, leave only one reading.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,. '])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_ONE_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_NO_SCORE = {"", "-", "nan", "none", "null", "n/a", "na", "#n/a"}
_TRUTH = {"true": True, "yes": True, "y": True, "x": True, "false": False, "no": False, "n": False}


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def as_number(value: Any) -> float | None:
    """The cell's number, or None if it holds something else."""
    try:
        number = float(number_text(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def number_text(value: Any) -> str:
    """A number as Python writes it, whichever marks the cell has for its sign, its decimals and its thousands."""
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    if _ONE_MARK.fullmatch(text):
        if "," in text:
            raise DataError(
                f"{value!r} may have a decimal comma or a thousands comma; write it with a point or neither"
            )
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return text.replace(",", ".")


class Numbers:
    """Reads the numbers of one file. Beside `3,5`, neither `1.200` nor `1,200` is sure to mean what it does alone."""

    def __init__(self) -> None:
        self._decimal_comma = self._doubtful = ""

    def read(self, cell: Any, column: str) -> float | None:
        """None where the cell says that there is no score, which is not a score of zero."""
        word = "" if cell is None else str(cell).strip().casefold()
        if word in _NO_SCORE:
            return None
        self.see(cell)
        if (number := float(word == "true") if word in ("true", "false") else as_number(cell)) is None:
            raise DataError(f"{column!r} must be a plain number, and is {str(cell)[:40]!r}")
        return number

    def required(self, cell: Any, column: str, default: float | None = None) -> float:
        """`default` is for an empty cell."""
        if (number := default if is_blank(cell) else self.read(cell, column)) is None:
            raise DataError(f"{column!r} must be a plain number, and is {cell!r}")
        return number

    def weight(self, cell: Any) -> float:
        if (weight := self.required(cell, "pair_weight", 1.0)) < 0:
            raise DataError(f"the pair_weight {cell!r} is negative, which would train on the reverse of the pair")
        return weight

    def see(self, value: Any) -> None:
        text = value.strip() if isinstance(value, str) else ""
        if _ONE_MARK.fullmatch(text):
            self._doubtful = text
        elif re.fullmatch(r"[+-]?[\d.]+,(\d{1,2}|\d{4,})", text):
            self._decimal_comma = text
        else:
            return
        if self._doubtful and self._decimal_comma:
            raise DataError(
                f"{self._decimal_comma!r} has a decimal comma, so the mark in {self._doubtful!r} may stand before "
                "decimals or after thousands; write numbers with a decimal point and no other mark"
            )


def as_truth(value: Any) -> bool:
    if is_blank(value):
        return False
    if (word := str(value).strip().casefold()) in _TRUTH:
        return _TRUTH[word]
    if (number := as_number(value)) not in (0, 1):
        raise DataError(f"expected true or false, found {value!r}")
    return number == 1


def as_text(value: Any, column: str) -> Text:
    """Plain text, or messages with `role` and `content`, from any of the usual ways to write them."""
    # JSON about something else, such as people and their roles, is text like any other.
    if isinstance(value, str) and JSON_RECORDS.match(value) and _SPEAKER.search(value):
        if _SERIALISED_MESSAGES.match(value):
            return as_text(deserialise(value, column), column)
        with suppress(DataError):
            return as_text(deserialise(value, column), column)
    if isinstance(value, str):
        return value
    if is_blank(value):
        raise DataError(f"{column!r} is missing")
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, dict):
        system = [{"role": "system", "content": value["system"]}] if value.get("system") else []
        turns = value.get("messages", value.get("conversations", [value]))
        value = system + turns if isinstance(turns, list) else turns
    if not isinstance(value, list):
        return str(value)
    messages: list[Message] = []
    for item in value:
        message = _message(item, column)
        # ms-swift gives each call a turn of its own, after the words or the call that it goes with.
        if item.get("role") == "tool_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def as_answer(value: Any, column: str) -> Text:
    """Text that spells out messages, none of them the assistant's, is an answer about messages."""
    text = as_text(value, column)
    if isinstance(value, str) and isinstance(text, list) and all(message["role"] != "assistant" for message in text):
        return value
    return text


def as_list(value: Any) -> list[Any] | None:
    """A list of texts or numbers, also as JSON, pandas or NumPy write one into a cell. None for anything else."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if not _LIST.fullmatch(value):
        return None
    try:
        # Item by item, since NumPy puts no commas between them, and Python would join them into one.
        items = [_literal(item) for item in re.findall(_LIST_ITEM, value, re.VERBOSE)]
    except (ValueError, SyntaxError):
        return None
    checked_size(items)
    return items


def deserialise(cell: str, column: str) -> Any:
    """Messages in a table's cell are JSON, or Python's notation if pandas wrote them."""
    try:
        value = _literal(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise DataError(f"{column!r} starts like a list of messages but is not valid JSON") from error
    checked_size(value)
    return value


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return ast.literal_eval(text)


def _message(item: Any, column: str) -> Message:
    if not isinstance(item, dict):
        raise DataError(f"{column!r} must be text or messages, but holds a list of {type(item).__name__}")
    fields = {key.casefold(): value for key, value in item.items() if value is not None}
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().casefold()
    if not role or not fields.keys() & {"content", "value", "tool_calls", "function_call", *REASONING_FIELDS}:
        raise DataError(f"a message in {column!r} needs `role` and `content`, but has {sorted(item)}")
    content = fields.pop("content") if "content" in fields else fields.pop("value", "")
    if isinstance(content, list):
        parts = [part for part in content if not (isinstance(part, dict) and part.get("type") == "tool_call")]
        calls = [part.get("value") or part.get("text") for part in content if part not in parts]
        content = "".join(_part_text(part, column) for part in parts)
        fields |= {"tool_calls": [item for call in calls for item in _calls(call)]} if calls else {}
    if role in _CALLERS:
        thought = re.match(r"\s*<think>.*?</think>\s*", str(content), re.DOTALL)
        fields["tool_calls"] = _calls(content[thought.end() :] if thought else content)
        content = thought[0] if thought else ""
    elif "function_call" in fields:
        fields["tool_calls"] = _calls(fields.pop("function_call"))
    fields.pop("loss_weight", None)
    return {"role": _ROLES.get(role, role), "content": str(content), **fields}


def _calls(written: Any) -> list[dict[str, Any]]:
    """One call or several, as JSON. A broken one is kept as it is written, since it may be why its answer lost."""
    if isinstance(written, str):
        calls = tool_calls(written) or tool_calls(f"<tool_call>{written}</tool_call>")
    else:
        calls = list(map(ToolCall.of, written if isinstance(written, list) else [written]))
    return [call.as_item() for call in calls]


def _part_text(part: Any, column: str) -> str:
    if not isinstance(part, dict):
        return str(part)
    text = part.get("text") or part.get("value") or ""
    if part.get("type") == "reasoning":
        return f"<think>{text}</think>"
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise DataError(f"{column!r} has a part of type {part['type']!r}, and only text is supported")
    return str(text)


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
