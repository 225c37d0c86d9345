"""Splits that keep a conversation, or a user, on one side, and that an output folder remembers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset, DatasetDict

from robust_rlhf.data.grouping import conversation_keys
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.io import migrations
from robust_rlhf.io.storage import fingerprint, read_json, stored, write_json
from robust_rlhf.text.conversation import Text, assistant_text, user_turns

DEFAULT_SHARES = {"train": 0.7, "validation": 0.15, "test": 0.15}
_LONGEST_GREETING = 20


def conversation_key(prompt: Text) -> str:
    """The opening user turn, which all turns of one conversation share. To group prompts, use `conversation_keys`."""
    return " ".join(next(iter(user_turns(prompt)), "").casefold().split())


def subject_key(prompt: Text) -> str:
    """`conversation_key` past a greeting, for grouping prompts that come one at a time. A greeting is a short turn."""
    turns = [" ".join(turn.casefold().split()) for turn in user_turns(prompt)]
    return next((turn for turn in turns if len(turn) > _LONGEST_GREETING), "\n".join(turns))


def same_conversation(prompt: Text, other: Text) -> bool:
    """Whether two prompts have one subject, or one goes on from the other. A shared greeting is not enough."""
    turns = zip(user_turns(prompt), user_turns(other), strict=False)
    return subject_key(prompt) == subject_key(other) or all(one == two for one, two in turns)


def conversation_numbers(prompts: Iterable[Text]) -> np.ndarray:
    """The same number for the prompts of one conversation, and for their near-duplicates."""
    return pd.factorize(np.array(conversation_keys(prompts), dtype=object))[0]


def pair_key(row: Mapping[str, Any]) -> str:
    """Knows a pair by what it says, whatever its id, its order and the way its exchange is written."""
    prompt, *answers = pair_texts(row)
    return fingerprint(conversation_key(prompt), sorted(assistant_text(prompt, answer)[0] for answer in answers))


def group_keys(pairs: Dataset, group_by: str | None = None, *, by_opening: bool = False) -> list[str]:
    """The same key for pairs that a split keeps together. See `split_pairs`."""
    if group_by is None:
        prompts = (prompt for batch in pairs.select_columns("prompt").iter(1000) for prompt in batch["prompt"])
        return list(map(conversation_key, prompts)) if by_opening else conversation_keys(prompts)
    if group_by not in pairs.column_names:
        raise DataError(f"There is no column {group_by!r} to group by. The columns are: {pairs.column_names}.")
    return [str(value) for value in pairs[group_by]]


def split_rows(keys: Sequence[str], shares: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
    """Row numbers for each part. Rows with one key stay together, and row order does not change who goes where."""
    if min(shares.values()) <= 0 or not np.isclose(sum(shares.values()), 1):
        raise ConfigError(f"The shares of a split must be positive and add up to 1, not {dict(shares)}.")
    group, _ = pd.factorize(np.array([fingerprint(seed, key) for key in keys]), sort=True)
    sizes = np.bincount(group)
    if len(sizes) < len(shares):
        raise DataError(f"{len(sizes)} distinct prompts or users cannot fill {len(shares)} parts. Add data.")
    # Each part ends at the group boundary nearest to its share, and gets at least one group.
    ends = [0]
    for left, share in zip(range(len(shares) - 1, -1, -1), np.cumsum(list(shares.values())), strict=True):
        nearest = int(np.abs(np.cumsum(sizes) / len(keys) - share).argmin()) + 1
        ends.append(min(max(nearest, ends[-1] + 1), len(sizes) - left))
    return {name: np.flatnonzero((ends[i] <= group) & (group < ends[i + 1])) for i, name in enumerate(shares)}


def split_pairs(
    pairs: Dataset,
    shares: Mapping[str, float] = DEFAULT_SHARES,
    *,
    group_by: str | None = None,
    seed: int = 42,
    by_opening: bool = False,
) -> DatasetDict:
    """Split pairs into parts that share no conversation.

    Near-duplicate prompts stay together, and a shared greeting joins nothing.

    Args:
        pairs: what `load_pairs` gives.
        shares: each part's name and share. The default is `train`, `validation` and `test`.
        group_by: a column to split by instead, such as a user id.
        seed: seeds the draw.
        by_opening: group by the exact opening user turn instead, so that only a shared opening joins prompts.

    Examples:
        ```python
        parts = split_pairs(pairs, {"train": 0.9, "test": 0.1})
        ```
    """
    parts = split_rows(group_keys(pairs, group_by, by_opening=by_opening), shares, seed)
    return DatasetDict({name: pairs.select(rows) for name, rows in parts.items()})


SPLIT_FILE = "split.json"

Grouping = Callable[[Dataset], list[str]]


@stored("Splits")
@dataclass(frozen=True)
class Splits:
    """What `split.json` holds.

    Attributes:
        by_opening: as for `split_pairs`. A folder goes on as it was begun.
        off_by_default: the options that its work was begun without.
        parts: each part's rows, by a hash of the prompts and of the split's settings.
    """

    by_opening: bool
    off_by_default: list[str]
    parts: dict[str, dict[str, list[int]]] = field(default_factory=dict)


def kept_split(
    folder: str | Path,
    pairs: Dataset,
    draw: Callable[[Grouping], Mapping[str, Any]],
    *settings: Any,
    group_by: str | None = None,
) -> dict[str, list[int]]:
    """The rows of each part, as `draw` gave them the first time that `folder` met these pairs and `settings`."""
    file = Path(folder, SPLIT_FILE)
    kept = Splits(**begun) if (begun := migrations.splits(file, pairs)) else read_json(file, Splits)
    key = fingerprint(pairs[group_by if group_by in pairs.column_names else "prompt"][:], group_by, settings)
    if key not in kept.parts:
        drawn = draw(partial(group_keys, group_by=group_by, by_opening=kept.by_opening))
        kept.parts[key] = {name: list(map(int, rows)) for name, rows in drawn.items()}
        write_json(file, kept)
    return kept.parts[key]
