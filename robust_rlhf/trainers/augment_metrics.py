"""Loss and accuracy for each source of pairs."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from robust_rlhf.memorization.history import pair_losses
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.trainers.collator import PairRows
from robust_rlhf.trainers.monitor import Monitor, Phase
from robust_rlhf.trainers.pair_metrics import fetched


class SourceMetrics(Monitor):
    """`skipped` counts the pairs that were due since the last log, and were too long or could not be made."""

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()
        self._batches: list[tuple[list[str | None], list[bool], Tensor]] = []
        self._sums = pd.DataFrame()

    def observe(self, pairs: PairRows, margins: Tensor) -> None:
        sources = ["original"] * pairs.originals + [row["source"] for row in pairs.rows[pairs.originals :]]
        self._batches.append((sources, [bool(row.get("tie")) for row in pairs.rows], margins.detach()))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if len(self._batches) >= 100:
            self._add_up()

    def metrics(self, phase: Phase) -> dict[str, float]:
        if phase != "train":
            return {}
        self._add_up()
        parts = gather_object([(self._sums, self.skipped)])
        self._sums, self.skipped = pd.DataFrame(), Counter()
        skipped = sum((counts for _, counts in parts), Counter[str]())
        values = {f"augment/{source}/skipped": float(count) for source, count in skipped.items()}
        for source, sums in pd.concat([sums for sums, _ in parts]).groupby(level=0).sum().iterrows():
            found = {"pairs": sums["pairs"], "loss": sums["loss"] / sums["pairs"]}
            if sums["ties"] < sums["pairs"]:
                found["accuracy"] = sums["wins"] / (sums["pairs"] - sums["ties"])
            if sums["ties"]:
                found["tie_gap"] = sums["gap"] / sums["ties"]
            values |= {f"augment/{source}/{name}": value for name, value in found.items()}
        return values

    def _add_up(self) -> None:
        batches, self._batches = self._batches, []
        ties = np.array([tie for _, flags, _ in batches for tie in flags], dtype=bool)
        margins = np.array(fetched([values for _, _, values in batches]))
        table = pd.DataFrame(
            {
                "pairs": 1.0,
                "ties": ties * 1.0,
                "loss": pair_losses(margins, ties),
                "wins": wins(margins) * ~ties,
                "gap": np.abs(margins) * ties,
            },
            index=[source for sources, _, _ in batches for source in sources],
        )
        self._sums = self._sums.add(table.groupby(level=0).sum(), fill_value=0)
