"""`MemorizationCallback`: how much better the model does on pairs it has seen."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset
from scipy.special import expit

from robust_rlhf.data.splits import pair_key
from robust_rlhf.errors import ConfigError
from robust_rlhf.memorization.history import HISTORY_FILE, WITNESSES, PairHistory
from robust_rlhf.scoring.checkpoint_metadata import Origin
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.storage import Number, read_json, stored
from robust_rlhf.trainers.arguments import tokenizer_of
from robust_rlhf.trainers.hooks import Phase
from robust_rlhf.trainers.monitor import PairMonitor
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
