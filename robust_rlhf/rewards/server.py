"""JSON over HTTP to a server that the user named. Texts and keys go to that address, and to no other."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from robust_rlhf.errors import ConfigError
from robust_rlhf.rewards.replies import CallFailed

T = TypeVar("T")
R = TypeVar("R")

_HEADERS = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}
# No status says that a text is over the context, so this is how vLLM, SGLang, TEI, llama.cpp and OpenAI word it.
_TOO_LONG = re.compile(r"context|is longer than|maximum allowed length|less than \d+ (tokens|characters)")
_QUOTED_CHARACTERS = 300


class Server:
    """The key is read from the environment variable `api_key_variable`, so it is never part of a config.

    Without one, `OPENAI_API_KEY` is sent if this is its own server: the one in `OPENAI_BASE_URL`, or else OpenAI's.

    Args:
        retries: after a rate limit, a time-out or a server error. The client library backs off, and heeds Retry-After.
    """

    def __init__(
        self,
        url: str,
        api_key_variable: str | None = None,
        concurrency: int = 8,
        timeout: float = 300,
        retries: int = 4,
    ) -> None:
        address = urlsplit(url)
        if "@" in address.netloc or address.query:
            raise ConfigError("A server's address may be saved, so it cannot hold a key. Name one in api_key_variable.")
        if address.scheme not in ("http", "https") or concurrency < 1:
            raise ConfigError("A server needs an address that starts with http, and a concurrency of 1 or more.")
        is_openais = address[:2] == urlsplit(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")[:2]
        self._key_variable = api_key_variable or ("OPENAI_API_KEY" if is_openais else "")
        self._key = os.environ.get(self._key_variable, "").strip()
        hooks = {"request": [] if is_openais and self._key and not api_key_variable else [self._sign]}
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "unused",
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )
        self.url, self.concurrency = url, concurrency

    def post(self, path: str, body: Any) -> Any:
        """The reply's JSON. Raises `CallFailed`."""
        try:
            return self._client.post(path, cast_to=object, body=body)
        except openai.APITimeoutError:
            raise CallFailed("timed out") from None
        except openai.APIConnectionError:
            raise CallFailed("server error", f"{self.url} cannot be reached.") from None
        except openai.APIStatusError as error:
            raise self._failure(error, path) from None
        except (openai.OpenAIError, ValueError):
            raise CallFailed("server error") from None

    def each(self, ask: Callable[[T], R], requests: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Each request's number and result, as soon as it is there.

        A new request starts only once a result has been handed over, so a stop wastes `concurrency` at most.
        """
        waiting = enumerate(requests)
        with ThreadPoolExecutor(self.concurrency) as pool:
            running: dict[Any, int] = {}
            while True:
                for number, request in islice(waiting, self.concurrency - len(running)):
                    running[pool.submit(ask, request)] = number
                if not running:
                    return
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(done), done.result()

    def _sign(self, request: Any) -> None:
        """The client library adds headers from the environment that are meant for OpenAI, such as the project's id."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _failure(self, error: openai.APIStatusError, path: str) -> CallFailed:
        status = error.status_code
        if status in (401, 403):
            # The server's own words are left out, since they may quote a part of the key.
            wrong, unsent = f"it refused the key in {self._key_variable}", "it wants a key, and none was sent"
            advice = f"Set {self._key_variable}" if self._key_variable else "Name its variable in api_key_variable"
            return CallFailed("server error", f"{wrong}." if self._key else f"{unsent}. {advice}.")
        text = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body or "")
        text = (text.replace(self._key, "***") if self._key else text)[:_QUOTED_CHARACTERS]
        said = f"it answered {status} {text!r}."
        if status == 404:
            return CallFailed("server error", f"{self.url} has no {path}, or no such model: {said}")
        if status in (400, 413, 422):
            return CallFailed("too long" if _TOO_LONG.search(text) else "rejected", said)
        return CallFailed("rate limited" if status == 429 else "server error", said)
