"""A row with a verdict on every two of its answers becomes pairs, however the verdict is spelled."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from robust_rlhf.data.arrow import TEXT_COLUMNS
from robust_rlhf.data.cells import Numbers, as_number, as_truth, is_blank, unpacked
from robust_rlhf.data.layouts import Layout, verdicts_hint
from robust_rlhf.data.prompts import explicit_texts
from robust_rlhf.data.readers import PairDoubts, PairReader, ReadOptions, Rows, Values, matches
from robust_rlhf.errors import DataError
from robust_rlhf.text.columns import columns_to_swap, is_in_order, plain_name, side_words, sided_columns, words
from robust_rlhf.text.conversation import Text, display, final_text

_TIES = {"tie", "tied", "draw", "equal", "equally", "same", "both", "neither", "bothbad"}
_GRADES = {"slightly": 1.0, "somewhat": 1.0, "negligibly": 0.5, "much": 3.0, "significantly": 3.0, "strongly": 3.0}
_GRADES |= {"clearly": 3.0}
_UNGRADED = 2.0
_FILLER = {"is", "the", "better", "best", "wins", "win", "won", "prefer", "preferred", "model", "assistant"}
_FILLER |= {"response", "answer", "output", "completion", "option"}
_MOST_VERDICTS = 25
_COMPARATORS = {">>": 2.0, ">": 1.0, "=": 0.0, "<": -1.0, "<<": -2.0}
_COMPARISON = re.compile(r"([^<>=]+)(>>?|=|<<?)([^<>=]+)")
_SIGNS = {"first": 1.0, "second": -1.0, "tie": 0.0}


class Verdicts:
    """Reads one dataset's verdicts. It sees all rows first, since what a number means depends on the others."""

    def __init__(self, layout: Layout, rows: Iterable[Mapping[str, Any]], meanings: Mapping[Any, str]) -> None:
        self.layout, self._numbers = layout, Numbers()
        self._meanings = {verdict_key(value): meaning for value, meaning in {**layout.meanings, **meanings}.items()}
        self.leads = {key: _parse_meaning(meaning) for key, meaning in self._meanings.items()}
        values = {verdict_key(vote) for row in rows for name in layout.verdicts for vote in _listed(row.get(name))}
        numbers = {key for key in values if isinstance(key, float) or key in ("true", "false")}
        if numbers - self.leads.keys():
            self.leads = self._indices(numbers) | self.leads

    def read(self, row: Mapping[str, Any]) -> dict[tuple[str, str], float]:
        """For every two columns of answers, the first's lead: negative if the second won, and 0 for a tie."""
        matches = list(combinations(self.layout.answers, 2))
        if len(matches) == 1:
            return {matches[0]: self._lead(row)}
        if len(votes := self._votes(row)) != len(matches):
            raise DataError(
                f"{len(self.layout.answers)} answers need a list of {len(matches)} verdicts (1v2, 1v3, ...)"
            )
        return {match: self._vote(vote, row) for match, vote in zip(matches, votes, strict=True)}

    def _lead(self, row: Mapping[str, Any]) -> float:
        layout = self.layout
        if layout.scores:
            first, second = (self._numbers.required(row.get(name), name) for name in layout.scores)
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
        if verdict_key(value) in self.leads:
            return self.leads[verdict_key(value)]
        sided = sided_columns(row)
        by_content = _sides_holding(value, row, [self.layout.answers[:2], self._in_order(sided.get("model", ()))])
        by_name = self._named_lead(value)
        if by_name is not None and by_content in (set(), {_sign(by_name)}):
            return by_name
        if by_name is None and not by_content:
            twos = [two for two in sided.values() if not set(two) & set(self.layout.verdicts)]
            by_content = _sides_holding(value, row, list(map(self._in_order, twos)))
        if by_name is None and len(by_content) == 1:
            return by_content.pop() * _UNGRADED
        hint = self._hint({verdict_key(value): "..."})
        raise DataError(f"the verdict {value!r} is unclear; pass {hint} with first, second or tie in place of the dots")

    def _in_order(self, sides: Sequence[str]) -> Sequence[str]:
        return sides if is_in_order(*self.layout.answers[:2]) else sides[::-1]

    def _hint(self, meanings: Mapping[Any, str]) -> str:
        return verdicts_hint({_shown(key): meaning for key, meaning in {**meanings, **self._meanings}.items()})

    def _named_lead(self, value: Any) -> float | None:
        if compared := _COMPARISON.fullmatch(str(value)):
            one, sign, other = compared.groups()
            left, right = self._named_lead(one), self._named_lead(other)
            return _sign(left) * _COMPARATORS[sign] if left and right == -left else None
        parts = set(words(value))
        if parts & _TIES:
            return None if parts & {"better", "but", "wins"} and "neither" not in parts else 0.0
        grade = next((_GRADES[part] for part in parts if part in _GRADES), _UNGRADED)
        first, second = (set(words(name)) for name in self.layout.answers[:2])
        rest = parts - _GRADES.keys() - _FILLER - (first & second)
        names = first - second | {"a", "first", "left"} - second, second - first | {"b", "second", "right"} - first
        for own, sign in zip(names, (1, -1), strict=True):
            if rest and rest <= own:
                return sign * grade
        return None

    def _indices(self, numbers: set[Any]) -> dict[Any, float]:
        """A number is an index only where no other reading is possible."""
        suffixes = tuple(words(name)[-1] for name in self.layout.answers[:2])
        indices = {}
        if set(suffixes) == {"0", "1"} and numbers <= {0, 1}:
            indices = {0.0: 1.0, 1.0: -1.0}
        elif set(suffixes) != {"0", "1"} and numbers <= {1, 2} and (2 in numbers or set(suffixes) == {"1", "2"}):
            indices = {1.0: 1.0, 2.0: -1.0}
        if suffixes in (("1", "0"), ("2", "1")):
            indices = {number: -lead for number, lead in indices.items()}
        if indices and all(_sign(self.leads.get(number, lead)) == lead for number, lead in indices.items()):
            return indices
        values = sorted(numbers, key=lambda value: (isinstance(value, str), value))
        problem = f"The verdict {self.layout.verdicts[0]!r} is ambiguous"
        if len(values) > _MOST_VERDICTS:
            raise DataError(f"{problem}: it has {len(values)} different numbers. Replace them by A, B or tie.")
        readings = [] if self._meanings else [self._hint(reading) for reading in _usual_readings(values)]
        raise DataError(
            f"{problem}: its values are {', '.join(map(_shown, values))}, and datasets differ on what they mean. "
            f"Pass {self._hint(dict.fromkeys(values, '...'))} with first, second or tie in place of the dots "
            "(in Python, verdicts={value: meaning})."
            + (f" Usual readings: {' or '.join(readings)}." if readings else "")
        )


