"""Rollouts as one table: its groups, the terms of its reward, and how a column changed over the run.

Its columns are `step`, `prompt` (a hash that the rollouts of a group share), `asked` (the user's last turn),
`answer`, `reasoning`, any of `reward` and `advantage`, `rewards/NAME` for each named reward, and the features.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import sparse

from robust_rlhf.features.phrases import token_sets
from robust_rlhf.features.surface import BUILT_IN, OTHER_COLUMNS, FeatureSet, measure
from robust_rlhf.stats.intervals import MIN_GROUPS, Estimate, difference, level
from robust_rlhf.text.conversation import Text, last_user_turn, spaced_text
from robust_rlhf.text.words import words_of

REWARDS = "rewards/"
_NO_FEATURES = OTHER_COLUMNS | {"step", "asked", "reasoning", "advantage"}
_NO_FEATURES |= {"kl_per_token", "win_rate", "length_controlled_win_rate", "proxy_from_shortcuts"}
_ASKED_CHARACTERS = 2000
_MAX_BATCH_GROUP = 64
_MIN_BATCH_GROUP = 8


def features_among(columns: Iterable[str]) -> list[str]:
    """The features are measured when a table is made, so that nothing later needs to know which there are."""
    return [name for name in columns if name not in _NO_FEATURES and not name.startswith(REWARDS)]


def answer_table(prompts: Sequence[Text], completions: Sequence[Text], features: FeatureSet = BUILT_IN) -> pd.DataFrame:
    """The features of each completion, and its `words`, which leave out its reasoning."""
    table = pd.DataFrame(measure(prompts, completions, features.names, features), columns=features.names)
    return table.assign(words=np.expm1(table["length"]).round())


def asked_in(prompt: Text) -> str:
    """Of a long one its end, since a prompt that was logged as text starts with instructions that all share."""
    return last_user_turn(prompt)[-_ASKED_CHARACTERS:]


def texts_of(prompts: Sequence[Text], completions: Sequence[Text]) -> dict[str, Sequence[str]]:
    """The columns `asked`, `answer` and `reasoning`."""
    answers, reasoning = zip(*map(spaced_text, prompts, completions), strict=True)
    return {"asked": list(map(asked_in, prompts)), "answer": answers, "reasoning": reasoning}


class Groups:
    """Sets of rollouts that are compared with each other, and sums over them."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = pd.factorize(labels)[0]
        self.sizes = np.bincount(self.labels)
        rows = np.arange(len(labels))
        self.members = sparse.csr_array((np.ones(len(rows)), (self.labels, rows)), (len(self.sizes), len(rows)))

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Less the mean of each row's group."""
        return values - ((self.members @ values).T / self.sizes).T[self.labels]


def prompt_groups(table: pd.DataFrame) -> np.ndarray:
    """A number for each row, which is the same for one step's answers to one prompt."""
    return table.groupby(["step", "prompt"], sort=False).ngroup().to_numpy()


def has_groups(table: pd.DataFrame) -> bool:
    """True for GRPO and RLOO. PPO has one answer to a prompt, and a log may keep only one."""
    return bool(table.duplicated(["step", "prompt"], keep=False).mean() >= 0.5)


def compared_together(table: pd.DataFrame) -> np.ndarray:
    """A prompt's group where there are such, or else neighbours in time. `table` is in the order of steps."""
    if has_groups(table):
        labels = prompt_groups(table)
    elif len(table) >= _MIN_BATCH_GROUP * table["step"].nunique():
        labels = pd.factorize(table["step"])[0]
    else:
        labels = np.arange(len(table)) // _MIN_BATCH_GROUP
    # The exact test costs the square of a group's size.
    part = pd.Series(labels).groupby(labels).cumcount().to_numpy() // _MAX_BATCH_GROUP
    return pd.factorize(labels * (part.max() + 1) + part)[0]


