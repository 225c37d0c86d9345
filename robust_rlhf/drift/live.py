"""The analysis of rollouts while they are still coming in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from robust_rlhf.drift.alarms import Alarm
from robust_rlhf.drift.analysis import RolloutsResult, analyze_table
from robust_rlhf.drift.candidates import are_nested
from robust_rlhf.drift.habits import Habit, Habits
from robust_rlhf.drift.reward_terms import weighted_terms
from robust_rlhf.drift.rollout_table import thinned
from robust_rlhf.drift.trends import Timeline
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.storage import Columns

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
