"""Running a model that may be in training, without disturbing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from weakref import WeakKeyDictionary

import torch
from torch import nn

_LOCKS: "WeakKeyDictionary[nn.Module, RLock]" = WeakKeyDictionary()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients and no other thread, since hooks change the model. It is left as it was found."""
    with _LOCKS.setdefault(model, RLock()), torch.no_grad():
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training
