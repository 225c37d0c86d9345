"""Metrics over all the pairs since the last log. TRL takes a mean of batch means, which depends on the batch size."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# Each value for the pairs of a batch, and the weight of each. A weight of 0 leaves the pair out.
Weighted = tuple[Tensor, Tensor]

_EXTREMES = {"min_reward": min, "max_reward": max}
_MAX_WAITING = 1000


class PairMetrics:
    """Weighted means, and for `min_reward` and `max_reward` the extremes, over every process's batches."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        self._extremes: dict[str, float] = {}
        self._waiting: list[tuple[list[str], Tensor]] = []

    def add(self, batch: Mapping[str, Weighted], accelerator: Any) -> None:
        """Every process must call it, with the same names."""
        own = torch.stack([_summary(values.detach().float(), weights.float()) for values, weights in batch.values()])
        self._waiting.append((list(batch) * accelerator.num_processes, accelerator.gather(own)))
        if len(self._waiting) >= _MAX_WAITING:
            self._add_up()

    def pop_mean(self, name: str) -> float | None:
        self._add_up()
        return self._sums.pop(name) / self._weights.pop(name) if name in self._sums else None

    def values(self) -> dict[str, float]:
        self._add_up()
        return {name: total / self._weights[name] for name, total in self._sums.items()} | self._extremes

    def _add_up(self) -> None:
        """The figures stay on the device until here, since fetching one waits for all its queued work."""
        waiting, self._waiting = self._waiting, []
        names = [name for own, _ in waiting for name in own]
        for name, (total, weight, lowest, highest) in zip(names, fetched([own for _, own in waiting]), strict=True):
            if weight and (extreme := _EXTREMES.get(name)):
                self._extremes[name] = extreme(lowest, highest, self._extremes.get(name, lowest))
            elif weight:
                self._sums[name] += total
                self._weights[name] += weight


def fetched(parts: Sequence[Tensor]) -> list[Any]:
    """The rows of all `parts`, in one copy to the host."""
    return torch.cat(list(parts)).tolist() if parts else []


def _summary(values: Tensor, weights: Tensor) -> Tensor:
    left_out = weights == 0
    total = (values * weights).masked_fill(left_out, 0).sum()
    lowest, highest = values.masked_fill(left_out, math.inf).min(), values.masked_fill(left_out, -math.inf).max()
    return torch.stack([total, weights.sum(), lowest, highest])
