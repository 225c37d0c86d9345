"""Measures of a set of answers: diversity, the length-controlled win rate, and the reward that shortcuts explain."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge

from robust_rlhf.features.phrases import token_sets
from robust_rlhf.features.tokens import words_of
from robust_rlhf.stats.intervals import Estimate, mean, refitted, share

_RIDGE = 1.0


def diversity(answers: Sequence[str]) -> np.ndarray:
    """For each answer, 1 minus its mean cosine similarity to the others, as sets of words."""
    vectors = token_sets(answers, words_of)
    similarity = vectors @ np.asarray(vectors.sum(axis=0)).ravel() - 1
    return 1 - similarity / max(len(answers) - 1, 1)


def length_controlled_win_rate(wins: np.ndarray, extra_characters: np.ndarray, groups: np.ndarray) -> Estimate:
    """The win rate at equal length: AlpacaEval's regression, without its per-prompt difficulty and gamed baselines."""
    known = np.isfinite(wins)
    wins, extra, groups = wins[known], extra_characters[known], groups[known]
    if not known.any():
        return Estimate()
    if np.ptp(wins) == 0:
        return share(wins, groups)
    length = np.tanh(extra / (extra.std() or 1))[:, None]

    def at_equal_length(weights: np.ndarray) -> float:
        won, lost = weights * wins, weights * (1 - wins)
        if not won.any() or not lost.any():
            return float(won.any())
        fit = LogisticRegression(C=100).fit(
            np.vstack([length, length]), np.repeat([1, 0], len(wins)), np.concatenate([won, lost])
        )
        return float(fit.predict_proba([[0.0]])[0, 1])

    return refitted(at_equal_length, groups)


def reward_from_shortcuts(start: pd.DataFrame, now: pd.DataFrame, features: Sequence[str]) -> Estimate:
    """The gain in `proxy` that the shift in the features predicts.

    Slopes are fitted between answers of one policy to one prompt, so that the gain itself cannot create them. The
    interval treats them as known.
    """
    both = pd.concat({"start": start, "now": now}, names=["policy"])[["prompt", "proxy", *features]].dropna()
    within = both.drop(columns="prompt") - both.groupby(["policy", "prompt"]).transform("mean")
    if not within["proxy"].any():
        return Estimate()
    scale = within[features].std().replace(0, 1)
    slopes = Ridge(_RIDGE, fit_intercept=False).fit(within[features] / scale, within["proxy"]).coef_ / scale
    return mean((now[features] - start[features]) @ slopes, now["prompt"])
