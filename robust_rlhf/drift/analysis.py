"""`analyze_rollouts`: what a policy learned to do in training, and which reward taught it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from robust_rlhf.drift.alarms import MIN_COLLAPSE, UNWATCHED
from robust_rlhf.drift.habits import Habit, Habits
from robust_rlhf.drift.logs import LogReader, LogReport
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
from robust_rlhf.features.surface import REASONING_LENGTH, FeatureSet, GivenFeatures, measure
from robust_rlhf.io.storage import stored
from robust_rlhf.stats.intervals import ALPHA, MIN_GROUPS, Estimate, share, significant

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
