"""What explains TM, TG and CM: a forest on surface features and metadata, judged and attributed on held-out prompts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from datasets import Dataset, Value
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GroupKFold

from robust_rlhf.columns import sided_columns
from robust_rlhf.conversation import assistant_text, display
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.features.tokens import words_of
from robust_rlhf.memorization.metadata import Roles
from robust_rlhf.stats.intervals import Estimate, bootstrap, significant

MIN_PAIRS = 100
MIN_R2_LOST = 0.01
_FOLDS, _SHUFFLES, _EXPLAINED_PER_FOLD = 5, 3, 200
_MAX_LEVELS = 24
# Ours, or a copy of the label.
_NOT_METADATA = {"prompt", "chosen", "rejected", "pair_id", "tie", "swapped", "margin", "pair_weight", "list_id"}


@dataclass(frozen=True)
class Attribution:
    """Attributes:
    shap: the mean size of the feature's SHAP value, with a column's levels added up first.
    r2_lost: the held-out R² that shuffling the feature costs.
    real: that loss is `MIN_R2_LOST` or more, and significant. SHAP alone ranks something first even in noise.
    """

    feature: str
    shap: float
    r2_lost: Estimate
    real: bool


@dataclass(frozen=True)
class Drivers:
    """For one of `tm`, `tg` and `cm`. The largest attribution comes first."""

    measure: str
    r2: Estimate
    attributions: list[Attribution]

    def top(self, count: int = 3) -> list[str]:
        """Those of the `count` largest attributions that are real."""
        return [found.feature for found in self.attributions[:count] if found.real]


def pair_features(
    pairs: Dataset, roles: Roles, columns: Sequence[str] = (), features: FeatureSet = BUILT_IN
) -> dict[str, np.ndarray]:
    """Each feature as a block of columns, shape [pairs, 1 or levels].

    Metadata is the `roles`, the `columns` named, and any other column that has few levels and no sides.
    """
    rows = list(pairs)
    texts = [pair_texts(row) for row in rows]
    named = [name for name in (roles.generator, roles.annotator, roles.human_margin, *columns) if name]
    resolved = PairFeatures.resolve([*features.names, *named, *_categories(pairs)], rows, features)
    blocks = {name: gap.to_numpy()[:, None] for name, gap in replace(resolved, sided=()).gaps(rows, texts).items()}

    said = [[words_of(assistant_text(prompt, answer)[0]) for answer in answers] for prompt, *answers in texts]
    blocks["answers' total length"] = np.log1p([[len(one) + len(other)] for one, other in said])
    blocks["answers' similarity"] = np.array([[len({*a} & {*b}) / max(1, len({*a, *b}))] for a, b in said])
    blocks["prompt length"] = np.log1p([[len(words_of(display(prompt)))] for prompt, _, _ in texts])
    for sided in resolved.sided:
        blocks[sided.name] = np.array(list(sided.gaps(rows).values()), dtype=float).T
    for name in dict.fromkeys(name for name, _ in resolved.slices):
        blocks[name] = _encoded([row[name] for row in rows])
    return {name: np.nan_to_num(block) for name, block in blocks.items() if np.ptp(np.nan_to_num(block), axis=0).any()}


def explain(measure: str, values: np.ndarray, features: Mapping[str, np.ndarray], groups: np.ndarray) -> Drivers:
    """The paper fits an MLP. A forest needs no tuning on a few hundred pairs, and its SHAP values are exact."""
    if len(values) < MIN_PAIRS or len(set(groups)) < 2 * _FOLDS or not features or not np.std(values) > 0:
        return Drivers(measure, Estimate(), [])
    # It takes seconds to import, and saving a model should not wait for it.
    import shap

    x, rng = np.hstack(list(features.values())), np.random.default_rng(0)
    owner = np.repeat(np.arange(len(features)), [block.shape[1] for block in features.values()])
    error, shuffled_error, attributed = np.zeros(len(x)), np.zeros((len(features), len(x))), []
    for train, test in GroupKFold(_FOLDS).split(x, groups=groups):
        forest = RandomForestRegressor(50, max_depth=8, min_samples_leaf=8, max_features=0.4, random_state=0)
        forest.fit(x[train], values[train])
        error[test] = (forest.predict(x[test]) - values[test]) ** 2
        for feature in range(len(features)):
            copies = [np.where(owner == feature, rng.permutation(x[test]), x[test]) for _ in range(_SHUFFLES)]
            predicted = forest.predict(np.vstack(copies)).reshape(_SHUFFLES, -1)
            shuffled_error[feature, test] = ((predicted - values[test]) ** 2).mean(axis=0)
        explained = shap.TreeExplainer(forest).shap_values(x[rng.permutation(test)[:_EXPLAINED_PER_FOLD]])
        attributed.append(explained @ np.eye(len(features))[owner])

    def share_of_variance(squares: np.ndarray) -> Estimate:
        return bootstrap(lambda part, whole: part / whole, [squares, spread], groups)

    spread = (values - values.mean()) ** 2
    lost = {name: share_of_variance(shuffled - error) for name, shuffled in zip(features, shuffled_error, strict=True)}
    real = {name for name in significant(lost) if float(lost[name]) >= MIN_R2_LOST}
    sizes = np.abs(np.vstack(attributed)).mean(axis=0).tolist()
    found = [Attribution(name, size, lost[name], name in real) for name, size in zip(features, sizes, strict=True)]
    return Drivers(measure, share_of_variance(spread - error), sorted(found, key=lambda one: -one.shap))


def _categories(pairs: Dataset) -> list[str]:
    sides = {name for both in sided_columns(pairs.column_names).values() for name in both}
    plain = [name for name, kind in pairs.features.items() if isinstance(kind, Value)]
    return [n for n in plain if n not in _NOT_METADATA | sides and len(set(pairs[n][:])) <= _MAX_LEVELS]


def _encoded(values: list[object]) -> np.ndarray:
    if all(isinstance(value, int | float | None) for value in values):
        return np.array(values, dtype=float)[:, None]
    levels = [level for level, _ in Counter(map(str, values)).most_common(_MAX_LEVELS)]
    return np.array([[str(value) == level for level in levels] for value in values], dtype=float)
