"""Pairs that repeat an earlier pair almost word for word, with the same verdict or with another."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from datasets import Dataset
from datasketch import MinHash, MinHashLSH

from robust_rlhf.conversation import display
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.errors import ConfigError
from robust_rlhf.progress import track

SIMILARITY = 0.8
_HASHES = 96
# Chinese and Japanese have no spaces, and a sign can be all that separates two answers.
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")

Shingles = frozenset[bytes]
Repeats = dict[int, int]
"""The rows that hold one comparison, each with its verdict: 1 for the first row's chosen answer, -1 or 0 for a tie."""


def find_repeats(pairs: Dataset, similarity: float = SIMILARITY) -> list[Repeats]:
    """Comparisons that occur more than once.

    The prompts must match and so must both answers, in either order, each with a Jaccard `similarity` of word pairs.
    A long shared prompt therefore never makes different answers a duplicate.
    """
    if not 0 < similarity <= 1:
        raise ConfigError(f"The similarity of near-duplicates must be over 0 and at most 1, not {similarity}.")
    # The index only proposes candidates, so it is set loose.
    index = MinHashLSH(threshold=0.7 * similarity**2, num_perm=_HASHES, weights=(0.2, 0.8))
    blank = MinHash(num_perm=_HASHES)
    found: dict[int, Repeats] = {}
    for number, row in enumerate(track(pairs, "Looking for duplicates")):
        texts = _shingled(row)
        # After the XOR, two sketches agree only where both their prompts and their answers do.
        sketch, answers = blank.copy(), blank.copy()
        sketch.update_batch(texts[0])
        answers.update_batch([b"answer " + shingle for shingle in texts[1] | texts[2]])
        sketch.hashvalues ^= answers.hashvalues
        orders = ((first, _order(_shingled(pairs[first]), texts, similarity)) for first in sorted(index.query(sketch)))
        first, order = next(((first, order) for first, order in orders if order), (number, 1))
        if first == number:
            index.insert(number, sketch)
        found.setdefault(first, {})[number] = 0 if row.get("tie") else order
    return [repeats for repeats in found.values() if len(repeats) > 1]


def majority_row(repeats: Repeats) -> int | None:
    """The first row with the majority's verdict, or None if opposite verdicts cancel and nobody said tie."""
    verdicts = list(repeats.values())
    lead = 0 if verdicts.count(0) > len(verdicts) / 2 else sum(verdicts)
    return next((row for row, verdict in repeats.items() if verdict == (lead > 0) - (lead < 0)), None)


def _shingled(row: Mapping[str, Any]) -> list[Shingles]:
    tokens = (["", *_TOKEN.findall(display(text).casefold()), ""] for text in pair_texts(row))
    return [frozenset(f"{one} {other}".encode() for one, other in pairwise(text)) for text in tokens]


def _order(first: list[Shingles], later: list[Shingles], similarity: float) -> int:
    """1 if the two pairs match side for side, -1 if they match with their answers swapped, and otherwise 0."""

    def alike(one: int, other: int) -> float:
        return len(first[one] & later[other]) / len(first[one] | later[other])

    straight, swapped = min(alike(1, 1), alike(2, 2)), min(alike(1, 2), alike(2, 1))
    if min(alike(0, 0), max(straight, swapped)) < similarity:
        return 0
    return 1 if straight >= swapped else -1
