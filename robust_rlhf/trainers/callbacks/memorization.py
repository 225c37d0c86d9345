"""Callbacks that measure how much better the model does on pairs it has seen, and stop when that takes over."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset
from scipy.special import expit
from transformers import TrainerControl, TrainerState, TrainingArguments

from robust_rlhf.data.splits import pair_key
from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import Count, Share, checked
from robust_rlhf.io.storage import Number, read_json, stored
from robust_rlhf.memorization.scores import HISTORY_FILE, WITNESSES, PairHistory
from robust_rlhf.scoring.notes import Origin
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import Estimate, alpha_for_look, difference, mean
from robust_rlhf.trainers.arguments import tokenizer_of
from robust_rlhf.trainers.callbacks.monitor import PairMonitor
from robust_rlhf.trainers.hooks import Phase
from robust_rlhf.trainers.preparation import as_written, first_dataset, sample_rows
from robust_rlhf.trainers.trl_private import best_step

logger = logging.getLogger(__name__)

WINDOWS_FILE = "memorization_state.json"
_FEWEST_FINAL_PAIRS = 128


def final_pairs(visits: int) -> int:
    """Scoring a pair costs under half as much as training on it, so one in 50 adds under 1% to a run."""
    return max(_FEWEST_FINAL_PAIRS, visits // 50)


@stored("MemorizationWindows")
@dataclass(frozen=True)
class MemorizationWindows:
    """The latest margins, on which the logged figures rest."""

    seen: list[Number]
    unseen: list[Number]
    forgot: list[bool]


class MemorizationCallback(PairMonitor):
    """A callback that records every pair's margin from the training forward pass, in `memorization.parquet`.

    Args:
        window: how many of the latest seen and unseen pairs the logged gap compares.
        final_pass: score seen and held-out pairs once more after training.
        final_sample: how many seen pairs that pass scores, spread evenly over the order in which they were met. -1 is
            all, which costs about a third of an epoch. The default is one for every 50 visits, and 128 or more.
        seen_sample: how many seen pairs to score again at each evaluation, to set beside the held-out ones.

    Examples:
        ```python
        callback = MemorizationCallback(final_sample=1000)
        trainer = RobustRewardTrainer(model, args, train_dataset=pairs, callbacks=[callback])
        ```
    """

    final_sampling_error = 0.0

    def __init__(
        self, *, window: int = 512, final_pass: bool = True, seen_sample: int = 128, final_sample: int | None = None
    ) -> None:
        super().__init__()
        if final_sample is not None and final_sample < -1:
            raise ConfigError(f"The final pass scores 0 pairs or more, or -1 for all, not {final_sample}.")
        self.final_sample = final_sample
        self.window, self.final_pass, self.seen_sample = window, final_pass, seen_sample
        self._start()

    def table(self) -> pd.DataFrame:
        return self.history.table()

    @property
    def final_held_out(self) -> Dataset | None:
        """The held-out pairs of the final pass."""
        data = first_dataset(self.trainer.eval_dataset)
        return data.take(min(len(data), self.window)) if isinstance(data, Dataset) else None

    def begin(self) -> None:
        self._start()
        if not self._can_rescore:
            logger.warning("The data is streamed, so seen pairs are not scored again at evaluations or after training.")
        if saved := self.saved_file(HISTORY_FILE):
            self.history = PairHistory.load(saved)
        if saved := self.saved_file(WINDOWS_FILE):
            windows = read_json(saved, MemorizationWindows)
            self._seen.extend(windows.seen)
            self._unseen.extend(windows.unseen)
            self._forgot.extend(windows.forgot)

    def save_to_checkpoint(self, folder: Path) -> None:
        self.absorb()
        self._save(folder)
        windows = MemorizationWindows(*(np.array(w).tolist() for w in (self._seen, self._unseen, self._forgot)))
        self.save_state(folder / WINDOWS_FILE, windows)

    def absorb(self) -> None:
        visits = self.collect(training=True)
        before, margins = self.history.record(visits)[~visits["tie"]], _decided(visits)
        self._unseen.extend(margins[np.isnan(before)])
        self._seen.extend(margins[~np.isnan(before)])
        self._forgot.extend(margins[before > 0] <= 0)

    def metrics(self, phase: Phase) -> dict[str, float]:
        self.absorb()
        if phase == "train":
            values = _gap(self._seen, self._unseen)
            values |= {"forgetting": _mean(self._forgot), "cumulative_loss": self.history.mean_cumulative_loss}
        elif phase == "eval":
            held_out = self.collect(training=False)
            if self.trainer.is_in_train:
                self._evaluated.setdefault(self.trainer.state.global_step, pd.DataFrame(held_out).head(self.window))
            self._unseen.clear()
            self._unseen.extend(_decided(held_out))
            values = _gap(_decided(self._rescore(self.seen_sample)), _decided(held_out))
        else:
            values = {f"final_{name}": value for name, value in self._final_pass().items()}
        return {f"memorization/{name}": value for name, value in values.items()}

    def _final_pass(self) -> dict[str, float]:
        if (step := best_step(self.trainer)) is not None:
            # The model that is kept has not seen what came after its checkpoint.
            self.history.rewind(step)
        default = final_pairs(self.history.visits)
        count = {None: default, -1: len(self.history)}.get(self.final_sample, self.final_sample or 0)
        seen = self._rescore(count if self.final_pass else 0)
        self.history.record_final(seen["pair_id"], seen["margin"])
        if len(won := wins(_decided(seen))):
            self.final_sampling_error = float(np.sqrt(won.var() / len(won) * (1 - len(seen) / len(self.history))))
        self._save(Path(self.trainer.args.output_dir))
        if not (self.final_pass and self._can_rescore and (data := self.final_held_out)):
            return _gap(_decided(seen), [])
        # First-sight margins would be an earlier, weaker model's. An evaluation of this very model will do.
        held_out = self._evaluated.get(step or self.trainer.state.global_step)
        if held_out is None or held_out["pair_id"].tolist() != data["pair_id"][:]:
            held_out = self.trainer.measure_margins(data)
        return _gap(_decided(seen), _decided(held_out))

    def _start(self) -> None:
        self.history = PairHistory()
        self._evaluated: dict[int, pd.DataFrame] = {}
        self._seen: deque[float] = deque(maxlen=self.window)
        self._unseen: deque[float] = deque(maxlen=self.window)
        self._forgot: deque[bool] = deque(maxlen=self.window)

    @property
    def _can_rescore(self) -> bool:
        return isinstance(self.trainer.train_dataset, Dataset)

    def _rescore(self, count: int) -> pd.DataFrame:
        """The present margins of up to `count` seen pairs, spread evenly over the order in which they were met."""
        if not (self._can_rescore and count and len(self.history)):
            return pd.DataFrame({"pair_id": [], "tie": np.array([], bool), "margin": []})
        met, data = list(self.history), self.trainer.train_dataset
        wanted = {met[i] for i in np.linspace(0, len(met) - 1, min(count, len(met))).round().astype(int)}
        rows = [row for row, pair_id in enumerate(data["pair_id"][:]) if pair_id in wanted]
        return self.trainer.measure_margins(data.select(rows))

    def _save(self, folder: Path) -> None:
        if self.trainer.args.should_save and len(self.history):
            rows = sample_rows(self.trainer.train_dataset, WITNESSES) if self._can_rescore else []
            written = (as_written(row, tokenizer_of(self.trainer)) for row in rows if "chosen" in row)
            self.history.witnesses = [(row["pair_id"], pair_key(row)) for row in written]
            self.history.save(folder / HISTORY_FILE, asdict(Origin.of(self.trainer.model, tokenizer_of(self.trainer))))


def _decided(pairs: Any) -> np.ndarray:
    return np.asarray(pairs["margin"], float)[~np.asarray(pairs["tie"], bool)]


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else np.nan


def _gap(seen: Iterable[float], unseen: Iterable[float]) -> dict[str, float]:
    seen, unseen = np.fromiter(seen, float), np.fromiter(unseen, float)
    return {
        "seen_accuracy": _mean(wins(seen)),
        "unseen_accuracy": _mean(wins(unseen)),
        "gap": _mean(wins(seen)) - _mean(wins(unseen)),
        "probability_gap": _mean(expit(seen)) - _mean(expit(unseen)),
    }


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
