"""A chat model that judges and oracles ask: behind an OpenAI-compatible server, or in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, get_args

import pydantic

from robust_rlhf.conversation import Message, content_text
from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.rewards.held_replies import TextField
from robust_rlhf.rewards.server import CallFailed, Failure, Server
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy

Ending = Literal["finished", "cut off", "refused"] | Failure
UNANSWERED = get_args(Failure)
# What some servers refuse, by the word that their error then holds. Reasoning models take no temperature, OpenAI takes
# only one of the two limits while Ollama heeds only the older, and Gemma's template has no system turn.
_OPTIONAL = ("temperature", "max_tokens", "max_completion_tokens", "system")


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


class ChatModel(Protocol):
    """`settings` are those that decide a reply. The address is not one, since a server may move."""

    name: str
    settings: tuple[Any, ...]

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's number and reply, as soon as it is there."""


class _Message(pydantic.BaseModel):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None


class _Choice(pydantic.BaseModel):
    message: _Message | None = None
    finish_reason: str | None = None


class _Completion(pydantic.BaseModel):
    choices: list[_Choice] = pydantic.Field(min_length=1)
    usage: dict[str, Any] | None = None


class ServedChatModel:
    """A chat model behind an OpenAI-compatible server. An option that the server refuses is left out from then on.

    Args:
        api_key_variable: the environment variable that holds the key, which is so never part of a config.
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
        self.server = Server(base_url, api_key_variable, concurrency, timeout, retries)
        self.name, self.temperature, self.concurrency, self.json_schema = model, temperature, concurrency, json_schema
        self.settings: tuple[Any, ...] = (model, temperature, json_schema)
        self._refused: frozenset[str] = frozenset()

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        return self.server.each(self.ask, requests)

    def ask(self, request: Request) -> Reply:
        refused = self._refused
        while True:
            try:
                response = self.server.post("/chat/completions", self._body(request, refused))
            except CallFailed as failed:
                named = next(
                    (name for name in _OPTIONAL if name in failed.detail.lower() and name not in refused), None
                )
                if named is None or {"max_tokens", "max_completion_tokens"} <= refused | {named}:
                    return Reply(failed.failure)
                refused |= {named}
            else:
                self._refused |= refused
                return _reply_in(response)

    def _body(self, request: Request, refused: frozenset[str]) -> dict[str, Any]:
        messages = as_one_turn(request.messages) if "system" in refused else request.messages
        body: dict[str, Any] = {"model": self.name, "messages": messages, "temperature": self.temperature}
        if request.max_tokens:
            body |= dict.fromkeys(("max_tokens", "max_completion_tokens"), request.max_tokens)
        if self.json_schema:
            schema = {"name": "reply", "schema": request.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return {name: value for name, value in body.items() if name not in refused}


class LocalChatModel:
    """A `transformers` chat model, which is loaded when a reply is first needed.

    A reply is held to its schema only if that has one text field. `dtype`, such as "bfloat16", replaces the default of
    the checkpoint's own type on a GPU and float32 on a CPU.
    """

    def __init__(
        self,
        name: str,
        *,
        batch_size: int = 8,
        temperature: float = 0.7,
        trust_remote_code: bool = False,
        dtype: str | None = None,
    ) -> None:
        if temperature <= 0 or batch_size < 1:
            raise ConfigError("A local oracle samples, so its temperature must be above 0, and its batch 1 or more.")
        self.name, self.temperature, self.batch_size = name, temperature, batch_size
        self.settings: tuple[Any, ...] = (name, temperature)
        self._loading = {"trust_remote_code": trust_remote_code, **({"dtype": dtype} if dtype else {})}
        self._model: LanguageModel | None = None

    def loaded(self) -> LanguageModel:
        if self._model is None:
            # A model that reasons first would spend the few tokens of its reply on that.
            model, tokenizer = load_policy(self.name, **self._loading)
            self._model = LanguageModel(model, tokenizer, template_arguments={"enable_thinking": False})
        if not self._model.tokenizer.chat_template:
            raise ModelError(f"{self.name} has no chat template, so it cannot follow instructions.")
        return self._model

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        if not requests:
            return
        model, prompts = self.loaded(), [as_one_turn(request.messages) for request in requests]
        room, fitting = requests[0].max_tokens, []
        for number, prompt in enumerate(prompts):
            # A cut would take the instruction first.
            if model.prompt_ids(prompt, room) == model.prompt_ids(prompt):
                fitting.append(number)
            else:
                yield number, Reply("rejected")
        if field := TextField.of(requests[0].schema):
            # Such replies are short, so most of the work is in the prompts, and batches of one length save it.
            fitting.sort(key=lambda number: len(prompts[number][0]["content"]))
        for start in range(0, len(fitting), self.batch_size):
            numbers, seed = fitting[start : start + self.batch_size], start + requests[0].attempt * len(requests)
            asked = [prompts[number] for number in numbers]
            if field:
                samples = field.fill(model, list(map(model.prompt_ids, asked)), room, self.temperature, seed)
            else:
                samples = model.sample(
                    asked, max_new_tokens=room, temperature=self.temperature, seed=seed, batch_size=self.batch_size
                )
            for number, sample in zip(numbers, samples, strict=True):
                ending: Ending = "cut off" if sample.cut_off else "finished"
                yield number, Reply(ending, sample.text, len(sample.prompt_ids), len(sample.answer_ids))


def as_one_turn(messages: Sequence[Message]) -> list[Message]:
    """For templates that have no system role."""
    return [{"role": "user", "content": "\n\n".join(message["content"] for message in messages)}]


def _reply_in(response: Any) -> Reply:
    try:
        completion = _Completion.model_validate(response)
    except pydantic.ValidationError:
        return Reply("server error")
    choice, usage = completion.choices[0], completion.usage or {}
    message = choice.message or _Message()
    refused = choice.finish_reason == "content_filter" or message.refusal
    ending: Ending = "refused" if refused else "cut off" if choice.finish_reason == "length" else "finished"
    tokens = (usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
    return Reply(ending, content_text({"content": message.content}), *tokens)