def thinned(table: pd.DataFrame, rollouts: int, characters: int) -> pd.DataFrame:
    """In the order of steps, and within about these limits: the first and last groups, and a sample of the others.

    The sample goes by a hash, so thinning a growing table again and again favours no part of the run.
    """
    table = table.sort_values("step", kind="stable", ignore_index=True)
    size = (table["answer"].str.len() + table["reasoning"].str.len()).mean()
    most = int(min(rollouts, characters / max(size, 1)))
    if len(table) <= most:
        return table
    lot = pd.util.hash_pandas_object(table[["step", "prompt"]], index=False).to_numpy()
    in_time, end = lot[np.lexsort([lot, table["step"]])], min(most // 4, 512)
    ends = np.isin(lot, np.concatenate([in_time[:end], in_time[-end:]]))
    others = np.sort(lot[~ends])[: max(most - ends.sum(), 0)]
    return table[ends | np.isin(lot, others)].reset_index(drop=True)


_EXACT = 0.999
_NEGLIGIBLE = 1e-3
_ROUNDS = 200


@dataclass(frozen=True)
class RewardTerms:
    """`total` is NaN where a rollout has no score. `terms` are the weighted rewards, which add up to it in a group."""

    total: np.ndarray
    terms: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def named_rewards(table: pd.DataFrame) -> pd.DataFrame:
    return table[[name for name in table if name.startswith(REWARDS)]].rename(columns=lambda n: n.removeprefix(REWARDS))


def weighted_terms(table: pd.DataFrame) -> RewardTerms:
    """From a trainer's own rollouts, whose rewards already have their weights."""
    parts, total = named_rewards(table), table["reward"].to_numpy(float)
    terms = {name: parts[name].fillna(0).to_numpy(float) for name in parts} or {"the reward": total}
    return RewardTerms(total, terms)


def fitted_terms(table: pd.DataFrame, total_name: str = "the reward") -> RewardTerms:
    """The weights are those that give the logged total, or else the logged advantage."""
    parts = named_rewards(table)
    # As in TRL, a reward that gave no score adds nothing, and a rollout that none scored has no reward.
    values, unscored = parts.fillna(0).to_numpy(float), parts.isna().all(axis=1).to_numpy()
    logged = next((name for name in ("reward", "advantage") if name in table), None)
    if logged is None:
        if parts.columns.empty:
            return RewardTerms(np.full(len(table), np.nan))
        notes = ["The log has no total and no advantage, so the rewards were added with equal weights."]
        total = np.where(unscored, np.nan, values.sum(axis=1))
        return RewardTerms(total, dict(zip(parts, values.T, strict=True)), notes=notes * (parts.shape[1] > 1))
    total = table[logged].to_numpy(float)
    if parts.columns.empty:
        return RewardTerms(total, {total_name: total})
    if logged == "advantage":
        total = np.where(unscored, np.nan, total)
    rows = np.isfinite(total)
    if not rows.any():
        return RewardTerms(total)
    groups = Groups((prompt_groups if has_groups(table) else compared_together)(table)[rows])
    x, y = groups.centred(values[rows]), groups.centred(total[rows])
    weights, explained = _weights(x, y, groups, rescaled=logged == "advantage" and has_groups(table))
    exact = explained >= _EXACT and weights.any()
    if exact and logged == "advantage":
        weights = weights / np.abs(weights).max()
        total = np.where(rows, values @ weights, np.nan)
    terms = {name: w * column for name, w, column in zip(parts, weights, values.T, strict=True) if w}
    if exact:
        return RewardTerms(total, terms, dict(zip(parts, weights.tolist(), strict=True)))
    if logged == "reward" or not terms:
        terms[f"the rest of {total_name}" if terms else total_name] = total - values @ weights
    note = (
        f"A weighted sum of {', '.join(parts)} explains only {explained:.0%} of how {total_name} varies within groups, "
        "so which reward pays is less sure. `--reward_columns` names the rewards."
    )
    return RewardTerms(total, terms, notes=[note] if explained < 0.95 else [])


def _weights(x: np.ndarray, y: np.ndarray, groups: Groups, rescaled: bool) -> tuple[np.ndarray, float]:
    """Least squares, and the share of variance that it explains.

    GRPO divides each group by its own spread. If `rescaled`, those spreads and the weights are fitted in turn.
    """
    spread = np.linalg.norm(x, axis=0)
    varies = spread > 1e-9
    if not varies.any() or not np.abs(y).max() > 1e-9:
        return np.zeros(x.shape[1]), float(not np.abs(y).max() > 1e-9)
    scaled = x[:, varies] / spread[varies]
    inverse = np.linalg.pinv(scaled, rcond=1e-6)
    target, fitted = y, inverse @ y
    for _ in range(_ROUNDS if rescaled else 0):
        if _explained(scaled @ fitted, target) > 1 - 1e-10:
            break
        spreads = np.maximum(groups.members @ (scaled @ fitted * y), 0) / np.maximum(groups.members @ (y * y), 1e-12)
        if not spreads.any():
            break
        target = y * spreads[groups.labels]
        target *= np.linalg.norm(y) / np.linalg.norm(target)
        fitted = inverse @ target
    fitted[np.abs(fitted) < _NEGLIGIBLE * np.linalg.norm(y)] = 0
    weights = np.zeros(x.shape[1])
    weights[varies] = fitted / spread[varies]
    return weights, _explained(x @ weights, target)


def _explained(fitted: np.ndarray, target: np.ndarray) -> float:
    return float(1 - np.sum((target - fitted) ** 2) / np.sum(target**2))


_END_ROLLOUTS = 64, 512
_END_GROUPS = 8
_POINTS = 30


@dataclass(frozen=True)
class Trend:
    """The mean at each end of the run, and at each of the result's `steps`."""

    start: Estimate
    latest: Estimate
    change: Estimate
    curve: list[Estimate]


class Timeline:
    """A run's two ends, each about a fifth of it, and the stretches of steps that a curve's points stand for.

    Attributes:
        start, latest: which rollouts are in each end.
        steps: the middle of each stretch.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self.groups, steps = prompt_groups(table), table["step"].to_numpy()
        count = self.groups.max() + 1
        size = max(np.clip(len(table) // 5, *_END_ROLLOUTS), _END_GROUPS * len(table) // count)
        size = max(1, min(size, len(table) // 2))
        self.start = (steps <= steps[size - 1]) & (steps < steps[-1])
        self.latest = (steps >= steps[-size]) & ~self.start
        distinct = np.unique(steps)
        self._stretches = np.array_split(distinct, min(len(distinct), np.clip(count // _END_GROUPS, 2, _POINTS)))
        self._rows = [(steps >= stretch[0]) & (steps <= stretch[-1]) for stretch in self._stretches]
        self.steps = [float(stretch.mean()) for stretch in self._stretches]

    @property
    def is_long_enough(self) -> bool:
        return all(len(np.unique(self.groups[end])) >= MIN_GROUPS for end in (self.start, self.latest))

    def ends(self, values: np.ndarray) -> Trend:
        """With no curve."""
        start, latest = (level(values[end], self.groups[end]) for end in (self.start, self.latest))
        return Trend(start, latest, difference(latest, start), [])

    def trend(self, values: np.ndarray) -> Trend:
        ends = self.ends(values)
        curve = [level(values[rows], self.groups[rows]) for rows in self._rows]
        return Trend(ends.start, ends.latest, ends.change, curve)

    def onset(self, values: np.ndarray) -> int:
        """The step at which a change set in: the foot of the ramp between two levels that fits the curve best."""
        levels, points = np.array([values[rows].mean() for rows in self._rows]), np.arange(len(self._rows))

        def fit(ramp: tuple[int, int]) -> float:
            shape = np.interp(points, ramp, (0, 1))
            return float(((shape - shape.mean()) @ levels) ** 2 / shape.var())

        foot, _ = max(combinations(range(len(points)), 2), key=fit)
        return int(self._stretches[foot][-1])


def diversity_within(answers: Sequence[str], groups: Groups) -> np.ndarray:
    """For each answer, 1 minus the mean similarity of its group's answers, as sets of words. NaN for a group of one."""
    sums, sizes = groups.members @ token_sets(answers, words_of), groups.sizes
    similarity = np.asarray(sums.multiply(sums).sum(axis=1)).ravel() - sizes
    return np.clip(1 - similarity / np.where(sizes > 1, sizes * (sizes - 1), np.nan), 0, None)[groups.labels]
