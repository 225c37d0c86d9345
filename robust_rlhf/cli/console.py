"""What the console shows of a long command. The rest goes to a log in its output folder."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tqdm import tqdm

from robust_rlhf.progress import BAR_DELAY, keeping_a_log, printing_to_log

logger = logging.getLogger(__name__)

LOG_FILE, LOG_MARK = "robust-rlhf.log", "# robust-rlhf log"

_INNER = ("robust_rlhf.trainers", "robust_rlhf.scoring.packability", "robust_rlhf.progress")
# The report has what a stage's callbacks find, beside what became of it.
_FINDINGS = ("robust_rlhf.trainers.monitor", "robust_rlhf.trainers.shortcut_callback")
_RESUMING = "robust_rlhf.trainers.resuming"
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
# Keys by their look, and a URL's password and query, which may be signed.
_SECRET = re.compile(r"\b(?:hf_|sk-)[\w-]{16,}|(?<=Bearer )\S+|(?<=://)[^\s/@]+(?=@)|(?<=\?)[\w-]+=[^\s\"']+")
_SHORTEST_SECRET = 8


@contextmanager
def passing_bars() -> Iterator[None]:
    """Every library's bars show only on a terminal, only for work that takes a while, and vanish when it is done."""
    stock = tqdm.__init__

    def start(bar: Any, *args: Any, **options: Any) -> None:
        # A notebook draws its bars as widgets.
        shown = options.get("gui") or sys.stderr.isatty()
        options |= {"leave": False, "delay": BAR_DELAY} | ({} if shown else {"disable": True})
        stock(bar, *args, **options)

    # No setting of the libraries reaches all their bars, short of turning them off.
    with patch.object(tqdm, "__init__", start):
        yield


@contextmanager
def logging_to(file: Path | None, *flags: Any) -> Iterator[None]:
    """Keep the libraries and the inner trainings off the console. A process with no `file` drops what they say."""
    from transformers import PrinterCallback, ProgressCallback

    log = _log_file(file, flags) if file else logging.NullHandler()
    with closing(log), _routed(log, quiet=not file), keeping_a_log(), passing_bars(), ExitStack() as undo:
        logging.captureWarnings(True)
        undo.callback(logging.captureWarnings, False)
        # Any trainer prints its metrics through one of these two, including one that a user's repair builds.
        for kind in (PrinterCallback, ProgressCallback):
            undo.enter_context(patch.object(kind, "on_log", printing_to_log()(kind.on_log)))
        if file:
            logger.info("Log: %s", file)
        yield


@contextmanager
def _routed(log: logging.Handler, quiet: bool) -> Iterator[None]:
    """Done on the classes, since a library such as DeepSpeed adds its own console handler in the middle of a run."""
    call_handlers, passes, warned = logging.Logger.callHandlers, logging.Filterer.filter, set[str]()
    consoles = logging.StreamHandler, type(logging.lastResort)

    def route(source: logging.Logger, record: logging.LogRecord) -> None:
        log.handle(record)
        record.for_the_user = record.levelno >= logging.ERROR or (not quiet and _is_for_the_user(record, warned))
        call_handlers(source, record)

    def shows(handler: Any, record: logging.LogRecord) -> Any:
        return (type(handler) not in consoles or getattr(record, "for_the_user", True)) and passes(handler, record)

    with patch.object(logging.Logger, "callHandlers", route), patch.object(logging.Filterer, "filter", shows):
        yield


def _is_for_the_user(record: logging.LogRecord, warned: set[str]) -> bool:
    """Our stage messages, and each of our warnings once, though every stage may repeat it."""
    if record.name == _RESUMING:
        return True
    if not record.name.startswith("robust_rlhf") or record.name in _FINDINGS:
        return False
    if record.levelno < logging.WARNING:
        return not record.name.startswith(_INNER)
    new = record.getMessage() not in warned
    warned.add(record.getMessage())
    return new


class _WithoutSecrets(logging.Formatter):
    def __init__(self, flags: tuple[Any, ...]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")
        given = [(name, value) for one in flags for name, value in vars(one).items() if isinstance(value, str)]
        secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
        secrets += [os.environ.get(value, "") for name, value in given if name.endswith("key_variable")]
        secrets += [value for name, value in given if name == "hub_token"]
        self._secrets = sorted((one for one in secrets if len(one) >= _SHORTEST_SECRET), key=len, reverse=True)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _SECRET.sub("***", text)


def _log_file(file: Path, flags: tuple[Any, ...]) -> logging.Handler:
    """It is added to, since a command that is started again goes on with the same work."""
    with file.open("a", encoding="utf-8") as log:
        log.write(f"{LOG_MARK}, {time.strftime('%Y-%m-%d %H:%M:%S')}\n")
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_WithoutSecrets(flags))
    return handler
