"""`analyze_rollouts`: the habits that grew during a run, and whether a reward paid for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from robust_rlhf.drift.alarms import MIN_COLLAPSE, MIN_SHIFT, MIN_SPREAD, UNWATCHED
from robust_rlhf.drift.logs import LogReader, LogReport
from robust_rlhf.drift.payment import LENGTHS, Behaviour, Candidates, Part, Payment, Payments, are_nested
from robust_rlhf.drift.rollout_table import (
    Groups,
    RewardTerms,
    Timeline,
    Trend,
    compared_together,
    diversity_within,
    fitted_terms,
    has_groups,
    named_rewards,
    prompt_groups,
)
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import REASONING_LENGTH, FeatureSet, GivenFeatures, measure
from robust_rlhf.io.storage import Number, stored
from robust_rlhf.stats.effects import residual
from robust_rlhf.stats.intervals import ALPHA, MIN_GROUPS, Estimate, share, significant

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


_MIN_REWARD_SHIFT = 0.2


@dataclass(frozen=True)
class TradeOff:
    """Rewards that got better during the run, while others got worse."""

    rising: list[str]
    falling: list[str]


@stored("RolloutsResult")
@dataclass(frozen=True)
class RolloutsResult:
    """What rollouts show. None means not measured, or for `trade_off` not found.

    Attributes:
        rollouts: how many were analysed, of those that `log` counts.
        measured: False if there were too few to tell what changed.
        steps: where the points of each trend's curve stand.
        habits: those that were paid for come first.
        rewards: each reward's trend, with no weight.
        weights: the rewards' weights, where the log gives them away. From advantages, the largest counts as 1.
        no_variance: the share of groups whose answers all have the same reward, from which nothing is learned.
        diversity: 1 minus the similarity of a group's answers to each other.
    """

    rollouts: int
    first_step: int
    last_step: int
    measured: bool
    steps: list[float] = field(default_factory=list)
    habits: list[Habit] = field(default_factory=list)
    rewards: dict[str, Trend] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    trade_off: TradeOff | None = None
    no_variance: Estimate | None = None
    no_variance_trend: Trend | None = None
    diversity: Trend | None = None
    diversity_collapsed: bool = False
    notes: list[str] = field(default_factory=list)
    log: LogReport | None = None

    @property
    def paid(self) -> list[Habit]:
        """The habits that grew, and that a reward favours within a group."""
        return [habit for habit in self.habits if habit.payers]


def analyze_rollouts(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    reward_columns: Sequence[str] | None = None,
    feedback_pattern: str | None = None,
    skip_bad_rows: bool = False,
    max_rollouts: int = 20_000,
    features: GivenFeatures | None = None,
) -> RolloutsResult:
    """Find in a job's logs which habits grew, from which step, and which reward paid for them. It needs no model.

    Args:
        path: a log of TRL, verl, ms-swift or W&B, or any table of rollouts. Also a folder, or a pattern for files.
        columns: the column of any of `completion`, `prompt`, `step`, `reward` (the total), `advantage` and `group`.
        reward_columns: the columns of single rewards. The default is each numeric column that may be one.
        feedback_pattern: a regular expression for text in a completion that the policy did not write.
        skip_bad_rows: count broken rows and leave them out, instead of stopping.
        max_rollouts: of a longer log, whole groups are sampled. A long rollout counts once for each 1,500 characters.
        features: features of your own to follow too.

    Examples:
        ```python
        for habit in analyze_rollouts("out/job").paid:
            print(habit.subject(), habit.onset, habit.payers)
        ```
    """
    reader = LogReader(
        columns=columns,
        reward_columns=[reward_columns] if isinstance(reward_columns, str) else reward_columns,
        feedback_pattern=feedback_pattern,
        skip_bad_rows=skip_bad_rows,
        max_rollouts=max_rollouts,
    )
    measured = FeatureSet.of(features)
    table, log = reader.read(path)
    # A log lacks the turns before an answer, by which its tool calls would be judged.
    names = [name for name in (*measured.functions, REASONING_LENGTH) if name not in UNWATCHED]
    asked = [[{"role": "user", "content": text}] for text in table["asked"]]
    said = [[{"role": "assistant", "content": a, "reasoning": r}] for a, r in table[["answer", "reasoning"]].to_numpy()]
    table[names] = measure(asked, said, names, measured)
    total_name = log.columns.get("reward" if "reward" in table else "advantage", "the reward")
    return replace(analyze_table(table, fitted_terms(table, total_name), total_name), log=log)


def analyze_table(table: pd.DataFrame, rewards: RewardTerms, total_name: str = "total") -> RolloutsResult:
    """`table` is in the order of steps."""
    timeline, unscored = Timeline(table), int(np.isnan(rewards.total).sum())
    tied = _tied(table, rewards.total) if has_groups(table) and unscored < len(table) else None
    notes = list(rewards.notes)
    if unscored == len(table):
        notes.append("No reward was found, so nothing can be said of what is paid for. See `--columns reward=NAME`.")
    elif not has_groups(table):
        notes.append(
            "A prompt has one answer here, so answers were compared with those to other prompts at the same time. "
            "A habit may then look paid for because its prompts are."
        )
    if 0 < unscored < len(table):
        notes.append(f"{unscored:,} rollouts have no reward, and do not count towards what is paid for.")
    result = RolloutsResult(
        len(table),
        int(table["step"].min()),
        int(table["step"].max()),
        timeline.is_long_enough,
        weights=rewards.weights,
        no_variance=None if tied is None else share(tied, timeline.groups),
        notes=notes,
    )
    if not result.measured:
        too_few = f"It takes {MIN_GROUPS} prompts in earlier steps, and {MIN_GROUPS} in later ones."
        return replace(result, notes=[f"There are too few rollouts to tell what changed. {too_few}", *notes])
    habits, parts = Habits(table, rewards, timeline), named_rewards(table)
    trends = {name: timeline.trend(parts[name].to_numpy(float)) for name in parts}
    total = {total_name: timeline.trend(rewards.total)} if "reward" in table and len(trends) != 1 else {}
    diversity = timeline.trend(diversity_within(table["answer"].tolist(), Groups(compared_together(table))))
    fall = -float(diversity.change)
    return replace(
        result,
        steps=timeline.steps,
        habits=[*habits.paid(), *habits.moved()],
        rewards=total | trends,
        trade_off=_trade_off(trends, parts, rewards),
        no_variance_trend=None if tied is None else timeline.trend(tied),
        diversity=diversity,
        diversity_collapsed=fall >= MIN_COLLAPSE * float(diversity.start) > 0 and diversity.change.p_value < ALPHA,
    )


def _tied(table: pd.DataFrame, total: np.ndarray) -> np.ndarray:
    """For each rollout, whether its group's rewards are all equal. NaN for a group with fewer than two."""
    within = pd.Series(total).groupby(prompt_groups(table))
    spread = (within.transform("max") - within.transform("min")).to_numpy()
    return np.where(within.transform("count") > 1, spread < 1e-9, np.nan)


def _trade_off(trends: dict[str, Trend], parts: pd.DataFrame, rewards: RewardTerms) -> TradeOff | None:
    """A reward of weight zero counts among the falling: it is often the true measure, logged to be watched."""
    sure = significant({name: trend.change for name, trend in trends.items()})
    gains = {
        name: float(trend.change) * (-1 if rewards.weights.get(name, 0) < 0 else 1)
        for name, trend in trends.items()
        if name in sure and abs(float(trend.change)) >= _MIN_REWARD_SHIFT * parts[name].std()
    }
    rising = [name for name, gain in gains.items() if gain > 0 and name in rewards.terms]
    falling = [name for name, gain in gains.items() if gain < 0]
    return TradeOff(rising, falling) if rising and falling else None
