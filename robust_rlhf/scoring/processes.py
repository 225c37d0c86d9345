"""Work that the processes of one launch do together. In a lone process, each of these is just the work."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from robust_rlhf.errors import RobustRLHFError
from robust_rlhf.progress import track

T = TypeVar("T")
R = TypeVar("R")


def join() -> None:
    """Join the other processes, if `accelerate launch` or `torchrun` started several. Trainers do this themselves."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not _joined():
        PartialState(cpu=not torch.accelerator.is_available())


def process_count() -> int:
    return dist.get_world_size() if _joined() else 1


def process_index() -> int:
    return dist.get_rank() if _joined() else 0


def is_main() -> bool:
    return process_index() == 0


def from_each(value: T) -> list[T]:
    """Every process's value, in their order. Every process must call it."""
    if process_count() == 1:
        return [value]
    values: list[Any] = [None] * process_count()
    dist.all_gather_object(values, value)
    return values


def together(work: Callable[[], T]) -> list[T]:
    """Every process's result. An error that the user can fix is raised by all, so that none is left waiting."""
    if process_count() == 1:
        return [work()]
    return _raising(from_each(_outcome(work)))


def on_main(work: Callable[[], T]) -> T:
    """The main process does `work`, and every process gets its result. Every process must call it."""
    if process_count() == 1:
        return work()
    outcomes = [_outcome(work) if is_main() else None]
    dist.broadcast_object_list(outcomes)
    return _raising(outcomes)[0]


def map_work(work: Callable[[T], R], items: Sequence[T], description: str, *, sharded: bool) -> list[R]:
    """`work` on each item. If `sharded`, each process does a share, and all must call it with the same items."""
    if not sharded:
        return [work(item) for item in track(items, description)]
    count = process_count()
    own = items[process_index() :: count]
    shares = together(lambda: [work(item) for item in (track(own, description) if is_main() else own)])
    return [shares[place % count][place // count] for place in range(len(items))]


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (RobustRLHFError, OSError) as error:
        return error


def _raising(outcomes: list[Any]) -> list[Any]:
    if failure := next((found for found in outcomes if isinstance(found, Exception)), None):
        raise failure
    return outcomes


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()
