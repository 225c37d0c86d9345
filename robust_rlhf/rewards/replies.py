"""A model's replies, and `replies.sqlite`, which keeps them so that nothing is paid for twice."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from robust_rlhf.storage import Format, damaged

Failure = Literal["rate limited", "timed out", "server error", "rejected", "too long", "over the cap"]
Ending = Literal["finished", "cut off", "refused"] | Failure
UNANSWERED = get_args(Failure)
REPLIES_FILE = "replies.sqlite"
_FORMAT = Format("OracleReplies")
_LOCK_SECONDS = 60


class CallFailed(Exception):
    """One request failed. `detail` is a sentence for the user, which never holds the key."""

    def __init__(self, failure: Failure, detail: str = "") -> None:
        super().__init__(failure)
        self.failure, self.detail = failure, detail


@dataclass(frozen=True)
class Reply:
    """`model` is the server's own name for the model that replied."""

    ending: Ending
    text: str = ""
    prompt_tokens: int = 0
    reply_tokens: int = 0
    model: str | None = None


class ReplyCache:
    """Replies by a hash of their request. Old files hold empty ones, which are failures and are asked again."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def get(self, keys: Iterable[str]) -> dict[str, Reply]:
        select = "SELECT ending, text, prompt_tokens, reply_tokens FROM replies WHERE key = ?"
        return {key: Reply(*row) for key in keys for row in self._connection.execute(select, [key]) if row[1].strip()}

    def add(self, key: str, reply: Reply) -> None:
        row = [key, reply.ending, reply.text, reply.prompt_tokens, reply.reply_tokens]
        self._connection.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?, ?)", row)


@contextmanager
def reply_cache(folder: Path) -> Iterator[ReplyCache]:
    file = folder / REPLIES_FILE
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(file, isolation_level=None, timeout=_LOCK_SECONDS)) as connection:
            _FORMAT.require_version(file, connection.execute("PRAGMA user_version").fetchone()[0])
            connection.execute(f"PRAGMA user_version = {_FORMAT.version}")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS replies (key PRIMARY KEY, ending, text, prompt_tokens, reply_tokens)"
            )
            yield ReplyCache(connection)
    except sqlite3.OperationalError as error:
        # A full disk or a lock, which is no reason to delete replies that were paid for.
        raise OSError(f"{file} cannot be used: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise damaged(file, error) from error
