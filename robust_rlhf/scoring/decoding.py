"""Drawing a policy's tokens from a shared cache, and reading them as text with reasoning and tool calls."""

import logging
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase

from robust_rlhf.scoring.batching import longrope_thresholds, pad, shares_prefixes
from robust_rlhf.scoring.encoding import Ids
from robust_rlhf.scoring.packing import say_once
from robust_rlhf.text.responses import END_THINK, THINK, opens_thought, read_response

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


class Past:
    """A model's KV cache for a batch of prompts. `visible` marks real tokens; `output` is the prompts'."""

    def __init__(self, model: PreTrainedModel, rows: Sequence[Ids], **options: Any) -> None:
        self.arguments: dict[str, Any] = {"use_cache": True}
        # A start that all share, such as a system prompt, is read once. Padding then lies inside a sliding window.
        shares = len(rows) > 1 and shares_prefixes(model, sys.maxsize) and not longrope_thresholds(model.config)
        start = list(commonprefix([row[:-1] for row in rows])) if shares else []
        if start:
            self._read(model, input_ids=torch.tensor([start], device=model.device), **options)
            self.cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long, device=model.device))
        ids, mask = pad([row[len(start) :] for row in rows], 0, model.device, side="left").values()
        self.visible = torch.nn.functional.pad(mask, (len(start), 0), value=1)
        positions = (self.visible.cumsum(dim=1) - 1).clamp(min=0)[:, len(start) :]
        self._read(model, input_ids=ids, attention_mask=self.visible, position_ids=positions, **options)

    def go_on(self, rows: Tensor) -> None:
        """Keep only `rows`, and count one more token in each."""
        rows = rows.to(self.visible.device)
        if rows.tolist() != list(range(len(self.visible))):
            self.cache.reorder_cache(rows)
        self.visible = torch.nn.functional.pad(self.visible[rows], (0, 1), value=1)

    def read_next(self, model: PreTrainedModel, rows: Tensor, tokens: Tensor, **options: Any) -> None:
        """Each of `rows`, which may repeat, goes on with its token."""
        self.go_on(rows)
        positions = self.visible.sum(dim=1, keepdim=True) - 1
        self._read(model, input_ids=tokens[:, None], attention_mask=self.visible, position_ids=positions, **options)

    def _read(self, model: PreTrainedModel, **inputs: Any) -> None:
        self.output = model(**inputs, **self.arguments)
        # The name of this argument differs between releases of `transformers`.
        name, self.cache = next(item for item in self.output.items() if isinstance(item[1], Cache))
        self.arguments[name] = self.cache


def continue_rows(
    model: PreTrainedModel,
    rows: Sequence[Ids],
    seeds: Sequence[int],
    *,
    stops: Collection[int],
    limit: int,
    temperature: float,
) -> list[Ids]:
    """Up to `limit` new tokens for each row. Each has its own random stream, so its batch makes no difference."""
    distinct = {ids: place for place, ids in enumerate(dict.fromkeys(map(tuple, rows)))}
    past = Past(model, list(map(list, distinct)), logits_to_keep=1)
    streams = [torch.Generator(model.device).manual_seed(seed) for seed in seeds]
    answers: list[Ids] = [[] for _ in rows]
    # `sources` says, for each unfinished row, which row of the last pass it continues.
    unfinished, sources = list(range(len(rows))), [distinct[tuple(row)] for row in rows]
    for length in range(1, limit + 1):
        logits = past.output.logits[sources, -1].float() / temperature
        tokens = _draw(logits, [streams[row] for row in unfinished])
        for row, token in zip(unfinished, tokens.tolist(), strict=True):
            answers[row].append(token)
        going = [place for place, row in enumerate(unfinished) if answers[row][-1] not in stops]
        if not going or length == limit:
            break
        past.read_next(model, torch.tensor([sources[place] for place in going]), tokens[going], logits_to_keep=1)
        unfinished, sources = [unfinished[place] for place in going], list(range(len(going)))
    return answers


def _draw(logits: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """The Gumbel trick, under which two similar policies with one seed mostly draw the same token."""
    noise = torch.empty_like(logits)
    for row, stream in zip(noise, streams, strict=True):
        row.uniform_(generator=stream)
    return (logits - noise.log_().neg_().log_()).argmax(dim=-1)
