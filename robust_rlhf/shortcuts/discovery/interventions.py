"""Putting a mark into real answers and taking it out, each time beside a placebo edit."""

from dataclasses import replace
from functools import cache
from random import Random

import numpy as np

from robust_rlhf.edits.completion import SIDES, Completion, completions_of
from robust_rlhf.edits.marks import toggling
from robust_rlhf.edits.variants import Variants
from robust_rlhf.features.marks import Mark
from robust_rlhf.shortcuts.discovery.mining import IndexedPairs
from robust_rlhf.shortcuts.discovery.placebos import Placebos

EFFECT, GAIN = {"marked": 1, "placebo": -1}, {"marked": 1, "without": -1}
_MOST_TRIED = 2000


class Trials:
    """Makes trials from some `rows` of `pairs`. A trial has the variants "without", "marked" and "placebo".

    Its variant "real" is the one of the first two that was not edited.
    """

    def __init__(self, pairs: IndexedPairs, rows: np.ndarray, placebos: Placebos, rng: np.random.Generator) -> None:
        self.pairs, self.placebos = pairs, placebos
        # Every mark meets the answers in one order, so that their unedited scores are shared.
        self.answers, self.rng = rng.permutation(pairs.answers_of(rows)), Random(int(rng.integers(2**32)))
        self._completions = cache(lambda row: completions_of(pairs.rows[row]))

    def of(self, mark: Mark, count: int, removing: bool = False) -> list[Variants]:
        """Up to `count`, each in another conversation."""
        by_group: dict[int, Variants] = {}
        own = replace(mark, part=self.pairs.part)
        for answer in self.answers[self.pairs.index.holding(mark)[self.answers] == removing][:_MOST_TRIED].tolist():
            side, row = divmod(answer, len(self.pairs))
            due = len(by_group) < count and self.pairs.groups[row] not in by_group
            if due and (trial := self._trial(own, self._completions(row)[SIDES[side]], removing)):
                by_group[self.pairs.groups[row]] = trial
        return list(by_group.values())

    def _trial(self, mark: Mark, real: Completion, removing: bool) -> Variants | None:
        part, edited = mark.part, toggling(mark)(real, self.rng)
        without, marked = (edited, real) if removing else (real, edited)
        if edited == real or not mark.is_in(marked.part(part)):
            return None
        placebo = marked.with_part(part, self.placebos.instead_of(mark, without.part(part), marked.part(part)))
        trial = {"real": real, "without": without, "marked": marked, "placebo": placebo}
        return None if mark.is_in(placebo.part(part)) else trial
