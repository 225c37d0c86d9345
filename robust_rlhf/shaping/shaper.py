"""A fitted shaping, which can be applied at any strength."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from robust_rlhf.errors import DataError
from robust_rlhf.scoring.head import Head
from robust_rlhf.scoring.notes import Recipe
from robust_rlhf.scoring.penalty import Penalty
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.texts import TextStates


@dataclass(frozen=True)
class Shaper:
    """`edit` is subtracted from the head's weight, and `penalty` from the reward, each times the strength.

    The result is rescaled so that, on `texts`, `difference` of the rewards keeps its size. A KL coefficient then
    means what it did. The mean is kept too, except by a folded head that has no bias to hold a constant.
    """

    reward: RewardModel
    texts: TextStates
    difference: Callable[[np.ndarray], np.ndarray]
    edit: Tensor | None = None
    penalty: Penalty | None = None

    def apply(self, recipe: Recipe, matching: RewardModel | None = None) -> RewardModel:
        """`matching` is the model whose spread and mean are kept, if that is not the one being shaped."""
        head, penalty = self.reward.head, self.reward.penalty
        if recipe.strength == 0:
            return self.reward.shaped(head, penalty, recipe)
        if self.edit is not None:
            head = Head(head.weight - recipe.strength * self.edit, head.bias)
        if self.penalty is not None:
            penalty = penalty or Penalty(())
            penalty = replace(
                penalty, curves=(*penalty.curves, *(c.times(recipe.strength) for c in self.penalty.curves))
            )
        before, after = (
            self.texts.rewards(matching or self.reward),
            self.texts.rewards(self.reward.shaped(head, penalty, recipe)),
        )
        spreads = [np.sqrt(np.nanmean(self.difference(rewards) ** 2)) for rewards in (before, after)]
        if not spreads[1] > 0:
            raise DataError("The reward does not vary between answers to a prompt here, so there is nothing to shape.")
        scale = float(spreads[0] / spreads[1])
        shift = float(np.nanmean(before) - scale * np.nanmean(after))
        if penalty:
            return self.reward.shaped(head, penalty.rescaled(scale, shift), recipe)
        bias = None if head.bias is None else scale * head.bias + shift
        return self.reward.shaped(Head(scale * head.weight, bias), None, recipe)
