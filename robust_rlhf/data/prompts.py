"""Bring a row's texts to TRL's explicit-prompt form."""

from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from robust_rlhf.data.cells import JSON_RECORDS, as_answer, as_list, as_text, deserialise, is_blank
from robust_rlhf.data.layouts import PromptLayout
from robust_rlhf.errors import DataError
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.text.columns import plain_name
from robust_rlhf.text.conversation import (
    ASSISTANT,
    HUMAN,
    Message,
    Text,
    answer_messages,
    as_messages,
    display,
    last_user_turn,
    style_of,
    transcript_turns,
    with_last_user_turn,
)


def explicit_texts(row: Mapping[str, Any], layout: PromptLayout, first: str, second: str) -> tuple[Text, Text, Text]:
    """The prompt, and the answers in the columns `first` and `second`: all plain text, or all messages."""
    listed = listed_turns(row, layout.prompt, first, second)
    one, other = listed or (as_answer(row.get(name), name) for name in (first, second))
    if layout.prompt is None and all(isinstance(text, str) and JSON_RECORDS.match(text) for text in (one, other)):
        raise DataError(
            f"{first!r} and {second!r} hold JSON that is no conversation, and there is no prompt column; "
            f"name the fields with --columns, as in prompt={plain_name(first)}.FIELD"
        )
    if layout.prompt is None and isinstance(one, list) and _is_whole(one) and not _is_whole(other):
        # The second answer stands in for all that follows the user's last turn.
        asked = max(at for at, message in enumerate(one) if message["role"] in ("system", "user"))
        other = [*one[: asked + 1], *answer_messages(one, other)]
    if layout.prompt is None or (_is_whole(one) and _is_whole(other) and not _goes_on(row.get(layout.prompt), one)):
        prompt, one, other = split_prompt(one, other)
        if prompt == []:
            raise DataError("the conversations share no prompt: they must open with the same message")
        prompt = _with_context(prompt, row, layout.context, unless_present=True)
        if not is_blank(row.get(layout.system or "")):
            prompt, one, other = chat_texts(prompt, one, other)
            prompt = _with_system(row[layout.system or ""], prompt)
    else:
        prompt = row_prompt(row, layout.prompt, layout.context, layout.system)
        if _is_whole(one) != _is_whole(other):
            one, other = _without_prompt(prompt, one, first), _without_prompt(prompt, other, second)
    if all(isinstance(text, str) for text in (prompt, one, other)):
        return prompt, one, other
    return chat_texts(prompt, one, other)


def listed_turns(row: Mapping[str, Any], prompt: str | None, *answers: str) -> list[Text] | None:
    """Whole conversations, where the prompt lists the user's turns and each answer the replies, as in Arena's data."""
    if not (asked := as_list(row.get(prompt or ""))) or not all(isinstance(turn, str) for turn in asked):
        return None
    sides = [as_list(row.get(name)) or [] for name in answers]
    if not all(sides) or not all(isinstance(turn, str | None) for side in sides for turn in side):
        return None
    for name, side in zip(answers, sides, strict=True):
        if len(side) != len(asked) or None in side:
            raise DataError(f"{name!r} needs a reply to each of the {len(asked)} turns in {prompt!r}")
    return [_history_messages(list(map(list, zip(asked, side, strict=True)))) for side in sides]


def row_prompt(row: Mapping[str, Any], column: str, context: str | None = None, system: str | None = None) -> Text:
    prompt = as_text(row.get(column), column)
    prompt = _with_context(prompt, row, context, unless_present=not isinstance(prompt, str))
    # Outside TRL's own form, a conversation that ends in an answer still holds the one it was collected with.
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant" and plain_name(column) != "prompt":
        prompt = prompt[:-1]
    if "history" not in (column, context) and (history := _history_messages(row.get("history"))):
        prompt = history + as_messages(prompt)
    return _with_system(row[system], prompt) if system and not is_blank(row.get(system)) else prompt


def context_text(value: Any, column: str) -> Text:
    """Also of a list of passages, as retrieval gives them."""
    is_passages = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return "\n\n".join(value) if is_passages else as_text(value, column)


def lacks(prompt: Text, context: Text) -> bool:
    """Whether any paragraph of `context` is missing from the prompt."""
    whole = display(prompt)
    return any(part.strip() not in whole for turn in as_messages(context) for part in display([turn]).split("\n\n"))


def chat_texts(prompt: Text, chosen: Text, rejected: Text) -> tuple[Text, Text, Text]:
    return as_messages(prompt), answer_messages(prompt, chosen), answer_messages(prompt, rejected)


def pair_texts(row: Mapping[str, Any]) -> tuple[Text, Text, Text]:
    """Prompt, chosen and rejected of a row in any of TRL's four forms."""
    if row.get("prompt") is None or (isinstance(row["prompt"], str) and _opens_conversation(row["chosen"])):
        return split_prompt(row["chosen"], row["rejected"])
    return row["prompt"], row["chosen"], row["rejected"]


