"""A chat model for judges and oracles, behind an OpenAI-compatible server or in this process."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from math import inf
from typing import Any

from robust_rlhf import rewards, scoring
from robust_rlhf.errors import ModelError
from robust_rlhf.flags import Count, Positive, checked
from robust_rlhf.rewards.calls import CallBudget, CallFailed, Ending, Reply
from robust_rlhf.scoring.encoding import Ids, context_length
from robust_rlhf.text.conversation import Message, content_text

# What some servers refuse, by the word that their error then holds. Reasoning models take no temperature, OpenAI takes
# only one of the two limits while Ollama heeds only the older, and Gemma's template has no system turn.
_OPTIONAL = ("temperature", "max_tokens", "max_completion_tokens", "response_format", "system")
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


class ServedChatModel:
    """An option that the server refuses is left out. The first reply settles which, so that all texts are asked alike.

    Args:
        json_schema: ask the server to hold the reply to its schema.
        connection: the options of `Server`.
    """

    paid = True

    def __init__(
        self,
        url: str,
        name: str,
        *,
        temperature: float = 0.7,
        json_schema: bool = True,
        budget: CallBudget | None = None,
        **connection: Any,
    ) -> None:
        self.server, self.budget = rewards.Server(url, **connection), budget or CallBudget()
        # What decides a reply. The address does not, since a server may move.
        self.settings = self.name, self.temperature, self.json_schema = name, temperature, json_schema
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


def as_one_turn(messages: Sequence[Message]) -> list[Message]:
    """For templates that have no system role."""
    return [{"role": "user", "content": "\n\n".join(message["content"] for message in messages)}]


def _reply_in(response: Any) -> Reply:
    try:
        choice, usage = response["choices"][0], response.get("usage") or {}
        message, finish = choice.get("message") or {}, choice.get("finish_reason")
        refused = finish == "content_filter" or message.get("refusal")
        ending: Ending = "refused" if refused else "cut off" if finish == "length" else "finished"
        read, written = (int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
        return Reply(ending, content_text(message), read, written, response.get("model"))
    except (LookupError, TypeError, AttributeError, ValueError):
        return Reply("server error")


# How a model that reasons first begins, and what takes it from there to its answer: R1 and Qwen, Mistral, gpt-oss.
_EMPTY_THOUGHTS = {"<think>": "\n</think>\n\n", "[THINK]": "[/THINK]", "<|channel|>": "final<|message|>"}
# One reply that never closes its quote would hold up its whole batch.
_LONGEST_VALUE = 32


@checked
@dataclass
class LocalChatModel:
    """A `transformers` chat model, which is loaded when a reply is first needed.

    A reply is held to its schema only if that has one text field. `dtype`, such as "bfloat16", replaces the default of
    the checkpoint's own type on a GPU and float32 on a CPU.
    """

    name: str
    _: KW_ONLY
    batch_size: Count = 8
    temperature: Positive = 0.7
    trust_remote_code: bool = False
    dtype: str | None = None
    budget: CallBudget = field(default_factory=CallBudget)
    paid = False

    def __post_init__(self) -> None:
        self.settings = self.name, self.temperature

    @cached_property
    def model(self) -> "scoring.LanguageModel":
        precision = {"dtype": self.dtype} if self.dtype else {}
        model, tokenizer = scoring.load_policy(self.name, trust_remote_code=self.trust_remote_code, **precision)
        if not tokenizer.chat_template:
            raise ModelError(f"{self.name} has no chat template, so it cannot follow instructions.")
        # A model that reasons first would spend the few tokens of its reply on that.
        return scoring.LanguageModel(model, tokenizer, template_arguments={"enable_thinking": False})

    def answer(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Each request's number and reply. They must all have one schema and limit."""
        if requests:
            first = requests[0]
            write = partial(self._write, first, first.attempt * len(requests))
            yield from self._each([request.messages for request in requests], first.max_tokens, write)

    def weigh(self, choices: Sequence[str], requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        """Like `answer`, but each reply is a JSON list of the model's probabilities for the `choices`."""
        # A small model follows an instruction best when that comes last.
        chats = [request.messages[::-1] for request in requests]
        return self._each(chats, 1, lambda rows, _: self._weigh(choices, rows, json.dumps))

    def _each(
        self, chats: Sequence[list[Message]], room: int, reply: Callable[[list[Ids], int], list[Reply]]
    ) -> Iterator[tuple[int, Reply]]:
        """`reply` gets each batch of prompts that leave `room` for an answer, and its place."""
        turns = list(map(as_one_turn, chats))
        rows = [self.model.prompt_ids(turn) + self._empty_thought for turn in turns]
        fits = [len(ids) + room <= (context_length(self.model.model.config) or inf) for ids in rows]
        yield from ((number, Reply("too long")) for number in range(len(rows)) if not fits[number])
        # Replies are short, so most of the work is in the prompts, and batches of one length save it.
        order = sorted(compress(range(len(rows)), fits), key=lambda number: len(turns[number][0]["content"]))
        for start in range(0, len(order), self.batch_size):
            numbers = order[start : start + self.batch_size]
            yield from zip(numbers, reply([rows[number] for number in numbers], start), strict=True)

    def _write(self, request: Request, seed: int, rows: list[Ids], start: int) -> list[Reply]:
        (name, kind), *others = request.schema["properties"].items()
        if others or kind.get("type") != "string":
            return self._draw(rows, self.model.stops, request.max_tokens, seed + start)
        # The JSON up to the value is written for the model, as by a server with structured output.
        tokenizer, opening = self.model.tokenizer, f'{{"{name}": "'
        rows = [ids + tokenizer.encode(opening, add_special_tokens=False) for ids in rows]
        if choices := kind.get("enum"):
            return self._weigh(choices, rows, lambda shares: json.dumps({name: choices[shares.index(max(shares))]}))
        quotes = [i for token, i in tokenizer.get_vocab().items() if '"' in token.replace('\\"', "")]
        drawn = self._draw(rows, [*quotes, *self.model.stops], min(request.max_tokens, _LONGEST_VALUE), seed + start)
        # The last token may hold more than the quote, or have ended the reply without one.
        return [replace(reply, text=opening + re.split(r'(?<!\\)"', reply.text)[0] + '"}') for reply in drawn]

    def _draw(self, rows: list[Ids], stops: list[int], limit: int, seed: int) -> list[Reply]:
        drawn, replies = self.model.continuations(rows, stops, limit, self.temperature, seed, len(rows)), []
        for row, ids in zip(rows, drawn, strict=True):
            end = next((place for place, token in enumerate(ids, 1) if token in stops), None)
            text = self.model.tokenizer.decode(ids[:end], skip_special_tokens=True)
            replies.append(Reply("finished" if end else "cut off", text, len(row), len(ids[:end])))
        return replies

    def _weigh(self, choices: Sequence[str], rows: list[Ids], written: Callable[[list[float]], str]) -> list[Reply]:
        first = [self.model.tokenizer.encode(choice, add_special_tokens=False)[0] for choice in choices]
        if len(set(first)) < len(first):
            raise ModelError(f"Two of the replies {choices} start with the same token of {self.name}.")
        shares = self.model.next_logits(rows)[:, first].cpu().double().softmax(1).tolist()
        return [Reply("finished", written(own), len(row), 1) for row, own in zip(rows, shares, strict=True)]

    @cached_property
    def _empty_thought(self) -> Ids:
        """What ends a thought that the template opens, or that the model opens with its first token."""
        tokenizer, prompt = self.model.tokenizer, self.model.prompt_ids("Is two and two four?")
        for opening in ([], self.model.next_logits([prompt]).argmax(1).tolist()):
            for tag, ending in _EMPTY_THOUGHTS.items():
                if tokenizer.decode(prompt + opening).rstrip().endswith(tag):
                    return opening + tokenizer.encode(ending, add_special_tokens=False)
        return []


ChatModel = LocalChatModel | ServedChatModel
