"""Brings any dataset that `load_pairs` reads to a form that TRL's pair trainers tokenise rightly."""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset, Json, Value

from robust_rlhf.data.cells import is_blank
from robust_rlhf.data.doubts import TwoReadingsError
from robust_rlhf.data.pairs import TEXT_COLUMNS, load_pairs
from robust_rlhf.data.prompts import chat_texts, pair_texts
from robust_rlhf.errors import DataError
from robust_rlhf.trainers.preparation import Pairs, Row, columns_of, sample_rows

logger = logging.getLogger(__name__)

_TEMPLATE_COLUMNS = {"tools": Value("string"), "chat_template_kwargs": Json()}
_OTHER_ROLES = ("human", "gpt", "bot", "ai", "function_call", "tool_call", "observation", "tool_response")
_SAMPLED, _TRIED = 1000, 32


def as_dataset(source: Any) -> Any:
    """A file, folder, Hub name or list of rows is read. Datasets, and a dict of them, stay as they are."""
    ready = source is None or isinstance(source, Dataset | IterableDataset | dict)
    return source if ready else load_pairs(source, ties=True)


def in_trl_form(pairs: Pairs, name: str) -> Pairs:
    """All strings or all messages, under TRL's names. Data that is already so is returned as it is."""
    rows = sample_rows(pairs, _SAMPLED)
    if not rows:
        raise DataError(f"The {name} dataset is empty.")
    if {"chosen_ids", "chosen_input_ids"} & rows[0].keys():
        return pairs
    if isinstance(pairs, Dataset) and (not all(map(_is_trl_row, rows)) or _loader_finds_more(pairs)):
        logger.info("The %s dataset is not in one of TRL's forms, so load_pairs reads it, with its ties.", name)
        pairs = load_pairs(pairs, ties=True)
        rows = sample_rows(pairs, _SAMPLED)
    elif not all(map(_is_trl_row, rows)):
        raise DataError(
            f"The {name} dataset is streamed, and its columns {columns_of(pairs)} are not `chosen` and `rejected` as "
            "text or messages. Read it with load_pairs first, or map it to that form."
        )
    kinds = {type(row[column]) for row in rows for column in TEXT_COLUMNS if column in row}
    if len(kinds) > 1:
        # As in UltraFeedback, where a string prompt stands beside two whole conversations.
        write = chat_texts if list in kinds else lambda *texts: texts
        mixed = {"on_mixed_types": "use_json"} if isinstance(pairs, Dataset) else {}
        pairs = pairs.map(lambda row: dict(zip(TEXT_COLUMNS, write(*pair_texts(row)), strict=True)), **mixed)
    return _with_usable_template_columns(pairs)


def require_usable_weights(rows: Iterable[Mapping[str, Any]]) -> None:
    for row in rows:
        weight: Any = row.get("pair_weight")
        if not is_blank(weight) and not 0 <= weight < math.inf:
            raise DataError(
                f"The pair with pair_id {row.get('pair_id')!r} has a pair_weight of {weight}, and a weight is a finite "
                "number of 0 or more. To reverse a preference, swap `chosen` and `rejected`."
            )


def _is_trl_row(row: Row) -> bool:
    texts = [row.get("chosen"), row.get("rejected"), row.get("prompt") or ""]
    numbers = all(isinstance(row.get(name), int | float | None) for name in ("margin", "pair_weight"))
    return all(map(_is_text, texts)) and numbers and row.get("tie") in (None, False, True)


def _is_text(cell: Any) -> bool:
    if not isinstance(cell, list):
        return isinstance(cell, str)
    return all(isinstance(turn, dict) and str(turn.get("role") or "ai").lower() not in _OTHER_ROLES for turn in cell)


def _loader_finds_more(pairs: Dataset) -> bool:
    """Whether `load_pairs` finds messages inside strings, or a prompt in columns that TRL would pass over."""
    if {"pair_id", "tie"} <= set(pairs.column_names):
        return False
    sample = pairs.select(np.linspace(0, len(pairs) - 1, min(len(pairs), _TRIED), dtype=int))
    if (read := _tried(sample)) is None:
        return False
    if isinstance(sample[0]["chosen"], str) and not isinstance(read[0]["chosen"], str):
        return True
    if set(sample.column_names) <= set(TEXT_COLUMNS):
        return False
    bare = _tried(sample.select_columns([name for name in TEXT_COLUMNS if name in sample.column_names]))
    return bare is None or bare["prompt"][:] != read["prompt"][:]


def _tried(sample: Dataset) -> Dataset | None:
    """What the loader would say of a sample is not for the user."""
    said = logging.getLogger("robust_rlhf.data")
    level = said.level
    said.setLevel(logging.ERROR)
    try:
        return load_pairs(sample, ties=True)
    except TwoReadingsError:
        raise
    except DataError:
        return None
    finally:
        said.setLevel(level)


def _with_usable_template_columns(pairs: Pairs) -> Pairs:
    """TRL fails on an empty `tools` string, and on `chat_template_kwargs` that a row lacks or holds as JSON text."""
    present = [name for name in _TEMPLATE_COLUMNS if name in columns_of(pairs)]

    def mended(row: Row) -> Row:
        changes: Row = {}
        if isinstance(row.get("tools"), str) and is_blank(row["tools"]):
            changes["tools"] = None
        if "chat_template_kwargs" in row and not isinstance(given := row["chat_template_kwargs"], dict):
            changes["chat_template_kwargs"] = {} if is_blank(given) else _json_object(given)
        return changes

    def whole(row: Row) -> Row:
        return {name: row[name] for name in present} | mended(row)

    if not isinstance(pairs, Dataset):
        return pairs.map(whole) if present else pairs
    if not present or not (changed := {name for row in pairs.select_columns(present) for name in mended(row)}):
        return pairs
    features = pairs.features.copy()
    features.update({name: _TEMPLATE_COLUMNS[name] for name in changed})
    return pairs.map(whole, features=features)


def _json_object(text: Any) -> Row:
    try:
        found = json.loads(text)
    except (TypeError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise DataError(f'chat_template_kwargs must be an object, such as {{"enable_thinking": false}}, not {text!r}.')
    return found
