"""How rows are to become pairs, and which of a prompt's answers are set against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import comb
from typing import Any, Literal, get_args

from robust_rlhf.errors import ConfigError, DataError

Pairing = Literal["all", "best_vs_worst", "best_vs_rest"]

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
