"""The reward that a run optimised, and its terms. Logs leave out the rewards' weights, and TRL's the total too."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from robust_rlhf.drift.rollout_table import REWARDS, Groups, compared_together, has_groups, prompt_groups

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
