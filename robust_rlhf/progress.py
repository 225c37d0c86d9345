"""What work shows as it goes: bars, a command's log, and text that cannot steer a terminal."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

from tqdm.auto import tqdm

# A command that keeps a log gives it a handler and a level.
printed_lines = logging.getLogger("robust_rlhf.printed")
printed_lines.propagate = False

T = TypeVar("T")

_stock_record = logging.getLogRecordFactory()
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With each control character but the tab and the line break spelt out, so that a terminal shows it as text."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def _printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    record = _stock_record(*args, **kwargs)
    if str(record.name).startswith("robust_rlhf"):
        record.msg, record.args = printable(record.getMessage()), ()
    return record


# A filter on the package's logger would not see its modules' records, and in a script the handlers are the user's.
logging.setLogRecordFactory(_printable_record)


@contextmanager
def printing_plainly() -> Iterator[None]:
    """Whatever is printed inside is `printable`, such as TRL's tables of a policy's answers."""
    stream = sys.stdout
    with redirect_stdout(_Diverted(stream, lambda text: stream.write(printable(text)))):
        yield


def track(items: Iterable[T], description: str) -> Iterable[T]:
    """Show a bar once the loop has run for a few seconds, so that quick calls stay silent."""
    return tqdm(items, desc=description, delay=3, mininterval=1, leave=False, disable=None)


@contextmanager
def printing_to_log() -> Iterator[None]:
    """What is printed inside goes to the command's log, if it keeps one."""
    with redirect_stdout(_Diverted(sys.stdout, _log_lines) if printed_lines.level else sys.stdout):
        yield


def _log_lines(text: str) -> int:
    for line in filter(str.strip, text.split("\n")):
        printed_lines.info("%s", line)
    return len(text)


class _Diverted:
    """`stream` with another `write`. It is no terminal, so libraries send it no colours of their own."""

    def __init__(self, stream: Any, write: Callable[[str], int]) -> None:
        self._stream, self.write, self.isatty = stream, write, lambda: False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
