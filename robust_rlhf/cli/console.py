"""What the console shows of a long command. The rest goes to a log in its output folder."""

import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from robust_rlhf.errors import RobustRLHFError
from robust_rlhf.progress import printable, printed_lines, printing_plainly

logger = logging.getLogger(__name__)

LOG_FILE, LOG_MARK = "robust-rlhf.log", "# robust-rlhf log"

_INNER = ("robust_rlhf.trainers", "robust_rlhf.scoring")
# The report has what a stage's callbacks find, beside what became of it.
_FINDINGS = ("robust_rlhf.trainers.callbacks.monitor", "robust_rlhf.trainers.callbacks.shortcuts")
_RESUMING = "robust_rlhf.trainers.checkpointing.resuming"
_CONSOLES = logging.StreamHandler, type(logging.lastResort)
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
# Keys by their look, and a URL's password and query, which may be signed.
_SECRET = re.compile(r"\b(?:hf_|sk-)[\w-]{16,}|(?<=Bearer )\S+|(?<=://)[^\s/@]+(?=@)|(?<=\?)[\w-]+=[^\s\"']+")
_SHORTEST_SECRET = 8


def execute(command: str, module: str, argv: Sequence[str]) -> int:
    """The command's exit code, which is 2 for any error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("robust_rlhf").setLevel(logging.INFO)
    try:
        function = getattr(import_module(f"robust_rlhf.cli.{module}"), command)
        with printing_plainly() if module == "train" else nullcontext():
            return function(argv) or 0
    except (RobustRLHFError, OSError) as error:
        print(printable(f"robust-rlhf {command}: {error}"), file=sys.stderr)
    except Exception:
        # Python's own exit code would be 1, which a scheduler reads as a failed gate.
        print(printable(traceback.format_exc()), file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2


@contextmanager
def logging_to(file: Path | None, *flags: Any) -> Iterator[None]:
    """Keep the libraries and the inner trainings off the console. A process with no `file` drops what they say."""
    log, root = _log_file(file, flags) if file else logging.NullHandler(), logging.getLogger()
    with closing(log), ExitStack() as undo:

        def add_handler(owner: logging.Logger, handler: Any) -> None:
            owner.addHandler(handler)
            undo.callback(owner.removeHandler, handler)

        def add_filter(owner: logging.Filterer, shows: Callable[[logging.LogRecord], Any]) -> None:
            owner.addFilter(shows)
            undo.callback(owner.removeFilter, shows)

        if not root.handlers:
            add_handler(root, logging.lastResort)
        for source in [root, *(one for one in root.manager.loggerDict.values() if isinstance(one, logging.Logger))]:
            for handler in (one for one in source.handlers if type(one) in _CONSOLES):
                add_filter(handler, partial(_is_for_the_user, set()) if file else _is_error)
            if source is root or not source.propagate:
                add_handler(source, log)
        # DeepSpeed is imported in the middle of a run, and only then adds its console handler.
        add_filter(logging.getLogger("DeepSpeed"), lambda record: _is_error(record) or (log.handle(record) and False))
        if "TQDM_DELAY" not in os.environ:
            # Called from Python, where tqdm has read its settings already and each load would leave a bar behind.
            for library in map(import_module, ("datasets.utils.logging", "transformers.utils.logging")):
                if library.is_progress_bar_enabled():
                    library.disable_progress_bar()
                    undo.callback(library.enable_progress_bar)
        printed_lines.setLevel(logging.INFO)
        undo.callback(printed_lines.setLevel, logging.NOTSET)
        logging.captureWarnings(True)
        undo.callback(logging.captureWarnings, False)
        if file:
            logger.info("Log: %s", file)
        yield


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _is_for_the_user(warned: set[str], record: logging.LogRecord) -> bool:
    """Errors, our stage messages, and each of our warnings once, though every stage may repeat it."""
    if _is_error(record) or record.name == _RESUMING:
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
