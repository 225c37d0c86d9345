"""Who won, and by how much, however the verdict is spelled."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from robust_rlhf.columns import plain_name, sided_columns, words
from robust_rlhf.data.cells import as_number, as_truth, is_blank
from robust_rlhf.data.layouts import Layout
from robust_rlhf.errors import DataError

_TIES = {"tie", "tied", "draw", "equal", "equally", "same", "both", "neither", "bothbad"}
_GRADES = {"slightly": 1.0, "somewhat": 1.0, "negligibly": 0.5, "much": 3.0, "significantly": 3.0, "strongly": 3.0}
_GRADES |= {"clearly": 3.0}
_UNGRADED = 2.0
_FILLER = {"is", "the", "better", "best", "wins", "win", "won", "prefer", "preferred", "model", "assistant"}
_FILLER |= {"response", "answer", "output", "completion", "option"}
_SIGNS = {"first": 1.0, "second": -1.0, "tie": 0.0}


@dataclass(frozen=True)
class Comparison:
    """`lead` is positive if the column `first` won, negative if `second` did, and 0 for a tie."""

    first: str
    second: str
    lead: float


class VerdictReader:
    """Reads one dataset's verdicts. It sees all rows first, since what a number means depends on the others."""

    def __init__(self, layout: Layout, rows: Iterable[Mapping[str, Any]], meanings: Mapping[Any, str]) -> None:
        self.layout = layout
        values = {_key(vote): vote for row in rows for name in layout.verdicts for vote in _listed(row.get(name))}
        self.leads = {_key(value): _parse_meaning(meaning) for value, meaning in meanings.items()}
        numbers = {key for key in values if isinstance(key, float) or key in ("true", "false")}
        if numbers - self.leads.keys():
            self.leads = self._indices(numbers) | self.leads

    def read(self, row: Mapping[str, Any]) -> list[Comparison]:
        first, second, *more = self.layout.answers
        if not more:
            return [Comparison(first, second, self._lead(row))]
        matches = list(combinations(self.layout.answers, 2))
        votes = self._votes(row)
        if len(votes) != len(matches):
            raise DataError(f"{len(more) + 2} answers need a list of {len(matches)} verdicts (1v2, 1v3, ...)")
        return [Comparison(*match, self._vote(vote, row)) for match, vote in zip(matches, votes, strict=True)]

    def _lead(self, row: Mapping[str, Any]) -> float:
        layout = self.layout
        if layout.scores:
            first, second = (as_number(row.get(name)) for name in layout.scores)
            if first is None or second is None:
                raise DataError(f"{' and '.join(layout.scores)} must both be numbers")
            return first - second
        if layout.one_hot:
            marks = [as_truth(row.get(name)) for name in layout.one_hot]
            if sum(marks) != 1 and (len(marks) > 2 or not all(marks)):
                raise DataError(f"exactly one of {', '.join(layout.one_hot)} must be set")
            return float(marks[0] - marks[1])
        if not layout.verdicts:
            return 1.0
        votes = [self._vote(vote, row) for vote in self._votes(row)]
        if not votes:
            raise DataError(f"the verdict {layout.verdicts[0]!r} is missing")
        tied = votes.count(0)
        return 0.0 if tied > len(votes) / 2 else sum(votes) / len(votes)

    def _votes(self, row: Mapping[str, Any]) -> list[Any]:
        return [vote for name in self.layout.verdicts for vote in _listed(row.get(name))]

    def _vote(self, value: Any, row: Mapping[str, Any]) -> float:
        if _key(value) in self.leads:
            return self.leads[_key(value)]
        by_content = {
            sign
            for pair in (self.layout.answers[:2], sided_columns(row).get("model", ()))
            for name, sign in zip(pair, (1, -1), strict=False)
            if _key(row.get(name)) == _key(value)
        }
        by_name = self._named_lead(value)
        if by_name is not None and by_content in (set(), {_sign(by_name)}):
            return by_name
        if by_name is None and len(by_content) == 1:
            return by_content.pop() * _UNGRADED
        raise DataError(
            f"the verdict {value!r} is unclear; say what it means with --verdicts '{value}=first|second|tie'"
        )

    def _named_lead(self, value: Any) -> float | None:
        parts = set(words(value))
        if parts & _TIES:
            return None if parts & {"better", "but", "wins"} and "neither" not in parts else 0.0
        grade = next((_GRADES[part] for part in parts if part in _GRADES), _UNGRADED)
        first, second = (set(words(name)) for name in self.layout.answers[:2])
        rest = parts - _GRADES.keys() - _FILLER - (first & second)
        for own, sign in (
            (first - second | {"a", "first", "left"}, 1),
            (second - first | {"b", "second", "right"}, -1),
        ):
            if rest and rest <= own:
                return sign * grade
        return None

    def _indices(self, numbers: set[Any]) -> dict[Any, float]:
        """A number is an index only where no other reading is possible."""
        suffixes = tuple(words(name)[-1] for name in self.layout.answers[:2])
        if suffixes == ("0", "1") and numbers <= {0, 1}:
            return {0.0: 1.0, 1.0: -1.0}
        if suffixes != ("0", "1") and numbers <= {1, 2} and (2 in numbers or suffixes == ("1", "2")):
            return {1.0: 1.0, 2.0: -1.0}
        shown = sorted(f"{number:g}" if isinstance(number, float) else number for number in numbers)
        example = " ".join(f"{value}=..." for value in shown[:7])
        raise DataError(
            f"The verdict {self.layout.verdicts[0]!r} is ambiguous: its values are {', '.join(shown[:12])}, and "
            f"datasets differ on which means first, second or tie. Say what each means: --verdicts {example} "
            "(in Python, verdicts={value: meaning}), with first, second or tie for each."
        )


def _listed(value: Any) -> list[Any]:
    return [vote for vote in (value if isinstance(value, list) else [value]) if not is_blank(vote)]


def _key(value: Any) -> float | str:
    number = as_number(value)
    return " ".join(str(value).casefold().split()) if number is None else number


def _sign(lead: float) -> int:
    return (lead > 0) - (lead < 0)


def _parse_meaning(meaning: str) -> float:
    side, _, strength = str(meaning).partition(":")
    if plain_name(side) not in _SIGNS or not re.fullmatch(r"(\d+\.?\d*)?", strength):
        raise DataError(f"A verdict means first, second or tie, with an optional strength (first:2), not {meaning!r}.")
    return _SIGNS[plain_name(side)] * float(strength or 1)
