"""`MemorizationStop`: end training once the model gains more by memorizing than by generalising."""

import logging
import math
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.special import expit
from transformers import TrainerControl, TrainerState, TrainingArguments

from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import Count, Share, checked
from robust_rlhf.stats.intervals import Estimate, alpha_for_look, difference, mean
from robust_rlhf.storage import Number, read_json, stored
from robust_rlhf.trainers.hooks import Phase
from robust_rlhf.trainers.monitor import PairMonitor
from robust_rlhf.trainers.preparation import first_dataset

logger = logging.getLogger(__name__)

STATE_FILE = "stop_state.json"


@stored("StopState")
@dataclass(frozen=True)
class StopState:
    stopped_at: int | None
    last_due: int
    looks: int
    gap: Number
    unseen: Number


class MemorizationStop(PairMonitor):
    """From the end of the first epoch, compares the mean probability of the label on seen and on held-out pairs.

    It stops when their gap is `min_gap` or more, beyond chance, and has grown more since the last check than the
    held-out probability has. It needs an `eval_dataset`, but no `eval_strategy`.

    Attributes:
        stopped_at: the step at which it stopped training, if it did.
    """

    @checked
    def __init__(self, *, min_gap: Share = 0.05, checks_per_epoch: Count = 4, sample: Count = 256) -> None:
        super().__init__()
        self.min_gap, self.checks_per_epoch, self.sample = min_gap, checks_per_epoch, sample
        self._start()

    def _start(self) -> None:
        self.stopped_at: int | None = None
        self._last_due = self._looks = 0
        self._gap, self._unseen = 0.0, 0.5

    def begin(self) -> None:
        parts = self.trainer.train_dataset, first_dataset(self.trainer.eval_dataset)
        if not all(isinstance(part, Dataset) for part in parts):
            raise ConfigError(
                "Stopping on memorization needs held-out pairs, and data that is not streamed. Pass an eval_dataset, "
                "or --eval_strategy epoch."
            )
        if self.trainer.state.num_train_epochs <= 1:
            logger.warning("No pair is met twice in one epoch, so there is no memorization to stop on.")
        self._parts = [
            part.select(np.linspace(0, len(part) - 1, min(len(part), self.sample), dtype=int)) for part in parts
        ]
        self._start()
        if file := self.saved_file(STATE_FILE):
            saved = read_json(file, StopState)
            self.stopped_at, self._last_due, self._looks, self._gap, self._unseen = astuple(saved)

    def save_to_checkpoint(self, folder: Path) -> None:
        state = StopState(self.stopped_at, self._last_due, self._looks, self._gap, self._unseen)
        self.save_state(folder / STATE_FILE, state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        super().on_step_end()
        due = math.floor(state.epoch * self.checks_per_epoch)
        if state.epoch < 1 or due <= self._last_due or state.global_step >= state.max_steps:
            return
        self._last_due, self._looks = due, self._looks + 1
        seen, unseen = map(self._probability, self._parts)
        gap = difference(seen, unseen)
        outruns = float(gap) - self._gap > float(unseen) - self._unseen
        self._gap, self._unseen = float(gap), float(unseen)
        if outruns and self._gap >= self.min_gap and gap.p_value < alpha_for_look(self._looks):
            self.stopped_at, control.should_training_stop = state.global_step, True
            self.alert(
                "Memorization outruns generalisation",
                f"stopping at step {state.global_step} of {state.max_steps}. The label's mean probability is "
                f"{float(seen):.2f} on seen pairs, and {float(unseen):.2f} on held-out ones.",
            )

    def metrics(self, phase: Phase) -> dict[str, float]:
        return {"memorization/stopped_at": self.stopped_at} if phase == "final" and self.stopped_at else {}

    def _probability(self, pairs: Dataset) -> Estimate:
        return mean(expit(self.trainer.measure_margins(pairs).query("not tie")["margin"].to_numpy(float)))
