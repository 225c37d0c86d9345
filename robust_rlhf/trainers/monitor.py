"""What our callbacks share: finding their trainer, and logging through it."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pandas as pd
import wandb
from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from robust_rlhf.errors import ConfigError
from robust_rlhf.trainers.collator import PairRows
from robust_rlhf.trainers.console import print_headlines_only
from robust_rlhf.trainers.pair_metrics import fetched
from robust_rlhf.trainers.resuming import make_resumable
from robust_rlhf.trainers.wandb_headlines import show_headlines

logger = logging.getLogger(__name__)

Phase = Literal["train", "eval", "final"]


class Monitor(TrainerCallback):
    """A callback whose metrics join the trainer's next log, so that every tracker has them on its step axis."""

    how_to_attach: ClassVar[str]
    trainer: Trainer = None

    def attach(self, trainer: Trainer) -> Self:
        if self.trainer is trainer:
            return self
        if self.trainer is not None:
            raise ConfigError(f"This {type(self).__name__} already watches another trainer. Make a new one.")
        self.trainer = trainer
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        print_headlines_only(trainer)
        show_headlines(trainer)
        make_resumable(trainer)
        trainer_log = trainer.log

        # A second call to `log` would take that step's loss with it, so ours ride in the trainer's own call.
        def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            if self in trainer.callback_handler.callbacks and (found := _phase(logs)):
                phase, prefix = found
                logs.update({prefix + k: float(v) for k, v in self.metrics(phase).items() if math.isfinite(v)})
            trainer_log(logs, *args, **kwargs)

        trainer.log = log
        return self

    def metrics(self, phase: Phase) -> dict[str, float]:
        """Called on every process. What could not be measured is NaN, and is not logged."""
        raise NotImplementedError

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.trainer is None:
            raise ConfigError(f"{type(self).__name__} {self.how_to_attach}")

    def save_to_checkpoint(self, folder: Path) -> None:
        """Called on every process, before the checkpoint in `folder` counts as whole."""

    def before_loading_best_model(self) -> None:
        """The last sight of the last step's weights. In our pair trainers, the final log is of the best model."""

    def saved_file(self, name: str) -> Path | None:
        """A file of the checkpoint that training has resumed from. None in a fresh run, or with a warning."""
        checkpoint = make_resumable(self.trainer).resumed_from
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

    def log_table(self, name: str, columns: list[str], rows: list[list[str]]) -> None:
        """Never with `step=`: W&B discards a row whose step is behind its own counter."""
        if wandb.run is not None:
            wandb.run.log({name: wandb.Table(columns, data=rows), "train/global_step": self.trainer.state.global_step})


class TimeShare:
    """Keeps optional measuring within a share of the time since `start`."""

    def __init__(self, share: float) -> None:
        if not 0 < share < 1:
            raise ConfigError(f"A share of the time must be between 0 and 1, not {share}.")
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


class PairMonitor(Monitor):
    """A monitor of per-pair margins, which our pair trainers hand it from their own forward pass."""

    how_to_attach = (
        "needs each pair's margin, which stock trainers do not give out. Change RewardTrainer to "
        "RobustRewardTrainer, or DPOTrainer to RobustDPOTrainer: they take the same arguments."
    )
    # Bounds what waits for a log, however rarely the trainer logs.
    _MAX_WAITING_STEPS = 100

    def __init__(self) -> None:
        self._waiting: dict[bool, list[tuple[PairRows, Any, int]]] = {True: [], False: []}

    def attach(self, trainer: Trainer) -> Self:
        if not hasattr(trainer, "pair_monitors"):
            raise ConfigError(f"{type(self).__name__} {self.how_to_attach}")
        if self.trainer is not trainer:
            super().attach(trainer)
            trainer.pair_monitors.append(self)
        return self

    def observe(self, pairs: PairRows, margins: Any, training: bool) -> None:
        self._waiting[training].append((pairs, margins, self.trainer.state.global_step + 1))

    def describe(self, rows: list[dict[str, Any]]) -> pd.DataFrame:
        """Further columns for `collect`, computed on the process that holds the rows."""
        return pd.DataFrame(index=range(len(rows)))

    def absorb(self) -> None:
        """Take in the training pairs that are waiting."""
        raise NotImplementedError

    def collect(self, training: bool) -> pd.DataFrame:
        """All processes' waiting pairs, by step: `pair_id`, `tie`, `step`, `margin` and `describe`'s columns."""
        waiting, self._waiting[training] = self._waiting[training], []
        rows = [row for pairs, _, _ in waiting for row in pairs.rows]
        table = self.describe(rows).assign(
            pair_id=pd.Series([row["pair_id"] for row in rows], dtype=object),
            tie=pd.Series([bool(row.get("tie")) for row in rows], dtype=bool),
            step=pd.Series([step for pairs, _, step in waiting for _ in pairs.rows], dtype=int),
            margin=pd.Series(fetched([margins for _, margins, _ in waiting]), dtype=float),
        )
        # Batch by batch, as one process would have met them.
        table.index = pd.Index([batch for batch, (pairs, _, _) in enumerate(waiting) for _ in pairs.rows], dtype=int)
        return pd.concat(gather_object([table])).sort_index(kind="stable").reset_index(drop=True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step % self._MAX_WAITING_STEPS == 0:
            self.absorb()

    def on_predict(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._waiting[False].clear()


def _phase(logs: dict[str, float]) -> tuple[Phase, str] | None:
    """Which of the trainer's logs this is, and the prefix of its keys. None for a log of the user's own."""
    if "train_runtime" in logs:
        return "final", ""
    if timed := next((key for key in logs if key.endswith("_runtime")), None):
        return "eval", timed.removesuffix("runtime")
    return ("train", "") if "loss" in logs or "objective/kl" in logs else None
