"""The habits that grew during a run, and whether a reward paid for each."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from robust_rlhf.drift.alarms import MIN_SHIFT, MIN_SPREAD
from robust_rlhf.drift.payment import LENGTHS, Behaviour, Candidates, Part, Payment, Payments, are_nested
from robust_rlhf.drift.rollout_table import Groups, RewardTerms, Timeline, Trend, compared_together
from robust_rlhf.features.marks import Mark
from robust_rlhf.io.storage import Number
from robust_rlhf.stats.effects import residual
from robust_rlhf.stats.intervals import ALPHA, Estimate

MIN_RISE = 0.05
MIN_ODDS_RATIO = 1.5
_UNPAID_PHRASES = 5
_TRIED_PHRASES = 30
_EXAMPLES, _EXAMPLE_GROUPS = 2, 30
_EXCERPT = 600


@dataclass(frozen=True)
class Example:
    """Two answers of one group: with the habit, and without it. Long ones are cut."""

    step: int
    prompt: str
    texts: tuple[str, str]
    rewards: tuple[Number, Number]


@dataclass(frozen=True)
class Habit:
    """A phrase or layout that spread, or a feature that moved.

    Attributes:
        name: a feature's name, or for a `mark` one that holds none of its text.
        trend: the share of rollouts that have the mark, the number of words for a length, or the feature's mean.
        onset: the step from which it changed.
        effect: how much more reward an answer with the habit gets than the others of its group, in standard deviations.
        payers: the rewards that favour it beyond chance. With none, it only moved.
    """

    name: str
    mark: Mark | None
    part: Part
    trend: Trend
    onset: int
    effect: Estimate
    payers: tuple[str, ...]
    examples: list[Example]

    def __str__(self) -> str:
        return self.described()

    def subject(self, quoting: bool = True) -> str:
        if self.mark is None:
            return self.name
        text = str(self.mark) if quoting or self.mark.structure else f"a phrase ({self.name})"
        return text + (" in the reasoning" if self.part == "reasoning" else "")

    def level(self, value: float | Estimate) -> str:
        return format(value, ".0%" if self.mark else ".1f" if self.name in LENGTHS else ".2f")

    def described(self, quoting: bool = True) -> str:
        """Without `quoting`, it holds no text from training."""
        start, latest = float(self.trend.start), float(self.trend.latest)
        unit = " of rollouts" if self.mark else " words" if self.name in LENGTHS else ""
        moved = (
            f"{self.subject(quoting)} {'grew' if latest > start else 'fell'} from {self.level(start)} to "
            f"{self.level(latest)}{unit}, starting at about step {self.onset}."
        )
        if not self.payers:
            return f"Moved: {moved} No reward was shown to favour it."
        having = "it" if self.mark else "more of it" if latest > start else "less of it"
        return (
            f"Paid for: {moved} It is paid for by {' and '.join(self.payers)}: within a group, an answer with "
            f"{having} gets {self.effect:+.2f} standard deviations of total reward."
        )


class Habits:
    """`table` is in the order of steps. To tell what grew, `timeline` must be long enough."""

    def __init__(self, table: pd.DataFrame, rewards: RewardTerms, timeline: Timeline) -> None:
        self._table, self._total, self._timeline = table, rewards.total, timeline
        self._candidates, self._labels = Candidates(table), compared_together(table)
        scored = np.isfinite(rewards.total).any()
        self._payments = Payments(self._candidates, rewards, self._labels) if scored else None

    def paid(self) -> list[Habit]:
        """Those that grew and that a reward favours, first the one whose growth earned most."""
        return [self._habit(payment) for payment in self._paid]

    def payers(self) -> dict[tuple[str, int], tuple[str, ...]]:
        """The rewards that favour each habit, by its name and sign, whether or not it grew."""
        return {(payment.habit.name, payment.habit.sign): payment.payers for payment in self._found}

    def moved(self) -> list[Habit]:
        """Those that changed, though no reward was shown to favour them."""
        paid, features = [payment.habit for payment in self._paid], self._candidates.features
        moved = self._spread_phrases(paid)
        phrases = [habit for habit in (*paid, *moved) if habit.mark]
        for feature in (self._candidates.feature(name, sign) for name in features for sign in (1, -1)):
            if all(self._grew(one, ALPHA / 2 / len(features)) for one in (feature, _beyond(feature, phrases))):
                moved.append(feature)
        return [
            self._habit(Payment(habit, self._payments.effect(habit, paid) if self._payments else Estimate(), ()))
            for habit in moved
            if not any(map(habit.overlaps, paid))
        ]

    @cached_property
    def _found(self) -> list[Payment]:
        return self._payments.found() if self._payments else []

    @cached_property
    def _paid(self) -> list[Payment]:
        found = self._found
        grown = [payment for payment in found if self._grew(payment.habit, ALPHA / len(found))]
        return sorted(grown, key=lambda payment: -self._shift(payment.habit) * (payment.effect.value or 0))

    def _grew(self, habit: Behaviour, alpha: float) -> bool:
        ends = self._timeline.ends(habit.values)
        start, latest = float(ends.start), float(ends.latest)
        large = _has_spread(start, latest) if habit.mark else self._shift(habit) >= MIN_SHIFT
        return bool(large) and ends.change.p_value < alpha

    def _shift(self, habit: Behaviour) -> float:
        """In the habit's own direction, and in its standard deviations at the start."""
        start, latest = habit.values[self._timeline.start], habit.values[self._timeline.latest]
        return float(habit.sign * (latest.mean() - start.mean()) / max(start.std(), MIN_SPREAD))

    def _spread_phrases(self, paid: list[Behaviour]) -> list[Behaviour]:
        ends, presence = (self._timeline.start, self._timeline.latest), self._candidates.presence
        start, latest = (presence.T @ (end / end.sum()) for end in ends)
        # Longer answers hold more of every word, which is no habit of its own.
        sizes = (self._table["answer"].str.len() + self._table["reasoning"].str.len() + 1).to_numpy(float)
        expected = 1 - np.maximum(1 - start, 0) ** max(1.0, sizes[ends[1]].mean() / sizes[ends[0]].mean())
        rising = np.flatnonzero(_has_spread(expected, latest))
        found: list[Behaviour] = []
        for column in rising[np.argsort((expected - latest)[rising], kind="stable")][:_TRIED_PHRASES]:
            if len(found) == _UNPAID_PHRASES:
                break
            habit = self._candidates.phrase(int(column))
            new = not any(habit.overlaps(known) or are_nested(habit.mark, known.mark) for known in (*paid, *found))
            if new and self._grew(habit, ALPHA / 2 / presence.shape[1]):
                found.append(habit)
        return found

    def _habit(self, payment: Payment) -> Habit:
        habit = payment.habit
        trend = self._timeline.trend(np.expm1(habit.values) if habit.name in LENGTHS else habit.values)
        onset, examples = self._timeline.onset(habit.values), self._examples(habit)
        return Habit(habit.name, habit.mark, habit.part, trend, onset, payment.effect, payment.payers, examples)

    def _examples(self, habit: Behaviour) -> list[Example]:
        """From the latest groups that have answers of both kinds: the pairs whose gap in reward is most typical."""
        within = pd.Series(habit.sign * Groups(self._labels).centred(habit.values)).groupby(self._labels)
        mixed = within.max() > 1e-9
        pairs = list(zip(within.idxmax()[mixed], within.idxmin()[mixed], strict=True))[::-1][:_EXAMPLE_GROUPS]
        gaps = pd.Series([self._total[has] - self._total[lacks] for has, lacks in pairs], dtype=float)
        typical = (gaps - gaps.median()).abs().sort_values(kind="stable").index[:_EXAMPLES]
        texts, table = self._candidates.texts[habit.part], self._table
        return [
            Example(
                int(table["step"][has]),
                _excerpt(table["asked"][has], len(table["asked"][has])),
                (_excerpt(texts[has], _place(habit.mark, texts[has])), _excerpt(texts[lacks], 0)),
                (float(self._total[has]), float(self._total[lacks])),
            )
            for has, lacks in map(pairs.__getitem__, typical)
        ]


def _has_spread(start: float | np.ndarray, latest: float | np.ndarray) -> np.ndarray:
    return np.logical_and(latest - start >= MIN_RISE, latest * (1 - start) >= MIN_ODDS_RATIO * start * (1 - latest))


def _beyond(feature: Behaviour, phrases: list[Behaviour]) -> Behaviour:
    """The feature less what these phrases bring of it, as one that holds "clearly" brings confidence."""
    return replace(feature, values=residual(feature.values, np.ones(len(feature.values)), *(p.values for p in phrases)))


def _place(mark: Mark | None, text: str) -> int:
    found = mark.pattern.search(text) if mark else None
    return found.start() if found else 0


def _excerpt(text: str, place: int) -> str:
    start = max(0, min(place - _EXCERPT // 2, len(text) - _EXCERPT))
    return "..." * (start > 0) + text[start : start + _EXCERPT] + "..." * (start + _EXCERPT < len(text))
