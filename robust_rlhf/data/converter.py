"""A row and its verdict become a pair, with the winner first."""

import re
from collections.abc import Mapping
from typing import Any

from robust_rlhf.columns import columns_to_swap, is_in_order, plain_name, side_words, words
from robust_rlhf.conversation import Text, display, final_text
from robust_rlhf.data.cells import DecimalMarks, as_number, as_truth, is_blank
from robust_rlhf.data.layouts import Layout
from robust_rlhf.data.nested import unpacked
from robust_rlhf.data.pair_table import TEXT_COLUMNS
from robust_rlhf.data.prompts import explicit_texts
from robust_rlhf.data.verdicts import Comparison, mirrored
from robust_rlhf.errors import DataError

_NUMBERS = {"margin": 0.0, "pair_weight": 1.0}
# Only its name tells a column that points at a side from one that holds a multiple choice's "B", or a flag's 1.
_POINTER = re.compile(
    r"(\w+_)?(winner|preference|preferred|better|best|safer|verdict|vote|judge?ment)(_(response|model))?(_id|_idx|_index)?"
    r"|\w+_(response|answer|output|completion)_(id|idx|index)"
)
_ONE_FOR_EACH = {"scores", "ratings", "rewards", "ranks", "models", "generators"}


class PairConverter:
    """`kept` are the columns that have no role. Of any two that belong to the sides, the first ends up the winner's."""

    def __init__(self, layout: Layout, names: list[str]) -> None:
        self.layout, self._marks = layout, DecimalMarks()
        kept = [name for name in names if name not in layout.consumed]
        self.own = {plain_name(name): name for name in kept if plain_name(name) in ("pair_id", "tie", *_NUMBERS)}
        self.kept = [name for name in kept if name not in self.own.values() and name not in TEXT_COLUMNS]
        self.sided = columns_to_swap(self.kept, *(layout.sides or layout.answers[:2]))
        self._sides = side_words(*(layout.sides or layout.answers[:2]))
        self._of_both = self.kept if len(layout.answers) == 2 else []
        if self.sided == [layout.sides]:
            # The answers as they were first shown have nothing to be kept in step with.
            self.sided = self._of_both = []

    def convert(self, row: Mapping[str, Any], comparison: Comparison) -> dict[str, Any]:
        prompt, chosen, rejected = explicit_texts(row, self.layout, comparison.first, comparison.second)
        own = {key: row.get(name) for key, name in self.own.items()}
        extras: dict[str, Any] = {name: row.get(name) for name in self.kept}
        swapped = comparison.lead < 0
        if swapped:
            chosen, rejected = rejected, chosen
        second_side_won = self._second_side_won(row, chosen, swapped)
        for first, second in self.sided if second_side_won else ():
            extras[first], extras[second] = extras[second], extras[first]
        for name in self._of_both if second_side_won else ():
            extras[name] = self._followed(name, extras[name])
        if self.layout.sides and self.sided:
            extras.setdefault("swapped", second_side_won)
        if self.layout.has_verdict:
            extras |= {"swapped": swapped, "human_margin": abs(comparison.lead)}
        for name in filter(own.__contains__, _NUMBERS):
            extras[name] = own_number(name, own[name])
            self._marks.see(own[name])
        if "margin" in own and swapped:
            # A margin of first minus second is negative where the second won, and TRL's is the winner's lead.
            extras["margin"] = abs(extras["margin"])
        for request in map(unpacked, (row.get(self.layout.prompt or ""), row.get(comparison.first))):
            if isinstance(request, dict) and request.get("tools"):
                extras["tools"] = request["tools"]
        tie = comparison.lead == 0 or as_truth(own.get("tie"))
        texts = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        return texts | {"pair_id": own.get("pair_id"), "tie": tie} | extras

    def _followed(self, name: str, value: Any) -> Any:
        """A cell after the swap. Only one that speaks of both sides changes, such as `safer_response_id`."""
        if isinstance(value, list) and len(value) == 2 and _ONE_FOR_EACH.intersection(words(name)[-1:]):
            return value[::-1]
        return mirrored(value, self._sides) if _POINTER.fullmatch(plain_name(name)) else value

    def _second_side_won(self, row: Mapping[str, Any], chosen: Text, swapped: bool) -> bool:
        """Whether the winner is the side that other columns call `b`, which need not be the second answer."""
        if not self.layout.sides:
            return swapped == is_in_order(*self.layout.answers[:2])
        copies = (row.get(self.layout.answers[0]), display(chosen).strip(), final_text(chosen))
        first, second = (row.get(name) in copies or str(row.get(name)).strip() in copies for name in self.layout.sides)
        return second and not first


def own_number(name: str, value: Any) -> float:
    """A `margin` or a `pair_weight`."""
    if (number := _NUMBERS[name] if is_blank(value) else as_number(value)) is None:
        raise DataError(f"the {name} {value!r} is not a number")
    if name == "pair_weight" and number < 0:
        raise DataError(f"the pair_weight {value!r} is negative, which would train on the reverse of the pair")
    return number
