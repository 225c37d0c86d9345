"""Where a padded batch's tokens lie in a pack. It is all worked out on the host, so no step waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from robust_rlhf.scoring.batching import shared_lengths

_PLANS = WeakTensorKeyDictionary()


@dataclass(frozen=True, eq=False)
class Layout:
    """A pack. Each row's own tokens lie together in it, and `order` lists the rows as they lie.

    Attributes:
        places: each token's place in the pack, shape [rows, width]. Padding takes that of its row's last token.
        sources: each place's token, in the flattened batch.
        shared: how many of each row's first tokens another row computes.
    """

    places: np.ndarray
    sources: np.ndarray
    lengths: list[int]
    shared: list[int]
    order: list[int]


class BatchPlan:
    """The host's copy of a padded batch.

    Attributes:
        right_padded: every row starts with a real token, and has none after its padding.
        answer_starts: for DPO, the place in each row of the token that predicts the completion's first.
    """

    def __init__(self, batch: Mapping[str, Tensor]) -> None:
        self.ids, mask = np.asarray(batch["input_ids"].cpu()), np.asarray(batch["attention_mask"].cpu()) != 0
        self.lengths: list[int] = mask.sum(axis=1).tolist()
        self.right_padded = bool(mask[:, 0].all() and not (mask[:, 1:] > mask[:, :-1]).any())
        completion = np.asarray(batch["completion_mask"].cpu()) != 0 if "completion_mask" in batch else mask
        first = np.where(completion.any(axis=1), completion.argmax(axis=1), self.lengths)
        self.answer_starts = (first - 1).clip(min=0)
        self._layouts: dict[bool, Layout] = {}

    @classmethod
    def of(cls, batch: Mapping[str, Tensor]) -> "BatchPlan":
        """The plan that was made for this batch. If there is none, or the batch has changed, it is read back."""
        plan, marks = _PLANS.get(batch["input_ids"], (None, None))
        return plan if plan and marks == _marks(batch) else cls(batch)

    def stand_for(self, batch: Mapping[str, Tensor]) -> None:
        """Note that `batch`, on any device, is the one that was planned."""
        if not torch.is_inference_mode_enabled():
            _PLANS[batch["input_ids"]] = self, _marks(batch)

    @property
    def answer_width(self) -> int:
        return max(2, int((self.lengths - self.answer_starts).max()))

    def layout(self, share: bool) -> Layout:
        """With `share`, a prefix that rows have in common lies in the pack once."""
        if share not in self._layouts:
            self._layouts[share] = _lay_out(self.ids, self.lengths, share)
        return self._layouts[share]


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A blocking copy would wait for all the work that is queued on a GPU."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def _marks(batch: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    """These differ once a tensor is replaced, or changed in place."""
    tensors = (batch[name] for name in ("input_ids", "attention_mask", "completion_mask") if name in batch)
    return [(id(tensor), tensor._version) for tensor in tensors]


def _lay_out(ids: np.ndarray, lengths: list[int], share: bool) -> Layout:
    """In sorted order, no earlier row has more in common with a row than the one just before it."""
    rows = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
    order = sorted(range(len(rows)), key=rows.__getitem__) if share else list(range(len(rows)))
    common = shared_lengths([rows[row] for row in order]) if share else [0] * len(rows)
    places, shared, sources, size = np.zeros(ids.shape, np.int64), [0] * len(rows), [], 0
    for before, row, start in zip([0, *order], order, common, strict=False):
        end, shared[row] = lengths[row], start
        places[row, :start] = places[before, :start]
        places[row, start:end] = np.arange(size, size + end - start)
        places[row, end:] = places[row, end - 1]
        sources.append(row * ids.shape[1] + np.arange(start, end))
        size += end - start
    return Layout(places, np.concatenate(sources), lengths, shared, order)
