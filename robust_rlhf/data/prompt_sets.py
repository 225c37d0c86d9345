"""Prompts for a policy to answer, from a file of prompts or of pairs."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from robust_rlhf.columns import plain_name
from robust_rlhf.conversation import as_messages
from robust_rlhf.data.cells import as_text
from robust_rlhf.data.layouts import is_known_column, prompt_columns
from robust_rlhf.data.prompts import row_prompt, split_prompt
from robust_rlhf.data.sources import Source, read_rows
from robust_rlhf.errors import DataError

_WHOLE_CONVERSATIONS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("conversation_a", "conversation_b"),
)


def load_prompts(
    source: Source,
    split: str | None = None,
    config: str | None = None,
    *,
    column: str | None = None,
    chat: bool = False,
) -> Dataset:
    """A `prompt` column, beside the rows' other columns, which GRPO hands to reward functions."""
    rows = []
    for row in read_rows(source, lambda name: is_known_column(name) or name == column, split, config):
        try:
            if row.problem:
                raise DataError(row.problem)
            rows.append(_with_prompt(row.values, column, chat))
        except DataError as error:
            raise DataError(f"{row.where}: {str(error).rstrip('.')}.") from error
    if not rows:
        raise DataError(f"{source} has no rows.")
    if chat or len({type(row["prompt"]) for row in rows}) > 1:
        rows = [row | {"prompt": as_messages(row["prompt"])} for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, on_mixed_types="use_json")


def _with_prompt(row: Mapping[str, Any], column: str | None, chat: bool) -> dict[str, Any]:
    named = {plain_name(name): name for name in row}
    found = prompt_columns(named, {"prompt": named.get(plain_name(column), column)} if column else {}, chat)
    if found["prompt"] is None:
        sides = next(([named[a], named[b]] for a, b in _WHOLE_CONVERSATIONS if a in named and b in named), None)
        if sides is None:
            raise DataError(f"found no prompt among {list(row)}; name it with --columns prompt=NAME")
        return {"prompt": split_prompt(*(as_text(row[name], name) for name in sides))[0]}
    prompt = row_prompt(row, found["prompt"], found["context"], found["system"])
    others = {name: value for name, value in row.items() if name not in (*found.values(), "chosen", "rejected")}
    return {**others, "prompt": prompt}
