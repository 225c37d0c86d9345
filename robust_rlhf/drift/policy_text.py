"""The policy's own part of a logged completion, which may also hold padding and what an environment replied."""

import re

from robust_rlhf.conversation import Text

_FEEDBACK_TAGS = "tool_response|tool_result|tool_output|observation|information|env_feedback|environment|feedback"
_OTHERS = "user|tool|system|ipython|observation|environment"
# Each runs to the policy's next turn. An unclosed one runs to the end, which also keeps the search linear.
_FEEDBACK = re.compile(
    rf"<\|im_start\|>(?:{_OTHERS})\b.*?(?:<\|im_start\|>assistant\n?|\Z)"
    rf"|<\|start_header_id\|>(?:{_OTHERS})<.*?(?:assistant<\|end_header_id\|>|\Z)"
    rf"|<start_of_turn>(?:{_OTHERS})\b.*?(?:<start_of_turn>model\n?|\Z)"
    rf"|<(?P<tag>{_FEEDBACK_TAGS})>.*?(?:</(?P=tag)>|\Z)",
    re.DOTALL,
)
# With the special tokens stripped, only the speakers' names are left. Llama's follow the text with no break.
_BARE_TURNS = (
    (re.compile(rf"\n(?:{_OTHERS})\n"), re.compile(r"\n(?:assistant|model)\n")),
    (re.compile(r"(?<=\S)(?:ipython|(?<!\w)user)\n\n"), re.compile(r"assistant\n\n")),
)
_PADDING = re.compile(
    r"(?:<\|(?:endoftext|end_of_text|im_end|eot_id|eom_id|end|pad|finetune_right_pad_id)\|>|<pad>|\[PAD\]|<eos>"
    r"|<end_of_turn>|<\uff5c(?:end\u2581of\u2581sentence|\u2581pad\u2581)\uff5c>)(?:\n\Z)?"
)
_ANSWER_START = re.compile(
    r"<\|im_start\|>assistant\n|assistant<\|end_header_id\|>|<start_of_turn>model\n|\n(?:assistant|model)\n|Assistant:"
)


def without_feedback(completion: Text, pattern: re.Pattern[str] | None = None) -> tuple[Text, bool]:
    """The completion less padding and other speakers' turns, and whether it had such turns.

    `pattern` matches feedback that is written in another way.
    """
    if not isinstance(completion, str):
        own = [message for message in completion if message["role"] == "assistant"]
        cleaned = [without_feedback(message["content"], pattern) for message in own]
        messages = [{**message, "content": text} for message, (text, _) in zip(own, cleaned, strict=True)]
        return messages, len(own) < len(completion) or any(found for _, found in cleaned)
    text, found = pattern.subn("\n", completion) if pattern else (completion, 0)
    text, usual = _FEEDBACK.subn("\n", text)
    for opening, closing in _BARE_TURNS:
        # A name alone on its line may be the policy's own word, so it counts only if the policy's turn follows.
        *turns, last = closing.split(text)
        if any(map(opening.search, turns)):
            text, usual = "\n".join([*(opening.split(turn, 1)[0] for turn in turns), last]), usual + 1
    # `</s>` is also HTML, so it counts as padding only where nothing opens it.
    text = text if "<s>" in text else text.replace("</s>", "")
    return _PADDING.sub("", text), found + usual > 0


def split_exchange(text: str) -> tuple[str, str] | None:
    """The prompt and the answer of a text that holds both, as OpenRLHF logs it. None if nothing marks the answer."""
    marks = list(_ANSWER_START.finditer(text))
    return (text[: marks[-1].start()], text[marks[-1].end() :]) if marks else None
