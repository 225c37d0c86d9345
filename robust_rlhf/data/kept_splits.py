"""Splits that an output folder keeps as row numbers, so that its models never meet the pairs that they trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf import migrations
from robust_rlhf.data.splits import group_keys
from robust_rlhf.storage import fingerprint, read_json, stored, write_json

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
