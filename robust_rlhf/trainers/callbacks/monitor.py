"""What our callbacks share, and the one that is always on: metrics over all the pairs since the last log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import wandb
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, TrainerCallback

from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import ProperShare, checked
from robust_rlhf.io.storage import write_json
from robust_rlhf.memorization.scores import pair_losses
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.trainers.collator import FILLER, PairRows
from robust_rlhf.trainers.hooks import Phase, hooks_of

logger = logging.getLogger(__name__)

MARGIN = "pair margin"
# Bounds what waits for a log, however rarely the trainer logs.
_MAX_WAITING_STEPS = 100


class Monitor(TrainerCallback):
    """A callback whose metrics join the trainer's next log, so that every tracker has them on its step axis.

    Every process calls each of its methods.
    """

    how_to_attach: ClassVar[str]
    trainer: Trainer = None

    def attach(self, trainer: Trainer) -> Self:
        if self.trainer is None:
            hooks = hooks_of(trainer)
            self.prepare(trainer)
            self.trainer = trainer
            hooks.attached.append(self)
            if self not in trainer.callback_handler.callbacks:
                trainer.add_callback(self)
        elif self.trainer is not trainer:
            raise ConfigError(f"This {type(self).__name__} already watches another trainer. Make a new one.")
        return self

    def prepare(self, trainer: Trainer) -> None:
        """Called once, on attaching. It refuses a trainer that will not do."""

    def begin(self) -> None:
        """Called when a training starts or resumes."""

    def metrics(self, phase: Phase) -> dict[str, float]:
        """What could not be measured is NaN, and is not logged."""
        return {}

    def observe_rollouts(self, *rollouts: Any, **details: Any) -> None:
        """This process's rollouts in PPO, GRPO or RLOO."""

    def save_to_checkpoint(self, folder: Path) -> None:
        """Called before the checkpoint in `folder` counts as whole."""

    def before_loading_best_model(self) -> None:
        """The last sight of the last step's weights. The final log is of the best model."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer is None:
            raise ConfigError(f"{type(self).__name__} {self.how_to_attach}")
        self.begin()

    def save_state(self, file: Path, state: Any) -> None:
        if self.trainer.args.should_save:
            write_json(file, state)

    def saved_file(self, name: str) -> Path | None:
        """A file of the checkpoint that training has resumed from. None in a fresh run, or with a warning."""
        checkpoint = hooks_of(self.trainer).checkpoints.resumed_from
        if checkpoint and not (checkpoint / name).exists():
            logger.warning("%s is missing, so what it held starts anew from here.", checkpoint / name)
            return None
        return checkpoint and checkpoint / name

    def alert(self, title: str, text: str) -> None:
        if not self.trainer.is_world_process_zero():
            return
        logger.warning("%s: %s", title, text)
        if wandb.run is not None:
            wandb.run.alert(title=title[:64], text=text, level="WARN", wait_duration=0)


def attach_monitors(trainer: Trainer) -> None:
    """Hook into one of our trainers, and attach the callbacks that it was given."""
    hooks_of(trainer)
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, Monitor):
            callback.attach(trainer)


class TimeShare:
    """Keeps optional measuring within a share of the time since `start`."""

    @checked
    def __init__(self, share: ProperShare) -> None:
        self.share = share
        self.start()

    def start(self) -> None:
        self._started, self._spent, self._last = time.monotonic(), 0.0, 0.0

    def allows_more(self) -> bool:
        """Whether another measurement, as long as the last, would still fit."""
        return self._spent + self._last <= self.share * (time.monotonic() - self._started + self._last)

    @contextmanager
    def spending(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._last = time.monotonic() - began
        self._spent += self._last


@dataclass(frozen=True)
class ScoredBatch:
    """A forward pass. Its values stay on the device until a log, since fetching one waits for all the queued work.

    Attributes:
        unrepeated: how many of the first rows are neither injected nor accelerate's filling of a last batch.
        on_device: a value for each pair, by TRL's name for its mean. The margin is under `MARGIN`.
        means: what TRL has noted of the batch.
        tokens: for TRL's means over tokens, how many each pair gave.
    """

    pairs: PairRows
    step: int
    unrepeated: int
    on_device: Mapping[str, Tensor]
    means: dict[str, float]
    tokens: Mapping[str, Tensor]

    @cached_property
    def per_pair(self) -> dict[str, np.ndarray]:
        return {name: np.array(values.tolist()) for name, values in self.on_device.items()}


class PairMonitor(Monitor):
    """A monitor of per-pair margins, which our pair trainers hand it from their own forward pass."""

    how_to_attach = (
        "needs each pair's margin, which stock trainers do not give out. Change RewardTrainer to "
        "RobustRewardTrainer, or DPOTrainer to RobustDPOTrainer: they take the same arguments."
    )

    def __init__(self) -> None:
        self._waiting: dict[bool, list[ScoredBatch]] = {True: [], False: []}

    def attach(self, trainer: Trainer) -> Self:
        if not hasattr(trainer, "measure_margins"):
            raise ConfigError(f"{type(self).__name__} {self.how_to_attach}")
        return super().attach(trainer)

    def observe(self, batch: ScoredBatch, training: bool) -> None:
        self._waiting[training].append(batch)

    def take(self, training: bool) -> list[ScoredBatch]:
        waiting, self._waiting[training] = self._waiting[training], []
        return waiting

    def absorb(self) -> None:
        """Take in the training pairs that are waiting."""
        self.take(training=True)

    def describe(self, rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Further columns for `collect`, computed on the process that holds the rows."""
        return {}

    def collect(self, training: bool) -> dict[str, np.ndarray]:
        """All processes' waiting pairs, by step: `pair_id`, `tie`, `step`, `margin` and `describe`'s columns."""
        batches = [batch for batch in self.take(training) if MARGIN in batch.on_device]
        met = [(turn, batch, row) for turn, batch in enumerate(batches) for row in range(batch.unrepeated)]
        rows = [batch.pairs.rows[row] for _, batch, row in met]
        own = self.describe(rows) | {
            "pair_id": np.array([row["pair_id"] for row in rows], object),
            "tie": np.array([bool(row.get("tie")) for row in rows], bool),
            "step": np.array([batch.step for _, batch, _ in met], int),
            "margin": np.array([batch.per_pair[MARGIN][row] for _, batch, row in met], float),
        }
        # Batch by batch, as one process would have met them, though several batches ran as one.
        turns = [(turn, row * batch.pairs.batches // batch.unrepeated) for turn, batch, row in met]
        parts, turns = gather_object([own]), gather_object(turns)
        order = sorted(range(len(turns)), key=turns.__getitem__)
        return {name: np.concatenate([part[name] for part in parts])[order] for name in own}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer.state.global_step % _MAX_WAITING_STEPS == 0:
            self.absorb()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.take(training=False)

    on_predict = on_evaluate


_EXTREMES = {"min_reward": np.min, "max_reward": np.max}
_COUNTS = ("/pairs", "/skipped")


class PairMetrics(PairMonitor):
    """TRL's own metrics, and the loss and accuracy of each source of injected pairs.

    Args:
        margin, accuracy: TRL's names for them.
    """

    def __init__(self, margin: str, accuracy: str) -> None:
        super().__init__()
        self._margin, self._accuracy = margin, accuracy
        # For each name, the total and the weight of each batch.
        self._sums: dict[bool, dict[str, list[tuple[float, float]]]] = {on: defaultdict(list) for on in (True, False)}

    def absorb(self, training: bool = True) -> None:
        for batch in self.take(training):
            self._add_batch(batch, training)

    def metrics(self, phase: Phase) -> dict[str, float]:
        training = phase != "eval"
        self.absorb(training)
        own, self._sums[training] = self._sums[training], defaultdict(list)
        parts, values = gather_object([own]), {}
        for name in dict.fromkeys(name for part in parts for name in part):
            totals, weights = np.array([batch for part in parts for batch in part.get(name, ())]).T
            if name in _EXTREMES:
                values[name] = _EXTREMES[name](totals)
            else:
                values[name] = totals.sum() / (1 if name.endswith(_COUNTS) else weights.sum())
        return {name: value for name, value in values.items() if phase == "train" or not name.startswith("augment/")}

    def on_predict(self, *args: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        """`predict` logs nothing, but returns a loss."""
        loss = self.metrics("eval").get("loss")
        metrics.update({name: loss for name in metrics if name.endswith("_loss") and loss is not None})

    def _add_batch(self, batch: ScoredBatch, training: bool) -> None:
        def add(name: str, values: Any, weights: np.ndarray) -> None:
            if (kept := weights > 0).any():
                values = np.broadcast_to(values, kept.shape)[kept]
                total = _EXTREMES[name](values) if name in _EXTREMES else values @ weights[kept]
                self._sums[training][name].append((total, weights.sum()))

        pairs, per_pair = batch.pairs, dict(batch.per_pair)
        row, tie = np.arange(len(pairs.rows)), pairs.values("tie", 0) > 0
        original = row < batch.unrepeated
        counted = (original | (row >= pairs.originals)) * (1.0 - pairs.values(FILLER, 0))
        if (margins := per_pair.pop(MARGIN, None)) is not None:
            per_pair[self._margin] = margins
            add(self._accuracy, margins > 0, 1.0 * (original & ~tie))
        for name, values in (batch.means | per_pair).items():
            # The training loss stays the mean of what each step optimised.
            if name != (self._accuracy if margins is not None else None) and not (training and name == "loss"):
                add(name, values, np.array(batch.tokens[name].tolist()) if name in batch.tokens else counted)
        if training and self.trainer.injector and margins is not None:
            sources = ["original"] * pairs.originals + [row["source"] for row in pairs.rows[pairs.originals :]]
            for source in filter(None, dict.fromkeys(sources)):
                own = 1.0 * (np.array(sources) == source)
                add(f"augment/{source}/pairs", 1, own)
                add(f"augment/{source}/loss", pair_losses(margins, tie), own)
                add(f"augment/{source}/accuracy", wins(margins), own * ~tie)
                add(f"augment/{source}/tie_gap", np.abs(margins), own * tie)
            for source in pairs.skipped:
                add(f"augment/{source}/skipped", 1, np.ones(1))
