"""Faults in pairs that can be seen without a model."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf.conversation import Text, display, without_tool_results
from robust_rlhf.data.grouping import conversation_keys
from robust_rlhf.storage import fingerprint

_LISTED = 20

PairId = int | float | str


@dataclass(frozen=True)
class Finding:
    """One thing that was checked. `count` is the number of pairs it affects, and `pair_ids` lists the first few."""

    name: str
    status: Literal["ok", "warning", "error", "not checked"]
    detail: str
    count: int | None = None
    pair_ids: tuple[PairId, ...] = ()

    @classmethod
    def of_pairs(cls, name: str, pair_ids: Sequence[PairId], advice: str) -> "Finding":
        if not pair_ids:
            return cls(name, "ok", "None.", 0)
        return cls(name, "warning", advice, len(pair_ids), tuple(pair_ids[:_LISTED]))


def check_pairs(pairs: Dataset, held_out: Dataset | None = None) -> list[Finding]:
    """Texts are compared without regard to letter case and spacing."""
    empty, identical, glued, ids = [], [], [], []
    # Nine bytes a pair, where a dict of a million keys would take half a gigabyte.
    contents, winners = array("Q"), array("b")
    for row in rows_of(pairs, "prompt", "chosen", "rejected", "pair_id", "tie"):
        prompt, chosen, rejected = (_normal(row[name]) for name in ("prompt", "chosen", "rejected"))
        if not chosen or not rejected:
            empty.append(row["pair_id"])
        if chosen == rejected:
            identical.append(row["pair_id"])
        openings = row["chosen"][:1] + row["rejected"][:1]
        if isinstance(openings, str) and row["prompt"][-1:].strip() and openings.strip():
            glued.append(row["pair_id"])
        ids.append(row["pair_id"])
        contents.append(int(fingerprint(prompt, sorted([chosen, rejected])), 16))
        winners.append(2 if row["tie"] or chosen == rejected else chosen < rejected)
    verdicts = pd.DataFrame({"content": pd.factorize(np.asarray(contents))[0], "winner": np.asarray(winners)})
    duplicates = [ids[row] for row in verdicts.index[verdicts.duplicated()]]
    disputed = verdicts[verdicts.groupby("content")["winner"].transform("nunique") > 1]
    contradictions = [ids[row] for row in disputed.sort_values("content", kind="stable").index]
    return [
        Finding.of_pairs("duplicates", duplicates, "They repeat an earlier pair, which then counts more than once."),
        Finding.of_pairs("contradictory labels", contradictions, "The same two answers have different verdicts."),
        check_leaks(pairs, held_out),
        Finding.of_pairs("empty answers", empty, "One side has no text."),
        Finding.of_pairs("identical answers", identical, "Both sides say the same, so they teach nothing."),
        Finding.of_pairs("no space after the prompt", glued, "TRL joins them as they are. Add one, or pass --as_chat."),
    ]


def check_leaks(pairs: Dataset, held_out: Dataset | None) -> Finding:
    name = "train/test leaks"
    if held_out is None:
        return Finding(name, "not checked", "There is no test data.")
    keys = conversation_keys(row["prompt"] for part in (pairs, held_out) for row in rows_of(part, "prompt"))
    trained, tested = set(keys[: len(pairs)]), zip(rows_of(held_out, "pair_id"), keys[len(pairs) :], strict=True)
    leaked = [row["pair_id"] for row, key in tested if key in trained]
    advice = "These test pairs share a conversation with training, or nearly repeat its prompt. Use split_pairs."
    return Finding.of_pairs(name, leaked, advice)


def rows_of(pairs: Dataset, *names: str) -> Iterator[dict[str, Any]]:
    """Read in batches, which is several times faster than a Dataset's own rows."""
    for batch in pairs.select_columns(list(names)).iter(1000):
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def _normal(text: Text) -> str:
    return " ".join(display(without_tool_results(text)).casefold().split())
