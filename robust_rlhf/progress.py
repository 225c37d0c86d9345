"""How long work shows its progress: in bars, and in a command's log."""

import io
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TypeVar

from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

T = TypeVar("T")

BAR_DELAY = 3

_has_log = ContextVar("has_log", default=False)


def track(items: Iterable[T], description: str) -> Iterable[T]:
    """Show a bar once the loop has run for a few seconds, so that quick calls stay silent."""
    return tqdm(items, desc=description, delay=BAR_DELAY, mininterval=1, leave=False, disable=None)


@contextmanager
def keeping_a_log() -> Iterator[None]:
    """Say that our logger's records reach a file, which `printing_to_log` then uses."""
    token, level = _has_log.set(True), logger.level
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _has_log.reset(token)
        logger.setLevel(level)


@contextmanager
def printing_to_log() -> Iterator[None]:
    """What is printed inside goes to the command's log, if it keeps one."""
    if not _has_log.get():
        yield
        return
    with redirect_stdout(lines := _LoggedLines()):
        try:
            yield
        finally:
            lines.write("\n")


class _LoggedLines(io.StringIO):
    _unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(str.strip, lines):
            logger.info("%s", line)
        return len(text)
