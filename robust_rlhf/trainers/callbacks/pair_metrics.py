"""Metrics over all the pairs since the last log. TRL takes a mean of batch means, which depends on the batch size."""

from collections import defaultdict
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from robust_rlhf.memorization.scores import pair_losses
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.trainers.callbacks.monitor import MARGIN, PairMonitor, ScoredBatch
from robust_rlhf.trainers.collator import FILLER
from robust_rlhf.trainers.hooks import Phase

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
