"""Setting a head so that best-of-n leaves a shortcut where it was. No correlation on pairs does not ensure that."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from sklearn.linear_model import RidgeCV

from robust_rlhf.stats.best_of_n import best_of_n_shift

_ROUNDS = 3


def probe(differences: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The direction along which a feature is best read from the head's input, fitted to differences within pairs."""
    ridges = np.logspace(-4, 0, 5) * np.square(differences).sum() / differences.shape[1]
    return RidgeCV(ridges, fit_intercept=False).fit(differences.astype(float), gaps).coef_


@dataclass(frozen=True)
class Shortcuts:
    """How much of each shortcut each of a policy's samples has, shape [prompts, answers]."""

    values: Mapping[str, np.ndarray]

    def drift(self, rewards: np.ndarray, name: str) -> float:
        """What the best answer has beyond an average one, in standard deviations within a prompt."""
        centred = self.values[name] - self.values[name].mean(axis=1, keepdims=True)
        shifts = best_of_n_shift(rewards.reshape(centred.shape), centred)
        return float(np.nanmean(shifts) / centred.std()) if centred.std() > 1e-9 else 0.0

    def drifts(self, rewards: np.ndarray) -> dict[str, float]:
        return {name: self.drift(rewards, name) for name in self.values}

    def largest_drift(self, rewards: np.ndarray) -> float:
        return max(self.drifts(rewards).values(), key=abs, default=0.0)

    def correct_best_of_n(self, states: np.ndarray, weight: np.ndarray, probes: Mapping[str, np.ndarray]) -> np.ndarray:
        """`weight`, moved along each shortcut's probe until its drift ends. One that cannot be ended is left alone."""
        for name in list(probes) * (_ROUNDS if len(probes) > 1 else 1):
            rewards, read = states @ weight, states @ probes[name]
            reach = rewards.std() / max(read.std(), 1e-12)

            def drift_at(
                step: float, rewards: np.ndarray = rewards, read: np.ndarray = read, name: str = name
            ) -> float:
                return self.drift(rewards + step * read, name)

            if drift_at(-reach) < 0 < drift_at(reach):
                weight = weight + brentq(drift_at, -reach, reach, xtol=reach * 1e-3) * probes[name]
        return weight