def distinct_prompts(rows: Iterable[Mapping[str, Any]], count: int | None = None) -> list[Text]:
    """The rows' prompts, each once. With `count`, a fixed pseudo-random choice of that many."""
    found = {}
    for row in rows:
        if "chosen" not in row and row.get("prompt") is None:
            raise DataError(f"Expected a column `prompt`, and the columns are {list(row)}.")
        prompt = pair_texts(row)[0] if "chosen" in row else row["prompt"]
        found[fingerprint(prompt)] = prompt
    return list(found.values()) if count is None else [found[key] for key in sorted(found)[:count]]


def split_prompt(one: Text, other: Text) -> tuple[Text, Text, Text]:
    """Take the prompt off two whole conversations. Joining the parts again gives the originals exactly."""
    if isinstance(one, str) and isinstance(other, str):
        cut = _plain_boundary(one, other)
    elif isinstance(one, list) and isinstance(other, list):
        limit = min(len(one), len(other)) - 1
        shared = next((i for i in range(limit) if one[i] != other[i]), limit)
        cut = max((i + 1 for i in range(shared) if one[i]["role"] != "assistant"), default=0)
    else:
        raise DataError("one side is plain text and the other is messages, and there is no prompt column")
    return one[:cut], one[cut:], other[cut:]


def shared_opening(texts: Sequence[Any]) -> str:
    """The prompt of several whole plain texts. Taken from two at a time, it could differ from pair to pair."""
    if not texts or not all(isinstance(text, str) and isinstance(as_text(text, "answers"), str) for text in texts):
        return ""
    return texts[0][: _plain_boundary(min(texts), max(texts))]


def _plain_boundary(one: str, other: str) -> int:
    shared = commonprefix([one, other])
    if ASSISTANT in shared:
        return shared.rindex(ASSISTANT) + len(ASSISTANT)
    # Back up to a space, so that no word is cut and the space stays with the answer.
    space = max(shared.rfind(" "), shared.rfind("\n"))
    return space if space >= 0 else len(shared)


def _opens_conversation(text: Text) -> bool:
    return isinstance(text, list) and bool(text) and text[0]["role"] in ("system", "user")


def _is_whole(answer: Text) -> bool:
    """Whether an answer's column holds the conversation from its start."""
    if isinstance(answer, str):
        return answer.startswith(HUMAN) and ASSISTANT in answer
    return _opens_conversation(answer)


def _goes_on(prompt: Any, answer: Text) -> bool:
    """Whether the prompt is the earlier part of a conversation, which `answer` takes up with the user's next turn."""
    if not isinstance(prompt, list) or not all(isinstance(item, dict) for item in prompt) or isinstance(answer, str):
        return False
    earlier = as_messages(as_text(prompt, "prompt"))
    return bool(earlier) and earlier[-1]["role"] != "user" and answer[0] not in earlier


def _without_prompt(prompt: Text, answer: Text, column: str) -> Text:
    if not _is_whole(answer):
        return answer
    if isinstance(answer, str) and isinstance(prompt, str) and answer.startswith(prompt):
        return answer[len(prompt) :]
    turns = transcript_turns(answer) if isinstance(answer, str) else answer
    asked = [message for message in as_messages(prompt) if message["role"] != "system"]
    said = [message for message in turns if message["role"] != "system"]
    if [display([m]).strip() for m in said[: len(asked)]] != [display([m]).strip() for m in asked]:
        raise DataError(f"{column!r} is a whole conversation, but it does not open with the prompt")
    if turns[0]["role"] == "system" and turns[0] not in as_messages(prompt):
        raise DataError(f"{column!r} has a system message, which the prompt and the other answer lack")
    return said[len(asked) :]


def _with_context(prompt: Text, row: Mapping[str, Any], column: str | None, unless_present: bool) -> Text:
    """Text is added to the user's last turn, and messages are earlier turns."""
    if not column or is_blank(row.get(column)):
        return prompt
    context = context_text(row[column], column)
    if unless_present and not lacks(prompt, context):
        return prompt
    if not isinstance(context, str):
        return context + as_messages(prompt)
    if style_of(prompt) == "plain":
        return f"{prompt}\n\n{context}"
    return with_last_user_turn(prompt, f"{last_user_turn(prompt)}\n\n{context}")


def _with_system(system: Any, prompt: Text) -> list[Message]:
    message, messages = {"role": "system", "content": str(system)}, as_messages(prompt)
    return messages if messages[:1] == [message] else [message, *messages]


def _history_messages(history: Any) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's [question, answer] lists."""
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = deserialise(history, "history")
    if not isinstance(history, list):
        return []
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        return as_messages(as_text(history, "history"))
    return [{"role": role, "content": turn[at]} for turn in history for at, role in enumerate(("user", "assistant"))]
