"""A chat model in this process, for judges and oracles."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from math import inf

from robust_rlhf import scoring
from robust_rlhf.conversation import Message
from robust_rlhf.errors import ModelError
from robust_rlhf.flags import Count, Positive, checked
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.chat import Request, ServedChatModel, as_one_turn
from robust_rlhf.rewards.replies import Reply
from robust_rlhf.scoring.encoding import Ids, context_length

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
