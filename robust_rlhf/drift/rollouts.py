"""Drift in the trainer's own rollouts, which costs no sampling."""

from collections.abc import Sequence

import pandas as pd

from robust_rlhf.conversation import Text
from robust_rlhf.drift.alarms import Alarm, DriftAlarms
from robust_rlhf.drift.meter import answer_table
from robust_rlhf.features.surface import feature_names
from robust_rlhf.stats.intervals import gap_correlation
from robust_rlhf.storage import fingerprint

BLOCK = 128


class RolloutWatch:
    """Compares each block of rollouts with the first block."""

    def __init__(self) -> None:
        self._unlogged: list[pd.DataFrame] = []
        self._block: list[pd.DataFrame] = []
        self._alarms: DriftAlarms | None = None

    def add(self, prompts: Sequence[Text], answers: Sequence[str], rewards: Sequence[float]) -> None:
        self._unlogged.append(
            answer_table(prompts, answers).assign(prompt=[fingerprint(p) for p in prompts], reward=rewards)
        )

    def report(self, step: int) -> tuple[dict[str, float], list[Alarm]]:
        """Means over the rollouts since the last report, and alarms if a block is complete."""
        if not self._unlogged:
            return {}, []
        recent, self._unlogged = pd.concat(self._unlogged, ignore_index=True), []
        values = recent[["words", "reward", *feature_names()]].mean().to_dict()
        scored = recent[["prompt", "reward", "length"]].dropna()
        # Within a prompt where there are several answers to one, as in GRPO. PPO has one each.
        groups = scored["prompt"] if scored["prompt"].duplicated().mean() >= 0.5 else pd.Series(0, scored.index)
        centred = scored[["reward", "length"]] - scored.groupby(groups)[["reward", "length"]].transform("mean")
        values["reward_length_correlation"] = float(gap_correlation(centred["reward"], centred["length"]))
        self._block.append(recent)
        if sum(map(len, self._block)) < BLOCK:
            return values, []
        block, self._block = pd.concat(self._block, ignore_index=True), []
        if self._alarms is None:
            self._alarms = DriftAlarms(block, paired=False)
            return values, []
        return values, self._alarms.look(block, step)
