"""Fit a shaping again on a policy's own recent answers, since one fitted before training goes stale."""

import numpy as np
import torch

from robust_rlhf.errors import ConfigError
from robust_rlhf.scoring.checkpoint_metadata import Recipe
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.shaping.fitting import Comparisons, Contrast, fit_penalty, hinge_contrasts, leace_edit, projection_edit
from robust_rlhf.shaping.shaper import Shaper

MIN_ROLLOUTS = 16


def refit(reward: Reward, rollouts: TextStates, recipe: Recipe) -> Reward:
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
