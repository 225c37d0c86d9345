"""A row with a verdict on every two of its answers becomes pairs, each with the winner first."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from robust_rlhf.columns import columns_to_swap, is_in_order, plain_name, side_words, words
from robust_rlhf.conversation import Text, display, final_text
from robust_rlhf.data.cells import as_truth
from robust_rlhf.data.doubts import PairDoubts
from robust_rlhf.data.layouts import Layout
from robust_rlhf.data.nested import unpacked
from robust_rlhf.data.pair_table import TEXT_COLUMNS
from robust_rlhf.data.pairing import PairReader, ReadOptions, Rows, Values, matches
from robust_rlhf.data.prompts import explicit_texts
from robust_rlhf.data.verdicts import Verdicts, mirrored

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
