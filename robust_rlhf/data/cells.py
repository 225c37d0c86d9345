"""One cell's value, however it was saved: a number, a yes or no, text, or messages."""

import ast
import json
import math
import re
import unicodedata
from typing import Any

from robust_rlhf.conversation import Message, Text
from robust_rlhf.errors import DataError

_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function_call": "assistant"}
_SERIALISED_MESSAGES = re.compile(r"\s*\[\s*\{\s*[\"'](role|from|content|value)[\"']\s*:")
_TRUTH = {"true": True, "yes": True, "y": True, "x": True, "false": False, "no": False, "n": False}


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def as_number(value: Any) -> float | None:
    """The cell's number, or None if it holds something else."""
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise DataError(f"{value!r} may have a decimal comma or a thousands comma; write it with a point or neither")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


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
    if isinstance(value, str):
        if not _SERIALISED_MESSAGES.match(value):
            return value
        value = deserialise(value, column)
    if is_blank(value):
        raise DataError(f"{column!r} is missing")
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        return str(value)
    return [_message(item, column) for item in value]


def deserialise(cell: str, column: str) -> Any:
    """Messages in a table's cell are JSON, or Python's notation if pandas wrote them."""
    try:
        return json.loads(cell) if cell.lstrip("[{ \r\n\t").startswith('"') else ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError) as error:
        raise DataError(f"{column!r} starts like a list of messages but is not valid JSON") from error


def _message(item: Any, column: str) -> Message:
    if not isinstance(item, dict):
        raise DataError(f"{column!r} must be text or messages, but holds a list of {type(item).__name__}")
    fields = {key.casefold(): value for key, value in item.items() if value is not None}
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().casefold()
    if not role or not fields.keys() & {"content", "value", "tool_calls"}:
        raise DataError(f"a message in {column!r} needs `role` and `content`, but has {sorted(item)}")
    content = fields.pop("content") if "content" in fields else fields.pop("value", "")
    if isinstance(content, list):
        content = "".join(_part_text(part, column) for part in content)
    fields.pop("loss_weight", None)
    return {"role": _ROLES.get(role, role), "content": str(content), **fields}


def _part_text(part: Any, column: str) -> str:
    if not isinstance(part, dict):
        return str(part)
    text = part.get("text") or part.get("value") or ""
    if part.get("type") == "reasoning":
        return f"<think>{text}</think>"
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise DataError(f"{column!r} has a part of type {part['type']!r}, and only text is supported")
    return text
