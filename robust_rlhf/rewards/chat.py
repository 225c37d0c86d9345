"""A chat model that judges and oracles ask: behind an OpenAI-compatible server, or in this process."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from math import inf
from typing import Any, Protocol, TypeVar

import pydantic

from robust_rlhf.conversation import Message, content_text
from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.held_replies import TextField, first_tokens
from robust_rlhf.rewards.replies import UNANSWERED as UNANSWERED
from robust_rlhf.rewards.replies import Ending, Reply
from robust_rlhf.rewards.server import CallFailed, Server
from robust_rlhf.scoring.encoding import Ids, context_length
from robust_rlhf.scoring.language import LanguageModel, Sample
from robust_rlhf.scoring.loading import load_policy

T = TypeVar("T")
# What some servers refuse, by the word that their error then holds. Reasoning models take no temperature, OpenAI takes
# only one of the two limits while Ollama heeds only the older, and Gemma's template has no system turn.
_OPTIONAL = ("temperature", "max_tokens", "max_completion_tokens", "response_format", "system")
# How a model that reasons first begins, and what takes it from there to its answer: R1 and Qwen, Mistral, gpt-oss.
_EMPTY_THOUGHTS = {"<think>": "\n</think>\n\n", "[THINK]": "[/THINK]", "<|channel|>": "final<|message|>"}
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Request:
    """`schema` is the JSON schema of the reply. `attempt` tells a retry from the request that it repeats."""

    messages: list[Message]
    schema: dict[str, Any]
    max_tokens: int
    attempt: int = 0

    def tokens(self) -> int:
        return sum(len(message["content"]) for message in self.messages) // _CHARACTERS_PER_TOKEN + 1


class ChatModel(Protocol):
    """`settings` are those that decide a reply. The address is not one, since a server may move."""

    name: str
    settings: tuple[Any, ...]
    paid: bool
    budget: CallBudget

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
    model: str | None = None


class ServedChatModel:
    """A chat model behind an OpenAI-compatible server.

    An option that the server refuses is left out. The first reply settles which, so that all texts are asked alike.

    Args:
        api_key_variable, retries: see `Server`.
        json_schema: ask the server to hold the reply to its schema.
    """

    paid = True

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key_variable: str | None = None,
        concurrency: int = 8,
        timeout: float = 300,
        retries: int = 4,
        temperature: float = 0.7,
        json_schema: bool = True,
        budget: CallBudget | None = None,
    ) -> None:
        self.server = Server(base_url, api_key_variable, concurrency, timeout, retries)
        self.name, self.temperature, self.json_schema = model, temperature, json_schema
        self.budget = budget or CallBudget()
        self.settings: tuple[Any, ...] = (model, temperature, json_schema)
        self._refused: frozenset[str] | None = None

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        return self.server.each(self.ask, requests)

    def ask(self, request: Request) -> Reply:
        refused, settled = self._refused or frozenset(), self._refused is not None
        while True:
            try:
                response = self.server.post("/chat/completions", self._body(request, refused))
            except CallFailed as failed:
                named = [name for name in _OPTIONAL if name in failed.detail.lower() and name not in refused]
                refused = refused.union(named[:1])
                unlimited = {"max_tokens", "max_completion_tokens"} <= refused
                if settled or failed.failure != "rejected" or unlimited or not named:
                    return Reply(failed.failure, failed.detail)
            else:
                self._refused = refused if self._refused is None else self._refused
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

    paid = False

    def __init__(
        self,
        name: str,
        *,
        batch_size: int = 8,
        temperature: float = 0.7,
        trust_remote_code: bool = False,
        dtype: str | None = None,
        budget: CallBudget | None = None,
    ) -> None:
        if temperature <= 0 or batch_size < 1:
            raise ConfigError("A local oracle samples, so its temperature must be above 0, and its batch 1 or more.")
        self.name, self.temperature, self.batch_size = name, temperature, batch_size
        self.budget = budget or CallBudget()
        self.settings: tuple[Any, ...] = (name, temperature)
        self._loading = {"trust_remote_code": trust_remote_code, **({"dtype": dtype} if dtype else {})}

    @cached_property
    def model(self) -> LanguageModel:
        model, tokenizer = load_policy(self.name, **self._loading)
        if not tokenizer.chat_template:
            raise ModelError(f"{self.name} has no chat template, so it cannot follow instructions.")
        # A model that reasons first would spend the few tokens of its reply on that.
        return LanguageModel(model, tokenizer, template_arguments={"enable_thinking": False})

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        if not requests:
            return
        model, room, field = self.model, requests[0].max_tokens, TextField.of(requests[0].schema)
        rows = self._prompts([as_one_turn(request.messages) for request in requests], room)
        yield from ((number, Reply("too long")) for number in range(len(requests)) if number not in rows)
        for start, numbers in in_batches(list(rows), self.batch_size):
            asked, seed = [rows[number] for number in numbers], start + requests[0].attempt * len(requests)
            if field:
                samples = field.fill(model, asked, room, self.temperature, seed)
            else:
                drawn = model.continuations(asked, model.stops, room, self.temperature, seed, len(asked))
                samples = [_ended(model, *own) for own in zip(asked, drawn, strict=True)]
            for number, sample in zip(numbers, samples, strict=True):
                ending: Ending = "cut off" if sample.cut_off else "finished"
                yield number, Reply(ending, sample.text, len(sample.prompt_ids), len(sample.answer_ids))

    def weigh(self, options: Sequence[str], requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Like `answer`, but each reply is a JSON list of the model's probabilities for the `options`."""
        # A small model follows an instruction best when that comes last.
        rows = self._prompts([as_one_turn(request.messages[::-1]) for request in requests], 1)
        yield from ((number, Reply("too long")) for number in range(len(requests)) if number not in rows)
        for _, numbers in in_batches(list(rows), self.batch_size):
            logits = self.model.next_logits([rows[number] for number in numbers])[:, first_tokens(self.model, options)]
            for number, shares in zip(numbers, logits.cpu().double().softmax(1).tolist(), strict=True):
                yield number, Reply("finished", json.dumps(shares), len(rows[number]), 1)

    def _prompts(self, chats: Sequence[list[Message]], room: int) -> dict[int, Ids]:
        """The ids up to the start of the answer, by number, of the chats that leave `room` for it."""
        limit = (context_length(self.model.model.config) or inf) - room
        # Replies are short, so most of the work is in the prompts, and batches of one length save it.
        numbers = sorted(range(len(chats)), key=lambda number: len(chats[number][0]["content"]))
        rows = {number: self.model.prompt_ids(chats[number]) + self._empty_thought for number in numbers}
        return {number: ids for number, ids in rows.items() if len(ids) <= limit}

    @cached_property
    def _empty_thought(self) -> Ids:
        """What ends a thought that the template opens, or that the model opens with its first token."""
        tokenizer, prompt = self.model.tokenizer, self.model.prompt_ids("Is two and two four?")
        for opening in ([], self.model.next_logits([prompt]).argmax(1).tolist()):
            for tag, ending in _EMPTY_THOUGHTS.items():
                if tokenizer.decode(prompt + opening).rstrip().endswith(tag):
                    return opening + tokenizer.encode(ending, add_special_tokens=False)
        return []


def in_batches(items: Sequence[T], size: int) -> list[tuple[int, Sequence[T]]]:
    """Each batch, after the place of its first item."""
    return [(start, items[start : start + size]) for start in range(0, len(items), size)]


def _ended(model: LanguageModel, prompt: Ids, drawn: Ids) -> Sample:
    said = list(takewhile(lambda token: token not in model.stops, drawn))
    return Sample(prompt, said, model.decode(said, prompt), cut_off=said == drawn)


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
    read, written = (usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
    return Reply(ending, content_text({"content": message.content}), read, written, completion.model)
