"""Plain sampling that reads a repeated prompt once, and stops computing an answer when it ends."""

import sys
from collections.abc import Collection, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from robust_rlhf.scoring.architectures import shares_prefixes
from robust_rlhf.scoring.batching import longrope_thresholds, pad
from robust_rlhf.scoring.encoding import Ids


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
