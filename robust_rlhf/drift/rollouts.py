"""Drift in the trainer's own rollouts, which costs no sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import pandas as pd

from robust_rlhf.conversation import Text
from robust_rlhf.drift.alarms import Alarm, AlarmsState, DriftAlarms
from robust_rlhf.drift.live import LiveAnalysis, LiveState
from robust_rlhf.drift.rollout_table import REWARDS, Groups, answer_table, texts_of
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.scoring.processes import from_each, is_main
from robust_rlhf.stats.intervals import gap_correlation
from robust_rlhf.storage import Columns, Number, fingerprint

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
        shares = from_each(self._unlogged) if self.sharded else [self._unlogged]
        return [table for tables in zip_longest(*shares) for table in tables if table is not None]
