"""Prompts for a policy to answer, and pools of its answers."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from robust_rlhf.data.arrow import table_of
from robust_rlhf.data.cells import as_answer, as_text, is_blank, nested_paths, with_fields
from robust_rlhf.data.files import converted
from robust_rlhf.data.known_datasets import find_known
from robust_rlhf.data.layouts import (
    PLACEHOLDER,
    PROMPT_ROLES,
    columns_hint,
    is_known_column,
    prompt_columns,
    text_columns,
)
from robust_rlhf.data.prompts import listed_turns, row_prompt, split_prompt
from robust_rlhf.data.readers import PromptDoubts
from robust_rlhf.data.sources import Source, read_rows
from robust_rlhf.errors import DataError
from robust_rlhf.io.storage import stored
from robust_rlhf.io.workspace import Work
from robust_rlhf.text.columns import SYNONYMS, find_column, plain_name, sided_columns
from robust_rlhf.text.conversation import Text, as_messages, assistant_text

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
    reader, mapped = PromptReader(columns or {}, chat), set(map(plain_name, (columns or {}).values()))
    given = read_rows(source, lambda n: is_known_column(n) or plain_name(n) in mapped, split, config, "prompt")
    read = list(converted(given, reader.read))
    if len(rows := [row for row in read if not is_blank(row["prompt"])]) < len(read):
        logger.warning("Left out %d of %d rows, whose prompt is empty.", len(read) - len(rows), len(read))
    reader.settle()
    if not rows:
        raise DataError(f"{source} has no rows with a prompt.")
    if len({type(row["prompt"]) for row in rows}) > 1:
        rows = [row | {"prompt": as_messages(row["prompt"])} for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    return table_of({name: [row.get(name) for row in rows] for name in names})


class PromptReader(PromptDoubts):
    def __init__(self, columns: Mapping[str, str], chat: bool) -> None:
        super().__init__(columns)
        self._chat = chat

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row, with the `prompt` that its columns make up."""
        own = {name: value for name, value in row.items() if name not in _READ_BY_TRL}
        prompt = _prompt_of(row, self._given, self._chat)
        self.see(own, prompt)
        return own | {"prompt": as_messages(prompt) if self._chat and not is_blank(prompt) else prompt}


def _prompt_of(row: Mapping[str, Any], columns: Mapping[str, str], chat: bool) -> Text:
    if "prompt" not in columns and any(isinstance(cell, dict) for cell in row.values()):
        columns = {**find_known(row)[1].columns, **columns}
    columns = {role: name for role, name in columns.items() if role in PROMPT_ROLES}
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
        return split_prompt(*(as_text(row[name], name) for name in sides))[0]
    if (answers := sided_columns(row).get("response")) and (whole := listed_turns(row, found["prompt"], *answers)):
        return split_prompt(*whole)[0]
    return row_prompt(row, found["prompt"], found["context"], found["system"])


@dataclass(frozen=True)
class PromptSamples:
    prompt: Text
    completions: list[str]


@stored("SamplePool")
@dataclass(frozen=True)
class SamplePool:
    """`cut_off` is the share of answers that met the length limit, and `work` (once `key`) how they were drawn."""

    rows: list[PromptSamples]
    cut_off: float | None = None
    key: str | None = None
    work: Work | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0].completions)

    @property
    def prompts(self) -> list[Text]:
        """One for each of `answers`."""
        return [row.prompt for row in self.rows for _ in row.completions]

    @property
    def answers(self) -> list[str]:
        return [answer for row in self.rows for answer in row.completions]


def load_samples(source: Source) -> SamplePool:
    """Read rows of `prompt` and a list of `completions`, or one row for each `completion`."""
    by_prompt: dict[str, PromptSamples] = {}
    for prompt, answers in converted(
        read_rows(source, lambda name: is_known_column(name) or plain_name(name) in SYNONYMS["samples"]), _samples_in
    ):
        by_prompt.setdefault(json.dumps(prompt), PromptSamples(prompt, [])).completions.extend(answers)
    sizes = sorted({len(row.completions) for row in by_prompt.values()})
    if len(sizes) != 1 or sizes[0] < 2:
        raise DataError(f"{source}: every prompt needs the same number of answers, 2 or more. They have {sizes}.")
    return SamplePool(list(by_prompt.values()))


def _samples_in(row: dict[str, Any]) -> tuple[Text, list[str]]:
    values = {plain_name(name): value for name, value in row.items()}
    # Beside a list of samples, an `answer` is the reference.
    listing = find_column(values, "samples")
    if not (column := listing or find_column(values, "completion")):
        raise DataError("expected the columns `prompt` and `completions`")
    prompt, cell = as_text(values.get("prompt"), "prompt"), values[column]
    texts = [as_answer(answer, column) for answer in (cell if listing and isinstance(cell, list) else [cell])]
    return prompt, [text if isinstance(text, str) else assistant_text(prompt, text)[0] for text in texts]
