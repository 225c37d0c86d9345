"""The language model that writes Crome's rewrites: behind an OpenAI-compatible server, or in this process."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Protocol

import openai

from robust_rlhf.conversation import Message
from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy

Ending = Literal["finished", "cut off", "refused", "rate limited", "timed out", "server error", "rejected"]
UNANSWERED = ("rate limited", "timed out", "server error", "rejected")


@dataclass(frozen=True)
class Request:
    """`schema` is the JSON schema of the reply. `attempt` tells a retry from the request that it repeats."""

    messages: list[Message]
    schema: dict[str, Any]
    max_tokens: int
    attempt: int = 0


@dataclass(frozen=True)
class Reply:
    ending: Ending
    text: str = ""
    prompt_tokens: int = 0
    reply_tokens: int = 0


class Oracle(Protocol):
    """`settings` are those that decide a reply. The address is not one, since a server may move."""

    name: str
    settings: tuple[Any, ...]

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's number and reply, as soon as it is there."""


class ServerOracle:
    """The key is read from the environment variable `api_key_variable`, so it is never part of a config.

    Args:
        retries: after a rate limit, a time-out or a server error. The client backs off, and heeds Retry-After.
        json_schema: ask the server to hold the reply to its schema. Turn it off for one that cannot.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key_variable: str = "OPENAI_API_KEY",
        concurrency: int = 8,
        timeout: float = 300,
        retries: int = 4,
        temperature: float = 0.7,
        json_schema: bool = True,
    ) -> None:
        if not base_url or concurrency < 1:
            raise ConfigError(
                "A server oracle needs an address, since none is assumed, and a concurrency of 1 or more."
            )
        key = os.environ.get(api_key_variable) or "unused"
        self._client = openai.OpenAI(base_url=base_url, api_key=key, timeout=timeout, max_retries=retries)
        self.name, self.temperature, self.concurrency, self.json_schema = model, temperature, concurrency, json_schema
        self.settings: tuple[Any, ...] = (model, temperature, json_schema)
        self._key_variable = api_key_variable

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """A new request starts only once a reply has been handed over, so a stop wastes `concurrency` at most."""
        waiting = enumerate(requests)
        with ThreadPoolExecutor(self.concurrency) as pool:
            running: dict[Any, int] = {}
            while True:
                for number, request in islice(waiting, self.concurrency - len(running)):
                    running[pool.submit(self._ask, request)] = number
                if not running:
                    return
                for done in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=lambda f: bool(f.exception())):
                    yield running.pop(done), done.result()

    def _ask(self, request: Request) -> Reply:
        schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema, "strict": True}}
        options: Any = {"messages": request.messages} | ({"response_format": schema} if self.json_schema else {})
        # An error's own text can quote the key, so none is passed on.
        try:
            response = self._client.chat.completions.create(
                model=self.name, temperature=self.temperature, max_completion_tokens=request.max_tokens, **options
            )
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise ConfigError(f"The oracle's server refused the key. Set {self._key_variable}.") from None
        except openai.NotFoundError:
            raise ConfigError(f"The server has no {self.name} at that address, which usually ends in /v1.") from None
        except openai.APITimeoutError:
            return Reply("timed out")
        except openai.APIConnectionError:
            raise ConfigError("The oracle's server cannot be reached. Run again to go on from here.") from None
        except openai.RateLimitError:
            return Reply("rate limited")
        except (openai.BadRequestError, openai.UnprocessableEntityError):
            return Reply("rejected")
        except (openai.OpenAIError, ValueError):
            return Reply("server error")
        if not getattr(response, "choices", None):
            return Reply("server error")
        choice, usage = response.choices[0], response.usage
        refused = choice.finish_reason == "content_filter" or choice.message.refusal
        ending: Ending = "refused" if refused else "cut off" if choice.finish_reason == "length" else "finished"
        tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        return Reply(ending, choice.message.content or "", *tokens)


class LocalOracle:
    """A `transformers` chat model. It is loaded when a reply is first needed, and nothing holds it to the schema."""

    def __init__(
        self, name: str, *, batch_size: int = 8, temperature: float = 0.7, trust_remote_code: bool = False
    ) -> None:
        if temperature <= 0 or batch_size < 1:
            raise ConfigError("A local oracle samples, so its temperature must be above 0, and its batch 1 or more.")
        self.name, self.temperature, self.batch_size = name, temperature, batch_size
        self.settings: tuple[Any, ...] = (name, temperature)
        self._trusted = trust_remote_code
        self._model: LanguageModel | None = None

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        if not requests:
            return
        model = self._model = self._model or LanguageModel(*load_policy(self.name, trust_remote_code=self._trusted))
        if not model.tokenizer.chat_template:
            raise ModelError(f"{self.name} has no chat template, so it cannot follow an oracle's instructions.")
        # Some templates have no system role.
        prompts = [[{"role": "user", "content": "\n\n".join(m["content"] for m in r.messages)}] for r in requests]
        room, fitting = requests[0].max_tokens, []
        for number, prompt in enumerate(prompts):
            # A cut would take the instruction first.
            if model.prompt_ids(prompt, room) == model.prompt_ids(prompt):
                fitting.append(number)
            else:
                yield number, Reply("rejected")
        for start in range(0, len(fitting), self.batch_size):
            numbers = fitting[start : start + self.batch_size]
            samples = model.sample(
                [prompts[number] for number in numbers],
                max_new_tokens=room,
                temperature=self.temperature,
                seed=start + requests[0].attempt * len(requests),
                batch_size=self.batch_size,
            )
            for number, sample in zip(numbers, samples, strict=True):
                ending: Ending = "cut off" if sample.cut_off else "finished"
                yield number, Reply(ending, sample.text, len(sample.prompt_ids), len(sample.answer_ids))