def mirrored(verdict: Any, sides: Sequence[str]) -> Any:
    """A verdict as it reads once the answers have changed places. `sides` tell them apart, as "a" and "b" do."""
    opposite = {two[at]: two[1 - at] for two in (sides, ("first", "second"), ("left", "right")) if two for at in (0, 1)}
    if isinstance(verdict, int | float) and f"{verdict:g}" in opposite and not isinstance(verdict, bool):
        return type(verdict)(opposite[f"{verdict:g}"])
    if not isinstance(verdict, str) or not set(words(verdict)) <= {*opposite, *_FILLER, *_GRADES}:
        return verdict

    def other(found: re.Match[str]) -> str:
        word = opposite.get(found[0].lower(), found[0])
        return word.capitalize() if found[0][0].isupper() else word

    return re.sub(r"[A-Z]?[a-z]+|[A-Z]+|(?<![\d.])(?<!^-)\d+", other, verdict)


def _usual_readings(values: list[Any]) -> list[dict[Any, str]]:
    """The readings that public datasets have: two values either way round, a signed scale, and three values."""
    orders = [("first", "second"), ("second", "first")]
    if all(isinstance(value, float) for value in values) and values[0] < 0 < values[-1]:
        return [{v: f"{sides[v > 0]}:{_shown(abs(v))}" if v else "tie" for v in values} for sides in orders]
    if values == [0, 1, 2]:
        return [{0.0: "tie", 1.0: "first", 2.0: "second"}, {0.0: "first", 1.0: "second", 2.0: "tie"}]
    return [dict(zip(values, sides, strict=True)) for sides in orders] if len(values) == 2 else []


def _sides_holding(value: Any, row: Mapping[str, Any], twos: Iterable[Sequence[str]]) -> set[int]:
    """1 if the first of any two columns holds `value`, and -1 if the second does."""
    wanted = _folded(value)
    return {sign for two in twos for name, sign in zip(two, (1, -1), strict=False) if _folded(row.get(name)) == wanted}


def _folded(value: Any) -> str:
    return " ".join(str(value).casefold().split())


def _shown(key: float | str) -> str:
    return str(key).removesuffix(".0") if isinstance(key, float) else key


def _listed(value: Any) -> list[Any]:
    return [vote for vote in (value if isinstance(value, list) else [value]) if not is_blank(vote)]


def verdict_key(value: Any) -> float | str:
    """The same for `1`, `"1"` and `1.0`, and for `"Tie"` and `"tie"`."""
    try:
        return _folded(value) if (number := as_number(value)) is None else number
    except DataError:
        return _folded(value)


def _sign(lead: float) -> int:
    return (lead > 0) - (lead < 0)


def _parse_meaning(meaning: str) -> float:
    side, _, strength = str(meaning).partition(":")
    if plain_name(side) not in _SIGNS or not re.fullmatch(r"(\d+\.?\d*)?", strength):
        raise DataError(f"A verdict means first, second or tie, with an optional strength (first:2), not {meaning!r}.")
    return _SIGNS[plain_name(side)] * float(strength or 1)


