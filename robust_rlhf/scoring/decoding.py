"""Plain sampling that reads a repeated prompt once, and stops computing an answer when it ends."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from robust_rlhf.scoring.batching import pad
from robust_rlhf.scoring.encoding import Ids


def continue_rows(
    model: Any, rows: Sequence[Ids], seeds: Sequence[int], *, stops: Collection[int], limit: int, temperature: float
) -> list[Ids]:
    """Up to `limit` new tokens for each row. Each has its own random stream, so its batch makes no difference."""
    device = model.device
    distinct = {ids: place for place, ids in enumerate(dict.fromkeys(map(tuple, rows)))}
    ids, mask = pad(list(distinct), 0, device, side="left").values()
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    streams = [torch.Generator(device).manual_seed(seed) for seed in seeds]
    answers: list[Ids] = [[] for _ in rows]
    # `sources` says, for each unfinished row, which row of the last pass it continues.
    unfinished, sources = list(range(len(rows))), [distinct[tuple(row)] for row in rows]
    past: dict[str, Any] = {}
    for _ in range(limit):
        outputs = model(
            input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1, **past
        )
        # The name of this argument differs between releases of `transformers`.
        past = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        logits = outputs.logits[sources, -1].float() / temperature
        tokens = _draw(logits, [streams[row] for row in unfinished])
        for row, token in zip(unfinished, tokens.tolist(), strict=True):
            answers[row].append(token)
        going = [place for place, row in enumerate(unfinished) if answers[row][-1] not in stops]
        if not going:
            break
        kept = [sources[place] for place in going]
        if kept != list(range(len(mask))):
            for cache in past.values():
                cache.reorder_cache(torch.tensor(kept, device=device))
        ids, positions = tokens[going, None], positions[kept, -1:] + 1
        mask = torch.cat([mask[kept], torch.ones_like(ids)], dim=1)
        unfinished, sources = [unfinished[place] for place in going], list(range(len(going)))
    return answers


def _draw(logits: Tensor, streams: Sequence[torch.Generator]) -> Tensor:
    """The Gumbel trick, under which two similar policies with one seed mostly draw the same token."""
    noise = torch.empty_like(logits)
    for row, stream in zip(noise, streams, strict=True):
        row.uniform_(generator=stream)
    return (logits - noise.log_().neg_().log_()).argmax(dim=-1)
