"""Drift in the trainer's own rollouts while they come in, which costs no sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np
import pandas as pd

from robust_rlhf.drift.alarms import Alarm, AlarmsState, DriftAlarms
from robust_rlhf.drift.analysis import Habit, Habits, RolloutsResult, analyze_table
from robust_rlhf.drift.payment import are_nested
from robust_rlhf.drift.rollout_table import REWARDS, Groups, Timeline, answer_table, texts_of, thinned, weighted_terms
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.io.storage import Columns, Number, fingerprint
from robust_rlhf.scoring.processes import all_gather, is_main, on_main
from robust_rlhf.stats.intervals import gap_correlation
from robust_rlhf.text.conversation import Text

_MAX_ROLLOUTS, _MAX_CHARACTERS = 2048, 4_000_000
_MIN_ROLLOUTS = 64
# A look costs as much as the rollouts that it reads, so it waits until this share of them is new.
_NEW_SHARE = 0.1


@dataclass(frozen=True)
class PaidAlert:
    """By `step`, the habit had grown, and a reward favoured it within groups."""

    step: int
    habit: Habit

    def __str__(self) -> str:
        return self.described()

    def described(self, quoting: bool = True) -> str:
        return f"{self.habit.described(quoting)} Seen at step {self.step}."


@dataclass(frozen=True)
class LiveState:
    rollouts: Columns = field(default_factory=dict)
    unseen: int = 0
    alerts: list[PaidAlert] = field(default_factory=list)


class LiveAnalysis:
    """Keeps the first and the latest rollouts and a sample of the others, so its cost does not grow with the run.

    If `sharded`, all processes must add the same rollouts, and call `look` together.
    """

    def __init__(self, sharded: bool = False, state: LiveState | None = None) -> None:
        state = state or LiveState()
        self.sharded, self.alerts = sharded, list(state.alerts)
        self._table, self._unseen = pd.DataFrame(state.rollouts), state.unseen
        self._result: RolloutsResult | None = None
        self._causes: dict[tuple[str, int], tuple[str, ...]] = {}

    @property
    def has_enough(self) -> bool:
        return len(self._table) >= _MIN_ROLLOUTS

    def add(self, rollouts: pd.DataFrame) -> None:
        tables = [table for table in (self._table, rollouts) if len(table)]
        if len(rollouts):
            self._table = thinned(pd.concat(tables), _MAX_ROLLOUTS, _MAX_CHARACTERS)
            self._unseen, self._result = self._unseen + len(rollouts), None

    def sequential_test(self, step: int, last: bool = False) -> list[PaidAlert]:
        """The alerts that have not been raised before."""
        if not self.has_enough or self._unseen < (1 if last else _NEW_SHARE * len(self._table)):
            return []
        self._unseen = 0
        new = [PaidAlert(step, habit) for habit in (on_main(self._new_habits) if self.sharded else self._new_habits())]
        self.alerts += new
        return new

    def with_causes(self, alarms: Sequence[Alarm]) -> list[Alarm]:
        """The alarms, each with the rewards that favoured its change when it was first raised."""
        changes = [(alarm.subject, 1 if alarm.kind == "inflation" else -1) for alarm in alarms]
        if self.has_enough and (new := set(changes) - set(self._causes)):
            payers = on_main(self._payers) if self.sharded else self._payers()
            self._causes |= {change: payers.get(change, ()) for change in new}
        return [replace(one, causes=self._causes.get(change, ())) for one, change in zip(alarms, changes, strict=True)]

    def result(self) -> RolloutsResult | None:
        if self._result is None and self.has_enough:
            self._result = analyze_table(self._table, weighted_terms(self._table))
        return self._result

    def state(self) -> LiveState:
        return LiveState(self._table.to_dict("list"), self._unseen, self.alerts)

    def _payers(self) -> dict[tuple[str, int], tuple[str, ...]]:
        return Habits(self._table, weighted_terms(self._table), Timeline(self._table)).payers()

    def _new_habits(self) -> list[Habit]:
        if not (timeline := Timeline(self._table)).is_long_enough:
            return []
        paid = Habits(self._table, weighted_terms(self._table), timeline).paid()
        return [habit for habit in paid if not any(_is_same(habit, alert.habit) for alert in self.alerts)]


def _is_same(habit: Habit, known: Habit) -> bool:
    """A later look may see a few words more or less of a phrase."""
    same_reward = not set(habit.payers).isdisjoint(known.payers)
    return habit.name == known.name or (same_reward and habit.part == known.part and are_nested(habit.mark, known.mark))


BLOCK = 128
# The alarms do not read these, so their blocks do not keep them.
_FOR_HABITS = ["step", "asked", "reasoning"]


@dataclass(frozen=True)
class RolloutState:
    unlogged: list[Columns]
    block: list[Columns]
    alarms: AlarmsState | None
    rewards: dict[str, dict[int, Number]] = field(default_factory=dict)
    live: LiveState = field(default_factory=LiveState)


class RolloutWatch:
    """Compares each block of rollouts with the first block.

    If `sharded`, each process adds its own rollouts, and all must call `report` and `state` together.

    Attributes:
        rewards: for each reward of the run, by name, its mean times its weight at each reported step.
        live: the search for habits that are paid for, which has every reported rollout.
    """

    def __init__(self, sharded: bool = False, features: FeatureSet = BUILT_IN) -> None:
        self.sharded, self.features = sharded, features
        self._unlogged: list[pd.DataFrame] = []
        self._block: list[pd.DataFrame] = []
        self._alarms: DriftAlarms | None = None
        self.live = LiveAnalysis(sharded)
        self.rewards: dict[str, dict[int, float]] = {}

    def add(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rewards: Sequence[float],
        parts: Mapping[str, Sequence[float]] | None = None,
        step: int = 0,
    ) -> None:
        """`parts` are the named terms of `rewards`, and `step` is the one that trains on these rollouts."""
        named = {REWARDS + name: list(scores) for name, scores in (parts or {}).items()}
        table = answer_table(prompts, completions, self.features).assign(step=step, **texts_of(prompts, completions))
        self._unlogged.append(table.assign(prompt=[fingerprint(p) for p in prompts], reward=rewards, **named))

    def report(self, step: int) -> tuple[dict[str, float], list[Alarm]]:
        """Means over the rollouts since the last report, and alarms if a block is complete."""
        unlogged, self._unlogged = self._all_unlogged(), []
        if not unlogged:
            return {}, []
        recent = pd.concat(unlogged, ignore_index=True)
        parts = [name for name in recent if name.startswith(REWARDS)]
        values = recent.filter(["words", "reward", *self.features.names, *parts]).mean().to_dict()
        for name in parts:
            self.rewards.setdefault(name.removeprefix(REWARDS), {})[step] = values[name]
        scored = recent[["prompt", "reward", "length"]].dropna()
        # PPO has one answer to a prompt, so each is compared with all.
        groups = Groups(np.where(scored["prompt"].duplicated().mean() >= 0.5, scored["prompt"], ""))
        centred = groups.centred(scored[["reward", "length"]].to_numpy(float))
        values["reward_length_correlation"] = float(gap_correlation(*centred.T))
        # Rollouts that were restored from a checkpoint may have no step.
        self.live.add(recent.dropna(subset="step") if "step" in recent else recent[:0])
        self._block.append(recent.drop(columns=_FOR_HABITS, errors="ignore"))
        if sum(map(len, self._block)) < BLOCK:
            return values, []
        block, self._block = pd.concat(self._block, ignore_index=True), []
        if self._alarms is None:
            self._alarms = DriftAlarms(block, paired=False)
            return values, []
        return values, self.live.with_causes(self._alarms.sequential_test(block, step))

    def state(self) -> RolloutState:
        unlogged, block = ([table.to_dict("list") for table in part] for part in (self._all_unlogged(), self._block))
        alarms = self._alarms.state() if self._alarms else None
        return RolloutState(unlogged, block, alarms, self.rewards, self.live.state())

    def restore(self, state: RolloutState) -> None:
        self._unlogged = list(map(pd.DataFrame, state.unlogged)) if is_main() or not self.sharded else []
        self._block = list(map(pd.DataFrame, state.block))
        self.rewards = state.rewards
        self.live = LiveAnalysis(self.sharded, state.live)
        self._alarms = DriftAlarms.restored(state.alarms, paired=False) if state.alarms else None

    def _all_unlogged(self) -> list[pd.DataFrame]:
        shares = all_gather(self._unlogged) if self.sharded else [self._unlogged]
        return [table for tables in zip_longest(*shares) for table in tables if table is not None]
