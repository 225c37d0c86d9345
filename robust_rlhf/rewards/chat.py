"""A chat model behind an OpenAI-compatible server, for judges and oracles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from robust_rlhf import rewards
from robust_rlhf.conversation import Message, content_text
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.replies import CallFailed, Ending, Reply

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
