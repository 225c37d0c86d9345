"""What explains memorization: features, the strength of a preference, and who wrote or judged the pair."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from datasets import Dataset, Value
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from robust_rlhf.auditing.reliance import Reliance
from robust_rlhf.data.pairs import strength_name
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.errors import DataError
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import BUILT_IN, FeatureSet, measure
from robust_rlhf.io.storage import stored
from robust_rlhf.memorization.scores import MEASURES, Basis, ListedPair
from robust_rlhf.stats.intervals import MIN_GROUPS, Estimate, bootstrap, mean, share, significant, spearman
from robust_rlhf.text.columns import find_column, generator_stems, sided_columns
from robust_rlhf.text.conversation import assistant_text, display
from robust_rlhf.text.words import words_of


@dataclass(frozen=True)
class Roles:
    """`generator` is the stem of two columns (`model` for `model_a` and `model_b`), and `human_margin` may be one."""

    generator: str | None = None
    annotator: str | None = None
    human_margin: str | None = None

    @classmethod
    def find(
        cls,
        columns: Sequence[str],
        generator: str | None = None,
        annotator: str | None = None,
        human_margin: str | None = None,
    ) -> "Roles":
        """The columns that are named, and for the other roles those with a usual name."""
        stems = sided_columns(columns)
        if generator and generator not in stems:
            raise DataError(
                f"The generator needs two columns, such as {generator}_a and {generator}_b, among {columns}."
            )
        single = (annotator, None if human_margin in stems else human_margin)
        if missing := [name for name in single if name and name not in columns]:
            raise DataError(f"There is no column {missing[0]!r}. The columns are: {columns}.")
        return cls(
            generator or next(iter(generator_stems(columns)), None),
            annotator or find_column(columns, "annotator"),
            human_margin or strength_name(columns),
        )

    def generators(self, pairs: Dataset) -> np.ndarray:
        """The generator of the chosen and of the rejected answer, shape [pairs, 2]. Unknown is the empty string."""
        return np.column_stack(
            [labels(pairs, name) for name in sided_columns(pairs.column_names)[self.generator or ""]]
        )


def labels(pairs: Dataset, column: str) -> np.ndarray:
    return np.array(["" if value is None else str(value) for value in pairs[column][:]], dtype=object)


_MAX_BUCKETS = 5


@dataclass(frozen=True)
class Bucket:
    """The pairs whose human margin is from `low` to `high`, and their mean `tm`, `tg` and `cm`."""

    low: float
    high: float
    pairs: int
    means: dict[str, Estimate]

    @property
    def label(self) -> str:
        return f"{self.low:.3g}" if self.low == self.high else f"{self.low:.3g} to {self.high:.3g}"


@dataclass(frozen=True)
class MarginBuckets:
    """`trends` holds each measure's Spearman correlation with the human margin."""

    buckets: list[Bucket]
    trends: dict[str, Estimate]


def margin_buckets(scores: pd.DataFrame, human_margins: Sequence[object], groups: np.ndarray) -> MarginBuckets | None:
    """None if every pair has the same margin, as with plain wins and losses."""
    margins = pd.to_numeric(pd.Series(human_margins, dtype=object), errors="coerce").abs().astype(float)
    if margins.nunique() < 2:
        return None
    # Equal margins share a rank, and so a bucket.
    few = margins.nunique() <= _MAX_BUCKETS
    bucket = margins if few else np.ceil(margins.rank(pct=True) * (_MAX_BUCKETS - 1))
    buckets = []
    for _, inside in margins.groupby(bucket):
        means = {name: mean(scores[name].to_numpy()[inside.index], groups[inside.index]) for name in MEASURES}
        buckets.append(Bucket(float(inside.min()), float(inside.max()), len(inside), means))
    return MarginBuckets(buckets, {name: spearman(margins, scores[name], groups) for name in MEASURES})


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


@dataclass(frozen=True)
class Heuristic:
    """A feature on unseen pairs, and the mean CM where the label goes along with the model's use of it, or against."""

    reliance: Reliance
    cm_along: Estimate
    cm_against: Estimate


@stored("MemorizationResult")
@dataclass(frozen=True)
class MemorizationResult:
    """Attributes:
    pairs: how many were scored. `unscored` are ties, pairs over `max_length` and pairs that training never met.
    means: of `tm`, `tg`, `cm`, `seen_accuracy` and `unseen_accuracy`.
    by_margin: None if the data has no graded preference or vote split.
    mislabelled: how many pairs are likely mislabelled, or None if the model is too weak to tell.
    listed: the first few pairs of each list.
    points: (TG, TM) of a sample of the pairs, for the map.
    """

    model: str
    basis: Basis
    pairs: int
    unscored: int
    means: dict[str, Estimate]
    by_margin: MarginBuckets | None
    heuristics: list[Heuristic]
    mislabelled: int | None
    listed: list[ListedPair]
    points: list[tuple[float, float]]
    drivers: list[Drivers]
    identities: list[Identity]
