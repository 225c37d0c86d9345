"""Attention over a whole pack in one call of torch's variable-length kernel, which is checked on first use."""

import inspect
import logging
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from robust_rlhf.scoring.layout import BatchPlan, Layout, to_device

logger = logging.getLogger(__name__)

# The first two share a start, and the second's own part is shorter than that, which shows how the mask is aligned.
_TRIAL = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8, 9], [1, 2, 3, 4, 5, 6, 8, 8, 0], [2, 2, 2, 0, 0, 0, 0, 0, 0]])
_TRIAL_WINDOW = 4


class VarlenAttention:
    """The queries are the pack as it lies. The keys and values are each row's whole text, gathered.

    The kernel aligns its causal mask to the lower right, so a row's own tokens see the start that it shares.
    """

    def __init__(self, layout: Layout, causal: bool, device: torch.device) -> None:
        rows = [row for row in layout.order if layout.shared[row] < layout.lengths[row]]
        whole = [layout.lengths[row] for row in rows]
        own = [layout.lengths[row] - layout.shared[row] for row in rows]
        keys = np.concatenate([layout.places[row, : layout.lengths[row]] for row in rows])
        self._causal, self._keys = causal, None if own == whole else to_device(keys, device)
        bounds = (to_device(np.cumsum([0, *sizes], dtype=np.int32), device) for sizes in (own, whole))
        self._sizes = (*bounds, max(own), max(whole))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """All have shape [pack, heads, size]. A `window` counts the token itself."""
        kernel = import_module("torch.nn.attention.varlen").varlen_attn
        if self._keys is not None:
            key, value = (part.index_select(0, self._keys) for part in (key, value))
        sides = ((window or 0) - 1, 0) if self._causal else (-1, -1)
        return kernel(query, key, value, *self._sizes, scale=scale, window_size=sides, **_grouping(kernel))


@cache
def _grouping(kernel: object) -> dict[str, bool]:
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(kernel).parameters else {}  # type: ignore[arg-type]


@cache
def is_exact(device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], causal: bool) -> bool:
    """Whether the kernel gives padded attention's output and gradients. `shapes` are the heads and size of q, k, v."""
    try:
        # A layer that is being checkpointed would otherwise count the trial's tensors among its own.
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            windows = (None, _TRIAL_WINDOW) if causal else (None,)
            error = max(_error(device, dtype, shapes, causal, window) for window in windows)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError, TypeError, ValueError) as refusal:
        logger.info("Attention runs on padded rows: torch's variable-length kernel says %r.", str(refusal)[:100])
        return False
    if not (exact := error < max(8 * torch.finfo(dtype).eps, 1e-4)):
        logger.warning("Attention runs on padded rows: torch's variable-length kernel is off by %.0f%%.", 100 * error)
    return exact


def _error(
    device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], causal: bool, window: int | None
) -> float:
    real, generator = _TRIAL > 0, torch.Generator().manual_seed(0)
    layout = BatchPlan({"input_ids": _TRIAL, "attention_mask": real}).layout(causal)
    parts = [torch.randn(len(layout.sources), *shape, generator=generator).to(dtype) for shape in shapes]
    behind = torch.arange(real.shape[1])[:, None] - torch.arange(real.shape[1])
    visible = (behind >= 0) & (behind < (window or len(behind))) if causal else real[:, None, None]

    def padded(*tensors: Tensor) -> Tensor:
        q, k, v = (part[layout.places].transpose(1, 2) for part in tensors)
        rows = scaled_dot_product_attention(q, k, v, visible, scale=0.1, enable_gqa=True)
        return rows.transpose(1, 2).flatten(0, 1)[layout.sources]

    theirs = [part.to(torch.float32, copy=True).requires_grad_() for part in parts]
    ours = [part.to(device, copy=True).requires_grad_() for part in parts]
    with torch.autocast("cpu", enabled=False):
        outputs = padded(*theirs), VarlenAttention(layout, causal, device)(ours[0], ours[1], ours[2], 0.1, window)
    expected, found = (
        [output, *torch.autograd.grad(output.float().square().sum(), inputs)]
        for output, inputs in zip(outputs, (theirs, ours), strict=True)
    )
    errors = [(own.cpu().float() - true).norm() / true.norm() for true, own in zip(expected, found, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def _same(tensor: Tensor) -> Tensor:
    return tensor
