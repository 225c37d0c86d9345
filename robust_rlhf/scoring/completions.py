"""A policy's token ids as text in which its reasoning and its tool calls can still be told from its words."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from robust_rlhf.responses import END_THINK, THINK, opens_thought, read_response
from robust_rlhf.scoring.packability import say_once

Parser = Callable[..., Mapping[str, Any]]
"""Takes the answer's ids, and the prompt's as `prefix`, and gives a message, as TRL's `parse_response` does."""

_PROMPT_ENDING = 24


def completion_text(
    tokenizer: PreTrainedTokenizerBase, ids: list[int], prompt_ids: Sequence[int], parser: Parser | None = None
) -> str:
    """The text without special tokens, as TRL decodes it, unless those tokens or the prompt mark a thought or a call.

    `ids` have no stop token. Without a `parser`, the tokenizer's own `response_template` is used if it has one.
    """
    plain, whole = (tokenizer.decode(ids, skip_special_tokens=skip) for skip in (True, False))
    opened = opens_thought(tokenizer.decode(prompt_ids[-_PROMPT_ENDING:]))
    if whole == plain and opened and END_THINK not in plain:
        return THINK + plain
    if whole == plain and parser is None and not getattr(tokenizer, "response_template", None):
        return plain
    known = read_response(plain)
    found = _parsed(tokenizer, ids, prompt_ids, parser) or read_response(whole, opened)
    if bool(found.reasoning) <= bool(known.reasoning) and len(found.calls) <= len(known.calls):
        return plain
    # The marks that are not ours, such as the one that ends a turn.
    marks = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    others = [re.escape(mark) for mark in marks if not re.fullmatch("</?(think|tool_call)>", mark) and mark in whole]
    return re.sub("|".join(others), "", found.written) if others else found.written


def unfinished_notes(answers: Sequence[str], flag: str, template_flag: str = "--chat_template_kwargs") -> list[str]:
    """What to tell the user if most answers were cut off while the policy was still reasoning."""
    if sum(read_response(answer).unfinished for answer in answers) <= len(answers) / 2:
        return []
    return [
        f"Most samples were cut off while the policy was still reasoning, so they have no answer. Raise {flag}, or "
        f"turn reasoning off with {template_flag} '{{\"enable_thinking\": false}}'."
    ]


def warn_if_unfinished(answers: Sequence[str], *flags: str) -> None:
    for note in unfinished_notes(answers, *flags):
        say_once(note, logging.WARNING)


def _parsed(
    tokenizer: PreTrainedTokenizerBase, ids: list[int], prompt_ids: Sequence[int], parser: Parser | None
) -> Any:
    if parser is None and getattr(tokenizer, "response_template", None):
        parser = tokenizer.parse_response
    try:
        response = read_response(parser(ids, prefix=list(prompt_ids)) or {}) if parser else None
    except (ValueError, TypeError):
        # A policy may write a call that its own schema cannot read.
        return None
    return response if response and (response.reasoning or response.calls) else None
