"""Pairs that repeat an earlier pair almost word for word, with the same verdict or with another."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from datasets import Dataset
from datasketch import MinHash, MinHashLSH

from robust_rlhf.conversation import display, last_user_turn, without_tool_results
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.features.tokens import tokens_of
from robust_rlhf.flags import Share, checked
from robust_rlhf.progress import track

SIMILARITY = 0.8
_HASHES = 96
_SAMPLE, _FEWEST_SHARING = 200, 5

Shingles = frozenset[bytes]
Repeats = dict[int, int]
"""The rows that hold one comparison, each with its verdict: 1 for the first row's chosen answer, -1 or 0 for a tie."""


@checked
def find_repeats(pairs: Dataset, similarity: Share = SIMILARITY) -> list[Repeats]:
    """Comparisons that occur more than once.

    The prompts must match and so must both answers, in either order, each with a Jaccard `similarity` of word pairs.
    What most prompts share, such as a rubric, does not count, and the user's last turn must match in itself.
    """
    # The index only proposes candidates, so it is set loose.
    index = MinHashLSH(threshold=0.7 * similarity**2, num_perm=_HASHES, weights=(0.2, 0.8))
    blank = MinHash(num_perm=_HASHES)
    found: dict[int, Repeats] = {}
    boilerplate = _boilerplate(pairs)
    for number, row in enumerate(track(pairs, "Looking for duplicates")):
        texts = _shingled(row, boilerplate)
        # After the XOR, two sketches agree only where both their prompts and their answers do.
        sketch, answers = blank.copy(), blank.copy()
        sketch.update_batch(texts[0])
        answers.update_batch([b"answer " + shingle for shingle in texts[1] | texts[2]])
        sketch.hashvalues ^= answers.hashvalues
        earlier = ((first, _shingled(pairs[first], boilerplate)) for first in sorted(index.query(sketch)))
        orders = ((first, _order(other, texts, similarity)) for first, other in earlier)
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


def _boilerplate(pairs: Dataset) -> Shingles:
    prompts = {display(pair_texts(pairs[row])[0]) for row in range(0, len(pairs), max(1, len(pairs) // _SAMPLE))}
    counts = Counter(shingle for prompt in prompts for shingle in _shingles(prompt))
    return frozenset(shingle for shingle, count in counts.items() if count > max(_FEWEST_SHARING, len(prompts) / 2))


def _shingled(row: Mapping[str, Any], boilerplate: Shingles) -> list[Shingles]:
    """The prompt, the two answers, and the user's last turn."""
    prompt, *answers = pair_texts(row)
    whole, last = (_shingles(text) - boilerplate or _shingles("") for text in (display(prompt), last_user_turn(prompt)))
    return [whole, *(_shingles(display(without_tool_results(answer))) for answer in answers), last]


def _shingles(text: str) -> Shingles:
    return frozenset(f"{one} {other}".encode() for one, other in pairwise(["", *tokens_of(text), ""]))


def _order(first: list[Shingles], later: list[Shingles], similarity: float) -> int:
    """1 if the two pairs match side for side, -1 if they match with their answers swapped, and otherwise 0."""

    def alike(one: int, other: int) -> float:
        return len(first[one] & later[other]) / len(first[one] | later[other])

    straight, swapped = min(alike(1, 1), alike(2, 2)), min(alike(1, 2), alike(2, 1))
    if min(alike(0, 0), alike(3, 3), max(straight, swapped)) < similarity:
        return 0
    return 1 if straight >= swapped else -1
