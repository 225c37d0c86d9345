"""Work that the processes of one launch do together. In a lone process, each of these is just the work."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeVar

from robust_rlhf.errors import RobustRLHFError
from robust_rlhf.progress import track

T = TypeVar("T")
R = TypeVar("R")


def join() -> Any:
    """accelerate's `PartialState` if a launcher started several processes. A lone one gets None, and no torch."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    return import_module("accelerate").PartialState(cpu=not import_module("torch").accelerator.is_available())


def process_count() -> int:
    return state.num_processes if (state := join()) else 1


def process_index() -> int:
    return state.process_index if (state := join()) else 0


def is_main() -> bool:
    return process_index() == 0


def all_gather(value: T) -> list[T]:
    """Every process's value, in their order. Every process must call it."""
    return import_module("accelerate.utils").gather_object([value]) if join() else [value]


def run_on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Every process's result. An error that the user can fix is raised by all, so that none is left waiting."""
    outcome: tuple[Any, Exception | None]
    try:
        outcome = work(), None
    except (RobustRLHFError, OSError) as error:
        outcome = None, error
    results, errors = zip(*all_gather(outcome), strict=True)
    for failure in filter(None, errors):
        raise failure
    return list(results)


def on_main(work: Callable[[], T]) -> T:
    """The main process does `work`, and every process gets its result. Every process must call it."""
    own: Callable[[], Any] = work if is_main() else lambda: None
    return run_on_all_ranks(own)[0]


def map_work(work: Callable[[T], R], items: Sequence[T], description: str, *, sharded: bool) -> list[R]:
    """`work` on each item. If `sharded`, each process does a share, and all must call it with the same items."""
    if not sharded:
        return [work(item) for item in track(items, description)]
    count = process_count()
    own = items[process_index() :: count]
    shares = run_on_all_ranks(lambda: [work(item) for item in (track(own, description) if is_main() else own)])
    return [shares[place % count][place // count] for place in range(len(items))]