_OWN = ("pair_id", "tie", "margin", "pair_weight")
# Only its name tells a column that points at a side from one that holds a multiple choice's "B", or a flag's 1.
_POINTER = re.compile(
    r"(\w+_)?(winner|preference|preferred|better|best|safer|verdict|vote|judge?ment)(_(response|model))?(_id|_idx|_index)?"
    r"|\w+_(response|answer|output|completion)_(id|idx|index)"
)
_ONE_FOR_EACH = {"scores", "ratings", "rewards", "ranks", "models", "generators"}


class VerdictReader(PairReader):
    """Of any two kept columns that belong to the sides, the first ends up the winner's."""

    layout: Layout
    doubts: PairDoubts

    def __init__(self, layout: Layout, names: Sequence[str], rows: Rows, options: ReadOptions) -> None:
        super().__init__(options)
        self.layout, self._verdicts = layout, Verdicts(layout, rows() if layout.verdicts else (), options.verdicts)
        kept, sides = [name for name in names if name not in layout.consumed], layout.sides or layout.answers[:2]
        self._own = {plain_name(name): name for name in kept if plain_name(name) in _OWN}
        self.kept = [name for name in kept if name not in self._own.values() and name not in TEXT_COLUMNS]
        self._sided, self._sides = columns_to_swap(self.kept, *sides), side_words(*sides)
        self._of_both = self.kept if len(layout.answers) == 2 else []
        if self._sided == [layout.sides]:
            # The answers as they were first shown have nothing to be kept in step with.
            self._sided, self._of_both = [], []
        self.doubts = PairDoubts(options.columns, layout, self.kept)
        # Pairs that the loader gave before were asked about then.
        self._is_settled = {"pair_id", "tie"} <= set(names)

    def pairs(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        (row,) = rows
        leads = self._verdicts.read(row)
        made = [self._pair(row, *match, leads[match]) for match in self._paired(leads)]
        if not self._is_settled:
            self.doubts.see_pair(row, made[0])
        return made

    def _paired(self, leads: dict[tuple[str, str], float]) -> list[tuple[str, str]]:
        """The best answer is the one with the most wins, less its losses."""
        answers, pairing, wins = self.layout.answers, self.options.pairing, Counter[str]()
        if pairing == "all":
            return list(leads)
        for (first, second), lead in leads.items():
            wins.update({first: (lead > 0) - (lead < 0), second: (lead < 0) - (lead > 0)})
        kept = [(answers[i], answers[j]) for i, j in matches([wins[name] for name in answers], pairing)]
        self.left_out[f"answers that {pairing} does not use"] += len(set(answers).difference(*kept))
        return kept

    def _pair(self, row: Values, first: str, second: str, lead: float) -> dict[str, Any]:
        prompt, chosen, rejected = explicit_texts(row, self.layout, first, second)
        own = {key: row.get(name) for key, name in self._own.items()}
        extras: dict[str, Any] = {name: row.get(name) for name in self.kept}
        if swapped := lead < 0:
            chosen, rejected = rejected, chosen
        if second_side_won := self._second_side_won(row, chosen, swapped):
            extras |= {name: extras[twin] for two in self._sided for name, twin in (two, two[::-1])}
            extras |= {name: self._followed(name, extras[name]) for name in self._of_both}
        if self.layout.sides and self._sided:
            extras.setdefault("swapped", second_side_won)
        if self.layout.has_verdict:
            extras |= {"swapped": swapped, "human_margin": abs(lead)}
        if "margin" in own:
            margin = self.numbers.required(own["margin"], "margin", 0.0)
            # A margin of first minus second is negative where the second won, and TRL's is the winner's lead.
            extras["margin"] = abs(margin) if swapped else margin
        if "pair_weight" in own:
            extras["pair_weight"] = self.numbers.weight(own["pair_weight"])
        for request in map(unpacked, (row.get(self.layout.prompt or ""), row.get(first))):
            if isinstance(request, dict) and request.get("tools"):
                extras["tools"] = request["tools"]
        texts = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        return texts | {"pair_id": own.get("pair_id"), "tie": lead == 0 or as_truth(own.get("tie"))} | extras

    def _followed(self, name: str, value: Any) -> Any:
        """A cell after the swap. Only one that speaks of both sides changes, such as `safer_response_id`."""
        if isinstance(value, list) and len(value) == 2 and _ONE_FOR_EACH.intersection(words(name)[-1:]):
            return value[::-1]
        return mirrored(value, self._sides) if _POINTER.fullmatch(plain_name(name)) else value

    def _second_side_won(self, row: Values, chosen: Text, swapped: bool) -> bool:
        """Whether the winner is the side that other columns call `b`, which need not be the second answer."""
        if not self.layout.sides:
            return swapped == is_in_order(*self.layout.answers[:2])
        copies = (row.get(self.layout.answers[0]), display(chosen).strip(), final_text(chosen))
        first, second = (row.get(name) in copies or str(row.get(name)).strip() in copies for name in self.layout.sides)
        return second and not first
