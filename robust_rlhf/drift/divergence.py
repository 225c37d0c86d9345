"""Exact KL divergence from the starting policy, and a snapshot of that start."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.special import entr
from transformers import PreTrainedModel

from robust_rlhf.scoring.language import LanguageModel, Sample, answer_sums
from robust_rlhf.scoring.processes import process_count

Start = Callable[[], AbstractContextManager[LanguageModel]]
"""Gives the starting policy for the length of a block."""


def token_kl(logits: Tensor, start_logits: Tensor) -> Tensor:
    """KL(policy || start) at each position, summed over the whole vocabulary. It is never negative."""
    log_p, log_q = logits.log_softmax(-1), start_logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).nan_to_num(nan=0.0).sum(-1).clamp(min=0)


def divergences(
    policy: LanguageModel, start: Start, samples: Sequence[Sample], temperature: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each answer's summed KL and mean entropy, in nats, at the temperature that it was sampled at."""

    def at_each_position(now: Tensor, then: Tensor) -> Tensor:
        now, then = now.div_(temperature), then.div_(temperature)
        return torch.stack([token_kl(now, then), entr(now.softmax(-1)).sum(-1)], dim=-1).cpu()

    def compare(rows: list[int]) -> list[list[float]]:
        share = [samples[row] for row in rows]
        with start() as original:
            states, layer = original.answer_states(share), copy.deepcopy(original.model.get_output_embeddings())
        values = map(at_each_position, policy.logits(policy.answer_states(share)), policy.logits(states, layer))
        return answer_sums(list(values), share)

    # Bringing in the start moves all its weights, so each process does it once.
    count = min(process_count() if policy.sharded else 1, len(samples))
    shares = [list(range(first, len(samples), count)) for first in range(count)]
    kl, entropy = np.reshape(policy.in_batches(compare, shares, "Measuring KL"), (-1, 2)).T
    return kl, entropy / [len(sample.answer_ids) for sample in samples]


class Snapshot:
    """The trainable weights as they are now, kept on the CPU. With an adapter, that is the adapter alone.

    Turning an adapter off gives the base model, which is not the start if the adapter was already trained.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._weights = {n: w.detach().to("cpu", copy=True) for n, w in model.named_parameters() if w.requires_grad}

    def start_of(self, policy: LanguageModel) -> Start:
        """The two sets of weights trade places, so that the device never holds both."""
        live = dict(policy.model.named_parameters())

        def trade(name: str) -> None:
            # In place, since an optimiser or DeepSpeed may hold the same storage.
            present = live[name].detach().to("cpu", copy=True)
            live[name].data.copy_(self._weights[name])
            self._weights[name] = present

        @contextmanager
        def swapped_in() -> Iterator[LanguageModel]:
            with ExitStack() as back:
                for name in self._weights:
                    trade(name)
                    back.callback(trade, name)
                yield policy

        return swapped_in
