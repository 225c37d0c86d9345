"""What every reader of pairs has: its options, its account of what it left out, and its choice of whom to pair."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import comb
from typing import Any, Literal, get_args

from datasets import Dataset

from robust_rlhf.data.cells import Numbers
from robust_rlhf.data.doubts import PromptDoubts
from robust_rlhf.data.layouts import PromptLayout
from robust_rlhf.data.rows import Row
from robust_rlhf.errors import ConfigError, DataError

Pairing = Literal["all", "best_vs_worst", "best_vs_rest"]
Values = Mapping[str, Any]
Rows = Callable[[], Iterable[Values]]
"""Gives all of a source's rows, as often as it is called, to settle what no single row shows."""
MAX_PAIRS = 20_000


@dataclass(frozen=True)
class ReadOptions:
    """`load_pairs` describes each."""

    columns: Mapping[str, str] = field(default_factory=dict)
    verdicts: Mapping[Any, str] = field(default_factory=dict)
    ties: bool = True
    as_chat: bool = False
    skip_bad_rows: bool = False
    pairing: Pairing = "all"

    def __post_init__(self) -> None:
        if self.pairing not in get_args(Pairing):
            raise ConfigError(f"pairing is one of {', '.join(get_args(Pairing))}, not {self.pairing!r}.")


class PairReader(ABC):
    """Attributes:
    kept: the columns that have no role.
    left_out: the answers that are in no pair, counted by the reason.
    """

    layout: PromptLayout
    kept: list[str]
    doubts: PromptDoubts

    def __init__(self, options: ReadOptions) -> None:
        self.options, self.numbers, self.left_out = options, Numbers(), Counter[str]()

    def groups(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """The rows of each prompt."""
        return ([row] for row in rows)

    @abstractmethod
    def pairs(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        """Of one prompt's rows, each with the winner first."""

    def finish(self, pairs: Dataset) -> Dataset:
        return pairs


def matches(merits: Sequence[float], pairing: Pairing) -> list[tuple[int, int]]:
    """Two positions for each pair, in the order of the list. Of equal answers, the first is best and the last worst."""
    positions = range(len(merits))
    if len(merits) < 2:
        return []
    if pairing == "all":
        if comb(len(merits), 2) > MAX_PAIRS:
            raise DataError(f"{len(merits):,} answers give over {MAX_PAIRS:,} pairs; pass `--pairing best_vs_rest`")
        return list(combinations(positions, 2))
    best = max(positions, key=merits.__getitem__)
    others = [at for at in positions if at != best]
    if pairing == "best_vs_worst":
        others = [min(reversed(others), key=merits.__getitem__)]
    return [(min(best, other), max(best, other)) for other in others]
