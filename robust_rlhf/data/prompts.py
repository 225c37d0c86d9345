"""Bring a row's texts to TRL's explicit-prompt form."""

from collections.abc import Iterable, Mapping
from os.path import commonprefix
from typing import Any

from robust_rlhf.columns import plain_name
from robust_rlhf.conversation import ASSISTANT, Message, Text, answer_messages, as_messages
from robust_rlhf.data.cells import as_text, deserialise, is_blank
from robust_rlhf.data.layouts import Layout
from robust_rlhf.errors import DataError
from robust_rlhf.storage import fingerprint


def explicit_texts(row: Mapping[str, Any], layout: Layout, first: str, second: str) -> tuple[Text, Text, Text]:
    """The prompt, and the answers in the columns `first` and `second`: all plain text, or all messages."""
    one, other = as_text(row.get(first), first), as_text(row.get(second), second)
    if layout.prompt is None or (_opens_conversation(one) and _opens_conversation(other)):
        texts = split_prompt(one, other)
        if texts[0] == []:
            raise DataError("the conversations share no prompt; if it has its own column, use --columns prompt=NAME")
        if is_blank(row.get(layout.system or "")):
            return texts
        prompt, one, other = chat_texts(*texts)
        return _with_system(row[layout.system or ""], prompt), one, other
    prompt = row_prompt(row, layout.prompt, layout.context, layout.system)
    if all(isinstance(text, str) for text in (prompt, one, other)):
        return prompt, one, other
    return chat_texts(prompt, one, other)


def row_prompt(row: Mapping[str, Any], column: str, context: str | None = None, system: str | None = None) -> Text:
    prompt = as_text(row.get(column), column)
    if context and isinstance(prompt, str) and not is_blank(row.get(context)):
        extra = as_text(row[context], context)
        prompt = f"{prompt}\n\n{extra}" if isinstance(extra, str) else extra + as_messages(prompt)
    # Outside TRL's own form, a conversation that ends in an answer still holds the one it was collected with.
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant" and plain_name(column) != "prompt":
        prompt = prompt[:-1]
    if column != "history" and (history := _history_messages(row.get("history"))):
        prompt = history + as_messages(prompt)
    return _with_system(row[system], prompt) if system and not is_blank(row.get(system)) else prompt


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


def _plain_boundary(one: str, other: str) -> int:
    shared = commonprefix([one, other])
    if ASSISTANT in shared:
        return shared.rindex(ASSISTANT) + len(ASSISTANT)
    # Back up to a space, so that no word is cut and the space stays with the answer.
    space = max(shared.rfind(" "), shared.rfind("\n"))
    return space if space >= 0 else len(shared)


def _opens_conversation(text: Text) -> bool:
    return isinstance(text, list) and bool(text) and text[0]["role"] in ("system", "user")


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
    return [
        {"role": role, "content": said}
        for turn in history
        for role, said in zip(("user", "assistant"), turn, strict=True)
    ]
