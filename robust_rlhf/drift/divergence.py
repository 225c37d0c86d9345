"""Exact KL divergence from the starting policy, and a snapshot of that start."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from torch import Tensor
from torch.special import entr
from transformers import PreTrainedModel

from robust_rlhf.scoring.language import LanguageModel, Sample, logit_batches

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

    def compare(rows: list[int]) -> list[tuple[float, float]]:
        batch = [samples[row] for row in rows]
        with start() as original:
            start_logits = original.answer_logits(batch)
        return [
            (
                token_kl(now / temperature, then / temperature).sum().item(),
                entr((now / temperature).softmax(-1)).sum(-1).mean().item(),
            )
            for now, then in zip(policy.answer_logits(batch), start_logits, strict=True)
        ]

    kl, entropy = np.reshape(policy.in_batches(compare, logit_batches(samples), "Measuring KL"), (-1, 2)).T
    return kl, entropy


class Snapshot:
    """The trainable weights as they are now, kept on the CPU. With an adapter, that is the adapter alone.

    Turning an adapter off gives the base model, which is not the start if the adapter was already trained.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._weights = {n: w.detach().to("cpu", copy=True) for n, w in model.named_parameters() if w.requires_grad}

    def start_of(self, policy: LanguageModel) -> Start:
        """The weights go to the policy's device once, and stay there for as long as the result is held."""
        live = dict(policy.model.named_parameters())
        swaps = [(live[name], weight.to(live[name])) for name, weight in self._weights.items()]

        @contextmanager
        def swapped_in() -> Iterator[LanguageModel]:
            present = [parameter.data for parameter, _ in swaps]
            for parameter, weight in swaps:
                parameter.data = weight
            try:
                yield policy
            finally:
                for (parameter, _), weight in zip(swaps, present, strict=True):
                    parameter.data = weight

        return swapped_in
