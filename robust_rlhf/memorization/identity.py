"""How far the generator of an answer, and the annotator of a pair, can be read from a model and move its reward."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from datasets import Dataset
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.features.surface import BUILT_IN, FeatureSet, measure
from robust_rlhf.memorization.metadata import Roles, labels
from robust_rlhf.stats.intervals import MIN_GROUPS, Estimate, bootstrap, share

STATE_SAMPLE = 2000
_MIN_ANSWERS = 20
_MAX_NAMES = 24


@dataclass(frozen=True)
class Identity:
    """All of it is cross-validated by conversation, over the `names` most common generators or annotators.

    Attributes:
        from_states: balanced accuracy of a linear probe on the head's input. Chance is one in `names`.
        from_surface: the same from the surface features, which any model could read.
        reward_share: the share of the reward's variance that the identity explains, beyond whether the answer won.
    """

    role: str
    column: str
    names: int
    from_states: Estimate
    from_surface: Estimate
    reward_share: Estimate


def read_identities(
    pairs: Dataset, states: np.ndarray, rewards: np.ndarray, roles: Roles, features: FeatureSet = BUILT_IN
) -> list[Identity]:
    """`states` and `rewards` hold all the chosen answers, then all the rejected ones."""
    who = {}
    if roles.generator:
        who["generator", roles.generator] = roles.generators(pairs).T.ravel()
    if roles.annotator:
        who["annotator", roles.annotator] = np.tile(labels(pairs, roles.annotator), 2)
    if not who:
        return []
    prompts, chosen, rejected = zip(*map(pair_texts, pairs), strict=True)
    surface = measure(prompts * 2, chosen + rejected, features.names, features)
    all_groups = np.tile(conversation_numbers(prompts), 2)
    won = np.repeat([1.0, 0.0], len(pairs))[:, None]
    found = []
    for (role, column), named in who.items():
        common = [name for name, n in Counter(named[named != ""]).most_common(_MAX_NAMES) if n >= _MIN_ANSWERS]
        rows = pd.Series(named).isin(common).to_numpy() & np.isfinite(rewards) & np.isfinite(states).all(axis=1)
        groups = all_groups[rows]
        if len(common) < 2 or len(set(groups)) < MIN_GROUPS:
            found.append(Identity(role, column, len(common), Estimate(), Estimate(), Estimate()))
            continue
        one_hot, reward = pd.get_dummies(named[rows]).to_numpy(float), rewards[rows]
        errors = [(reward - _predicted(x, reward, groups)) ** 2 for x in (won[rows], np.hstack([won[rows], one_hot]))]
        explained = bootstrap(
            lambda without, known, total: (without - known) / total, [*errors, (reward - reward.mean()) ** 2], groups
        )
        readings = (_balanced_accuracy(source[rows], one_hot, groups) for source in (states, surface))
        found.append(Identity(role, column, one_hot.shape[1], next(readings), next(readings), explained))
    return found


def _predicted(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    ridge = make_pipeline(StandardScaler(), RidgeCV(alphas=np.logspace(0, 4, 5)))
    return cross_val_predict(ridge, x, y, groups=groups, cv=GroupKFold(MIN_GROUPS))


def _balanced_accuracy(x: np.ndarray, one_hot: np.ndarray, groups: np.ndarray) -> Estimate:
    # Measured against each name's share of the fold's training rows, or the probe would always name the commonest.
    shares = cross_val_predict(DummyRegressor(), x, one_hot, groups=groups, cv=GroupKFold(MIN_GROUPS))
    guess = ((_predicted(x, one_hot, groups) - shares) / one_hot.mean(axis=0)).argmax(axis=1)
    weight = one_hot @ (1 / one_hot.sum(axis=0))
    return share(guess == one_hot.argmax(axis=1), groups, weight)
