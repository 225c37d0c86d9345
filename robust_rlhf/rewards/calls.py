"""Calls to servers and judges cost money, so they are counted, capped and cached in one place."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from huggingface_hub import cached_assets_path

from robust_rlhf.errors import ConfigError
from robust_rlhf.progress import track
from robust_rlhf.rewards.chat import UNANSWERED, Reply
from robust_rlhf.rewards.replies import reply_cache

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_FIRST_TRIES, _FAILURES_IN_A_ROW = 8, 64


@dataclass
class CallBudget:
    """A count of the calls that served rewards and judges make, with an optional cap. Rewards may share one.

    Attributes:
        max_calls: after so many calls, no more are made, and the remaining texts get no score.
        dry_run: count the calls without making them. The scores are then placeholders.
        cache_dir: where replies are kept. The default is in the Hugging Face assets cache.
        spent: calls, tokens, cached replies, and the requests that were over the cap.

    Examples:
        ```python
        budget = CallBudget(max_calls=1000)
        grader = {"kind": "judge", "model": "POLICY", "rubric": ["The answer is correct."]}
        as_reward(grader, budget=budget).score(prompts, completions)
        print(budget)
        ```
    """

    max_calls: int | None = None
    dry_run: bool = False
    cache_dir: str | Path | None = None
    spent: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        if self.max_calls is not None and self.max_calls < 1:
            raise ConfigError("max_calls must be 1 or more. To count the calls without making any, use dry_run.")

    @property
    def left(self) -> int | None:
        return None if self.max_calls is None or self.dry_run else max(0, self.max_calls - self.spent["calls"])

    @property
    def is_exhausted(self) -> bool:
        return self.spent["over the cap"] > 0

    def __str__(self) -> str:
        calls, tokens, cached = (self.spent[name] for name in ("calls", "tokens", "cached replies"))
        if self.dry_run:
            return (
                f"This would take {calls:,} calls and about {tokens:,} tokens, with {cached:,} replies from the cache."
            )
        return f"{calls:,} calls took {tokens:,} tokens, and {cached:,} replies came from the cache."


class Caller(Generic[T, R]):
    """One reward's calls. It stops the command if the first ones, or very many in a row, give nothing usable.

    Args:
        ask: sends requests, and gives the number and the reply of each as it arrives.
        read: the result in a reply, or None if there is none. Only replies that have one are cached.
        per_call: how many requests `ask` sends in one call.
    """

    def __init__(
        self,
        name: str,
        budget: CallBudget | None,
        ask: Callable[[Sequence[T]], Iterator[tuple[int, Reply]]],
        read: Callable[[Reply], R | None],
        per_call: int = 1,
    ) -> None:
        self.name, self.budget, self._ask, self._read, self._per_call = (
            name,
            budget or CallBudget(),
            ask,
            read,
            per_call,
        )
        self.failures: Counter[str] = Counter()
        self._answered, self._in_a_row = 0, 0
        self._counted: set[str] = set()

    def results(self, requests: Sequence[T], keys: Sequence[str], tokens: Sequence[int]) -> list[R | None]:
        """A result for each request. `keys` identify them in the cache, and `tokens` are estimates of their sizes."""
        budget = self.budget
        with reply_cache(Path(budget.cache_dir or cached_assets_path("robust_rlhf", "replies"))) as cache:
            replies = cache.get(keys)
            budget.spent["cached replies"] += len(replies)
            self._answered += len(replies)
            new = list({key: row for row, key in enumerate(keys) if key not in replies}.values())
            if budget.dry_run:
                new = [row for row in new if keys[row] not in self._counted]
                self._counted.update(keys)
                budget.spent.update(calls=self._calls_for(len(new)), tokens=sum(tokens[row] for row in new))
                new = []
            for row, reply in self._send(requests, new, tokens):
                cache.add(keys[row], replies.setdefault(keys[row], reply))
        return [self._read(replies[key]) if key in replies else None for key in keys]

    def fresh(self, request: T, tokens: int) -> R | None:
        """The result of one request that is not looked up, to see that the server answers now."""
        if self.budget.dry_run:
            self.budget.spent.update(calls=1, tokens=tokens)
            return None
        self._answered = 0
        return next((self._read(reply) for _, reply in list(self._send([request], [0], [tokens]))), None)

    def notes(self) -> list[str]:
        notes = [f"{count:,} requests to {self.name} gave no score: {why}" for why, count in self.failures.items()]
        if self.budget.is_exhausted:
            notes.append(
                f"The cap of {self.budget.max_calls:,} calls was reached, so some texts have no score. Run again to "
                "measure more: the replies so far are cached."
            )
        return notes

    def _calls_for(self, requests: int) -> int:
        return -(-requests // self._per_call)

    def _send(self, requests: Sequence[T], rows: list[int], tokens: Sequence[int]) -> Iterator[tuple[int, Reply]]:
        """The usable replies to the `rows` of `requests` that the cap allows."""
        spent, failed_before = self.budget.spent, self.failures.total()
        allowed = rows if self.budget.left is None else rows[: self.budget.left * self._per_call]
        spent.update({"calls": self._calls_for(len(allowed)), "over the cap": len(rows) - len(allowed)})
        first = 0 if self._answered else max(_FIRST_TRIES, self._per_call)
        why = ""
        for block in filter(None, (allowed[:first], allowed[first:])):
            for _, (place, reply) in zip(track(block, self.name), self._ask([requests[r] for r in block]), strict=True):
                if reply.ending not in UNANSWERED:
                    spent["tokens"] += reply.prompt_tokens + reply.reply_tokens or tokens[block[place]]
                if self._read(reply) is not None:
                    self._answered, self._in_a_row = self._answered + 1, 0
                    yield block[place], reply
                    continue
                self.failures[why := _why_unusable(reply)] += 1
                self._in_a_row += 1
                if self._in_a_row >= _FAILURES_IN_A_ROW * self._per_call:
                    raise ConfigError(f"{self.name} failed on {self._in_a_row} requests in a row: {why}")
            if not self._answered:
                raise ConfigError(f"{self.name} gave no usable score in its first calls: {why}")
        if failed := self.failures.total() - failed_before:
            reasons = " ".join(self.failures)
            logger.warning("%s gave no score for %d of %d requests: %s", self.name, failed, len(allowed), reasons)


def _why_unusable(reply: Reply) -> str:
    """The text of an unanswered request's reply is our own explanation."""
    if reply.ending in UNANSWERED:
        return reply.text or f"{reply.ending}."
    if reply.ending == "cut off":
        return "the reply was cut off. A model that reasons first needs a higher max_tokens."
    return "it refused." if reply.ending == "refused" else "the reply was empty, or not in the form that was asked for."
