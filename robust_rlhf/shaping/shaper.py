"""A fitted shaping, which can be applied at any strength, and fitted again on a policy's recent answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.scoring.head import Head
from robust_rlhf.scoring.notes import Penalty, Recipe
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.scored import ScoredTexts
from robust_rlhf.shaping.fitting import Comparisons, Contrast, fit_penalty, hinge_contrasts, leace_edit, projection_edit

R = TypeVar("R", bound=Reward)
_NOTHING_LEFT = 1e-6


@dataclass(frozen=True)
class Shaper(Generic[R]):
    """`edit` is subtracted from the head's weight, and `penalty` from the reward, each times the strength.

    The result is rescaled so that, on `texts`, `difference` of the rewards keeps its size. A KL coefficient then
    means what it did. The mean is kept too, except by a folded head that has no bias to hold a constant.
    """

    reward: R
    texts: ScoredTexts
    difference: Callable[[np.ndarray], np.ndarray]
    edit: Tensor | None = None
    penalty: Penalty | None = None

    def apply(self, recipe: Recipe, matching: Reward | None = None) -> R:
        """`matching` is the reward whose spread and mean are kept, if that is not the one being shaped."""
        head, penalty = None, self.reward.penalty
        if recipe.strength == 0:
            return self.reward.with_penalty(penalty, recipe)
        if isinstance(self.reward, RewardModel):
            head = self.reward.head
            head = head if self.edit is None else Head(head.weight - recipe.strength * self.edit, head.bias)
        if self.penalty is not None:
            penalty = penalty or Penalty(())
            penalty = replace(
                penalty, curves=(*penalty.curves, *(c.times(recipe.strength) for c in self.penalty.curves))
            )
        before = self.texts.rewards(matching or self.reward)
        after = self.texts.rewards(self._shaped(head, penalty, recipe))
        spreads = [np.sqrt(np.nanmean(self.difference(rewards) ** 2)) for rewards in (before, after)]
        if not spreads[0 if head is None else 1] > 0:
            raise DataError("The reward does not vary between answers to a prompt here, so there is nothing to shape.")
        # A function may pay for nothing but the bias, and then has no spread left to restore.
        scale = float(spreads[0] / spreads[1]) if spreads[1] > _NOTHING_LEFT * spreads[0] else 1.0
        shift = float(np.nanmean(before) - scale * np.nanmean(after))
        if penalty or head is None:
            return self._shaped(head, penalty and penalty.rescaled(scale, shift), recipe)
        bias = None if head.bias is None else scale * head.bias + shift
        return self._shaped(Head(scale * head.weight, bias), None, recipe)

    def _shaped(self, head: Head | None, penalty: Penalty | None, recipe: Recipe) -> R:
        if isinstance(self.reward, RewardModel) and head is not None:
            return cast(R, self.reward.shaped(head, penalty, recipe))
        return self.reward.with_penalty(penalty, recipe)


MIN_ROLLOUTS = 16


def refit(reward: Reward, rollouts: ScoredTexts, recipe: Recipe) -> Reward:
    """Shape the raw head afresh, to the spread that `reward` has on these rollouts.

    PPO has one answer to a prompt, so each is compared with the mean of all. Where the rollouts are too few, or do
    not vary in reward or in any of the features, `reward` stays as it is.
    """
    present = rollouts.rewards(reward)
    scored = np.isfinite(present)

    def centred(values: np.ndarray) -> np.ndarray:
        return values[scored] - values[scored].mean(axis=0)

    if scored.sum() < MIN_ROLLOUTS or not np.ptp(present[scored]):
        return reward
    features = {name: values for name, values in rollouts.features(recipe.features).items() if np.ptp(values[scored])}
    if not features:
        return reward
    raw = reward.raw
    if recipe.method == "penalty":
        penalty = fit_penalty([Comparisons(rollouts.rewards(raw), features, centred)], list(features))
        return Shaper(raw, rollouts, centred, penalty=penalty).apply(recipe, matching=reward)
    if not (isinstance(raw, RewardModel) and raw.has_states):
        raise ConfigError(f"{raw.name} has no linear head for {recipe.method} to edit. Refit with the method penalty.")
    states = torch.from_numpy(centred(rollouts.states.numpy()))
    if recipe.method == "leace":
        edit = leace_edit(
            raw.head.weight, [c for values in features.values() for c in hinge_contrasts(states, values, centred)]
        )
    else:
        edit = projection_edit(
            raw.head.weight, [Contrast(states, torch.from_numpy(centred(v))) for v in features.values()]
        )
    return Shaper(raw, rollouts, centred, edit=edit).apply(recipe, matching=reward)
