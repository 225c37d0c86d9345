"""Progress bars for long work, in the style of the trainers' own."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str) -> Iterable[T]:
    """Show a bar once the loop has run for a few seconds, so that quick calls stay silent."""
    return tqdm(items, desc=description, delay=3, mininterval=1, leave=False)
