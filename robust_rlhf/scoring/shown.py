"""What a reward model is shown of an answer's reasoning and tool calls."""

import re
from collections.abc import Callable
from typing import Any, Literal

from robust_rlhf.conversation import Message, Text, assistant_text
from robust_rlhf.responses import END_THINK, REASONING_FIELDS, THINK, content_text, read_response, written_calls

Reasoning = Literal["template", "show", "hide"]
"""Whether a reward model reads the reasoning: as its template has it, always, or never."""

_SLOT = "\ue000{}\ue001"


def without_reasoning(prompt: Text, answer: Text) -> Text:
    if isinstance(answer, str):
        said, thought = assistant_text(prompt, answer)
        # The space that joins a plain answer to its prompt stays.
        return answer[: len(answer) - len(answer.lstrip())] + said if thought or "think>" in answer else answer
    return [_with_content(turn, "") if _thinks(turn) else turn for turn in answer]


def bare_answer(prompt: Text, answer: Text, reasoning: Reasoning) -> str:
    """For a model that reads no messages."""
    said, thought = assistant_text(prompt, answer)
    return f"{THINK}{thought}{END_THINK}{said}" if thought and reasoning == "show" else said


def with_calls_in_content(messages: list[Message], template: Any) -> list[Message]:
    """A template that knows nothing of `tool_calls` would leave them out."""
    if not any(message.get("tool_calls") for message in messages) or "tool_calls" in str(template):
        return messages
    return [turn | {"content": content_text(turn) + written_calls(turn)} for turn in messages]


def rendered_with_reasoning(
    render: Callable[[list[Message]], str], prompt: list[Message], answer: list[Message]
) -> str:
    """Many templates drop a thought. Each such one is put back before its turn's words, once the template has run."""
    text = render(prompt + answer)
    thoughts = {at: read_response(turn).reasoning for at, turn in enumerate(answer) if _thinks(turn)}
    if not (lost := {at: thought for at, thought in thoughts.items() if thought not in text}):
        return text
    marked = [_with_content(turn, _SLOT.format(at)) if at in lost else turn for at, turn in enumerate(answer)]
    slots = {_SLOT.format(at): f"{THINK}{thought}{END_THINK}" for at, thought in lost.items()}
    return re.sub("|".join(slots), lambda slot: slots[slot[0]], render(prompt + marked))


def _thinks(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(read_response(turn).reasoning or "think>" in content_text(turn))


def _with_content(turn: Message, opening: str) -> Message:
    """The turn with `opening` in the place of its reasoning."""
    kept = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    return kept | {"content": opening + read_response(content_text(turn)).answer.lstrip()}
