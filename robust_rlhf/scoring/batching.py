"""Batches of similar length, so that little of the work is padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# A forward pass costs about as much as this many tokens before it has read any.
_PASS_COST = 64


def length_groups(lengths: Sequence[int], max_rows: int | None = None) -> list[list[int]]:
    """Row numbers in groups, longest first. A new group starts where padding would cost more than another pass."""
    groups: list[list[int]] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if groups:
            padding += lengths[groups[-1][0]] - lengths[row]
        if not groups or len(groups[-1]) == max_rows or padding > 2 * _PASS_COST:
            groups.append([])
            padding = 0
        groups[-1].append(row)
    return groups


def pad(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device, side: str = "right") -> dict[str, Tensor]:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    ids = pad_sequence(tensors, batch_first=True, padding_value=pad_id, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True, padding_side=side)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
