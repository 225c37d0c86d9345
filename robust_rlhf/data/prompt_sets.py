"""Prompts for a policy to answer, from a file of prompts or of pairs."""

import logging
from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from robust_rlhf.columns import plain_name, sided_columns
from robust_rlhf.conversation import as_messages
from robust_rlhf.data.cells import as_text, is_blank
from robust_rlhf.data.doubts import PromptDoubts
from robust_rlhf.data.hints import PLACEHOLDER, columns_hint
from robust_rlhf.data.known_datasets import find_known
from robust_rlhf.data.layouts import PROMPT_ROLES, is_known_column, prompt_columns, text_columns
from robust_rlhf.data.nested import nested_paths, with_fields
from robust_rlhf.data.prompts import listed_turns, row_prompt, split_prompt
from robust_rlhf.data.sources import Source, read_rows
from robust_rlhf.data.tool_cells import table_of
from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

# Beside a prompt, TRL would take these for another type of dataset.
_READ_BY_TRL = ("chosen", "rejected", "messages")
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
    chat: bool = False,
    columns: Mapping[str, str] | None = None,
) -> Dataset:
    """A `prompt` column, beside the rows' own columns, which GRPO hands to reward functions.

    A file may also be a JSON list of texts, or a `.txt` with a prompt on each line. `columns` maps the roles `prompt`,
    `context` and `system` to column names.
    """
    given = columns or {}
    mapped, doubts, rows = set(map(plain_name, given.values())), PromptDoubts(given), []
    for row in read_rows(source, lambda n: is_known_column(n) or plain_name(n) in mapped, split, config, "prompt"):
        try:
            if row.problem:
                raise DataError(row.problem)
            rows.append(read := with_prompt(row.values, given, chat))
            doubts.see(read, read["prompt"])
        except DataError as error:
            raise DataError(f"{row.where}: {str(error).rstrip('.')}.") from error
    if empty := sum(is_blank(row["prompt"]) for row in rows):
        logger.warning("Left out %d of %d rows, whose prompt is empty.", empty, len(rows))
        rows = [row for row in rows if not is_blank(row["prompt"])]
    doubts.settle()
    if not rows:
        raise DataError(f"{source} has no rows with a prompt.")
    if chat or len({type(row["prompt"]) for row in rows}) > 1:
        rows = [row | {"prompt": as_messages(row["prompt"])} for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    return table_of({name: [row.get(name) for row in rows] for name in names})


def with_prompt(row: Mapping[str, Any], columns: Mapping[str, str], chat: bool) -> dict[str, Any]:
    """The row, with the `prompt` that its columns make up."""
    if "prompt" not in columns and any(isinstance(cell, dict) for cell in row.values()):
        columns = {**find_known(row)[1].columns, **columns}
    columns = {role: name for role, name in columns.items() if role in PROMPT_ROLES}
    own = {name: value for name, value in row.items() if name not in _READ_BY_TRL}
    row = with_fields(row, nested_paths(row, columns.values()))
    named = {plain_name(name): name for name in row}
    given = {role: named.get(plain_name(name), name) for role, name in columns.items()}
    found = prompt_columns(named, given, chat)
    if found["prompt"] is None:
        sides = next(([named[a], named[b]] for a, b in _WHOLE_CONVERSATIONS if a in named and b in named), None)
        if sides is None:
            texts = text_columns(row, row)[:5] or [PLACEHOLDER]
            hints = " or ".join(columns_hint(columns, prompt=name) for name in texts)
            raise DataError(f"found no prompt among {list(row)}; name it with {hints}")
        prompt = split_prompt(*(as_text(row[name], name) for name in sides))[0]
    elif (answers := sided_columns(row).get("response")) and (whole := listed_turns(row, found["prompt"], *answers)):
        prompt = split_prompt(*whole)[0]
    else:
        prompt = row_prompt(row, found["prompt"], found["context"], found["system"])
    return own | {"prompt": prompt}
