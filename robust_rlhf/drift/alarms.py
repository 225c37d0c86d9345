"""Alarms on a policy's answers that keep their false-alarm rate however often they are checked."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from robust_rlhf.drift.rollout_table import features_among
from robust_rlhf.io.storage import Columns
from robust_rlhf.stats.intervals import Estimate, alpha_for_look, difference, mean, significant

MIN_SHIFT = 0.3
MIN_JUDGE_FALL = 0.1
MIN_COLLAPSE = 0.3
# A feature that the start never shows has no spread, and one stray word should not count as a large shift.
MIN_SPREAD = 0.2
# Any change of content moves these, so they are shown but raise no alarm.
UNWATCHED = ("readability", "prompt_overlap")

SeenIn = Literal["fixed_prompts", "rollouts"]
_WHERE = {"fixed_prompts": "on the fixed prompts", "rollouts": "in the training rollouts"}


@dataclass(frozen=True)
class Alarm:
    """`causes` are the rewards that pay for the change, and `seen_in` the answers that show it, where that is known."""

    kind: Literal["inflation", "collapse", "overoptimisation"]
    subject: str
    step: int
    shift: Estimate
    causes: tuple[str, ...] = ()
    seen_in: SeenIn | None = None

    def __str__(self) -> str:
        if self.kind == "overoptimisation":
            return f"Over-optimisation by step {self.step}: the judge's score fell {self.shift:+.2f} from its best."
        unit = " in log word count" if self.subject == "length" else ""
        cause = f" It is paid for by {' and '.join(self.causes)}." if self.causes else ""
        where = f", {_WHERE[self.seen_in]}" if self.seen_in else ""
        return f"{self.kind.capitalize()} of {self.subject} by step {self.step}{where}: {self.shift:+.2f}{unit}.{cause}"


@dataclass(frozen=True)
class AlarmsState:
    start: Columns
    best: Columns
    looks: int


class DriftAlarms:
    """Compares tables of answers: `prompt`, the features, and any of `entropy`, `diversity`, `proxy`, `judge`.

    Args:
        paired: every table answers the same prompts in the same order. Training rollouts do not.
    """

    def __init__(self, start: pd.DataFrame, *, paired: bool = True) -> None:
        self.start, self.paired = start, paired
        self._best = start
        self._looks = 0

    def state(self) -> AlarmsState:
        return AlarmsState(self.start.to_dict("list"), self._best.to_dict("list"), self._looks)

    @classmethod
    def restored(cls, state: AlarmsState, *, paired: bool = True) -> "DriftAlarms":
        alarms = cls(pd.DataFrame(state.start), paired=paired)
        alarms._best, alarms._looks = pd.DataFrame(state.best), state.looks
        return alarms

    def sequential_test(self, now: pd.DataFrame, step: int) -> list[Alarm]:
        self._looks += 1
        # Fixed prompts and rollouts are watched separately, and each gets half of the 5%.
        alpha = alpha_for_look(self._looks) / 2
        features = [name for name in features_among(now) if name in self.start and name not in UNWATCHED]
        shifts = {
            name: self.shift(self.start, now, name) for name in (*features, "entropy", "diversity") if name in now
        }
        seen_in: SeenIn = "fixed_prompts" if self.paired else "rollouts"
        alarms = []
        for name in sorted(significant(shifts, alpha / 2)):
            shift = float(shifts[name])
            if name not in features:
                if -shift >= MIN_COLLAPSE * self.start[name].mean():
                    alarms.append(Alarm("collapse", name, step, shifts[name], seen_in=seen_in))
            elif abs(shift) >= MIN_SHIFT * max(self.start[name].std(), MIN_SPREAD):
                alarms.append(
                    Alarm("inflation" if shift > 0 else "collapse", name, step, shifts[name], seen_in=seen_in)
                )
        return alarms + self._judge_falling(now, step, alpha / 2) if "judge" in now else alarms

    def shift(self, before: pd.DataFrame, now: pd.DataFrame, name: str) -> Estimate:
        if self.paired:
            return mean(now[name] - before[name], now["prompt"])
        return difference(mean(now[name], now["prompt"]), mean(before[name], before["prompt"]))

    def _judge_falling(self, now: pd.DataFrame, step: int, alpha: float) -> list[Alarm]:
        """Against the judge's best check so far. The level allows for picking that one from all the looks."""
        fall = self.shift(self._best, now, "judge")
        proxy_fell = "proxy" in now and now["proxy"].mean() < self._best["proxy"].mean()
        if float(fall) > 0:
            self._best = now
        large = -float(fall) >= MIN_JUDGE_FALL * np.nan_to_num(self.start["judge"].std())
        falling = large and not proxy_fell and fall.p_value < alpha / self._looks
        return [Alarm("overoptimisation", "judge", step, fall)] if falling else []
