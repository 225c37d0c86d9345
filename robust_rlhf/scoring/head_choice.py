"""Which of a model's several outputs is the reward."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.scoring.head import possible_heads

HeadChoice = int | str | Sequence[float] | Mapping[Any, float]
"""An output's index or label, a weight for every output, or weights by index or label."""


def output_weights(model: PreTrainedModel, choice: HeadChoice | None) -> Tensor:
    """The weight of each of the model's outputs in the reward."""
    heads = possible_heads(model)
    return head_weights(model.config, heads[-1][1].out_features if heads else 1, choice)


def head_weights(config: PreTrainedConfig, count: int, choice: HeadChoice | None) -> Tensor:
    named = getattr(config, "id2label", None) or {}
    labels = [str(named.get(index, index)) for index in range(count)]
    listed = ", ".join(f"{index} ({label})" for index, label in enumerate(labels))
    if choice is None and count > 1:
        raise ModelError(
            f"{config.name_or_path or 'The model'} has {count} outputs, and a reward model has one. Pick one by "
            f"index or label, or weigh them, with head= (--head, or --judge_head for a judge). They are: {listed}."
        )

    def index_of(key: Any) -> int:
        if key in labels:
            return labels.index(key)
        if str(key).isdecimal() and int(key) < count:
            return int(key)
        raise ConfigError(f"head names {key!r}, and the model's outputs are: {listed}.")

    if choice is None or isinstance(choice, Integral | int | str):
        choice = {0 if choice is None else choice: 1.0}
    by_index = [(index_of(k), w) for k, w in choice.items()] if isinstance(choice, Mapping) else None
    try:
        weights = torch.zeros(count) if by_index is not None else torch.tensor([float(weight) for weight in choice])
        for index, weight in by_index or ():
            weights[index] += float(weight)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"head is an index, a label, or weights that are numbers, not {choice!r}.") from error
    if len(weights) != count or not weights.isfinite().all() or not weights.any():
        raise ConfigError(f"head needs a finite weight for each output, and not all 0. The outputs are: {listed}.")
    return weights
