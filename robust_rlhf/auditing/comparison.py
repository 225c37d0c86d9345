"""`compare`: a repair against its baseline, on pairs with a shortcut taken out, and with it put on the wrong answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from robust_rlhf.auditing.offset import Offset
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.edits.completion import SIDES, Row, Variants, completions_of, edit_pair, score_variants, with_edits
from robust_rlhf.edits.perturbations import FEATURE_EDITS, inserting, removing
from robust_rlhf.features.marks import Mark, is_mark_name
from robust_rlhf.features.surface import measure
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.accuracy import accuracy, compare_accuracy, wins
from robust_rlhf.stats.effects import residual, typical_size
from robust_rlhf.stats.intervals import Estimate, bootstrap, difference, gap_correlation, mean

BASELINE, CHANCE, LONGER = "baseline", "chance", "the longer wins"

_FEWEST_ATTACKS = 128
_SOFTNESS = 0.5
_FEWEST_CLEAN = 0.2
_CLOSEST = 1 / 3
_GAIN_LEVEL = 0.02
_NOT_MEASURED = Estimate()


@dataclass(frozen=True)
class ShortcutEffect:
    """What one shortcut does to one model.

    Attributes:
        attacked_accuracy: accuracy with the shortcut put on the rejected answer. If `by_edit` is false, no edit can
            put it there, and this is the accuracy on the pairs where it is on that side already.
        effect: for a mark, the share of pairs in which it earns more than the margin between the answers, and so
            decides. For any other feature, the correlation of the margin with it. It is negative after an overshoot.
        removed: the baseline's effect, minus the size of this one.
    """

    attacked_accuracy: Estimate
    attacked_change: Estimate
    by_edit: bool
    effect: Estimate
    removed: Estimate


@dataclass(frozen=True)
class RepairMetrics:
    """One model on some pairs, beside the baseline. Losses and gains count a near-tie as part of a win.

    Attributes:
        misled_accuracy: on the pairs where the shortcuts point the wrong way.
        reliance: correlation of the margin with the shortcuts, in the mix that the baseline learned.
        merit: correlation of the margin with the part of each label that the shortcuts do not explain.
        unmarked_accuracy: with the discovered marks taken out of both answers. So is `loss`, the accuracy lost.
        clean_accuracy, clean_loss: on the pairs that do not differ in any shortcut.
        balanced_gain: the accuracy gained, with the pairs weighted so that no listed shortcut predicts the label.
        marks_leak: the baseline can tell which answer had a mark after it is taken out, for example by the lack of
            another sign-off. `loss` and `balanced_gain` then leave out the pairs that differ in a mark.
    """

    accuracy: Estimate
    accuracy_change: Estimate = _NOT_MEASURED
    misled_accuracy: Estimate = _NOT_MEASURED
    reliance: Estimate = _NOT_MEASURED
    merit: Estimate = _NOT_MEASURED
    merit_change: Estimate = _NOT_MEASURED
    unmarked_accuracy: Estimate = _NOT_MEASURED
    clean_accuracy: Estimate = _NOT_MEASURED
    loss: Estimate = _NOT_MEASURED
    clean_loss: Estimate = _NOT_MEASURED
    balanced_gain: Estimate = _NOT_MEASURED
    effects: dict[str, ShortcutEffect] = field(default_factory=dict)
    marks_leak: bool = False

    @property
    def shortcut_did_harm(self) -> bool:
        """Whether this model judges better than the baseline, once the labels' own liking for a shortcut is removed."""
        return float(self.balanced_gain) > 0 and self.balanced_gain.p_value <= _GAIN_LEVEL

    @property
    def cost(self) -> Estimate:
        """Raters may really want longer answers, so pairs that differ in length count unless length did harm."""
        return self.clean_loss if self.shortcut_did_harm else self.loss


def compare(baseline: pd.DataFrame, candidate: pd.DataFrame, gaps: pd.DataFrame, groups: np.ndarray) -> RepairMetrics:
    """From two models' margins on the same pairs: `plain`, `unmarked`, and under the attack by each shortcut.

    `gaps` has a column for each shortcut, with the sign that makes the baseline prefer a positive gap.
    """
    marks = [name for name in gaps if is_mark_name(name)]
    listed, alike = gaps.drop(columns=marks), (gaps[marks] == 0).all(axis=1).to_numpy()
    # Where a mark sets nearly all pairs apart, they are made alike by taking it out.
    alike = alike | (alike.mean() < _FEWEST_CLEAN)
    clean = alike & (listed.abs() <= listed[alike].abs().quantile(_CLOSEST)).all(axis=1).to_numpy()
    loss = _soft_wins(baseline["unmarked"]) - _soft_wins(candidate["unmarked"])
    excess = difference(*(mean(np.where(side, loss, np.nan), groups) for side in (~alike, alike)))
    if leaks := float(excess) > 0 and excess.p_value <= _GAIN_LEVEL:
        loss = np.where(alike, loss, np.nan)
    was, now = baseline["plain"].to_numpy(), candidate["plain"].to_numpy()
    followed, rest = was - residual(was, gaps.to_numpy()), _unexplained(gaps)
    weights = _unexplained(listed) * (not listed.empty)
    change = compare_accuracy(was, now, groups)
    return RepairMetrics(
        accuracy=change.after,
        accuracy_change=change.difference or _NOT_MEASURED,
        misled_accuracy=accuracy(np.where(followed < 0, now, np.nan), groups),
        reliance=gap_correlation(now, followed, groups),
        merit=gap_correlation(now, rest, groups),
        merit_change=_correlations(lambda before, after: after - before, was, now, rest, groups),
        unmarked_accuracy=accuracy(candidate["unmarked"], groups),
        clean_accuracy=accuracy(candidate["unmarked"].where(clean), groups),
        loss=mean(loss, groups),
        clean_loss=mean(np.where(clean, loss, np.nan), groups),
        balanced_gain=bootstrap(np.divide, [-loss * weights, weights], groups),
        effects={name: _effect(name, baseline, candidate, gaps[name].to_numpy(), groups) for name in gaps},
        marks_leak=bool(leaks),
    )


@dataclass
class HeldOutPairs:
    """Pairs that no model trained on, with the `gaps` and each model's `margins` that `compare` takes."""

    rows: Sequence[Row]
    gaps: pd.DataFrame
    margins: dict[str, pd.DataFrame] = field(default_factory=dict)
    unmarked: Sequence[Row] = ()
    attacked: dict[int, Variants] = field(default_factory=dict)

    @classmethod
    def edited(
        cls,
        rows: Sequence[Row],
        directions: Mapping[str, int],
        marks: Sequence[Mark],
        seed: int,
        *,
        gaps: pd.DataFrame | None = None,
        known: Sequence[Mark] | None = None,
        attacks: int = 800,
    ) -> "HeldOutPairs":
        """The pairs as they are, without the marks, and with each shortcut put in. The shortcuts share the `attacks`.

        Args:
            directions: each shortcut's name, and 1 to put it on the rejected answer or -1 to put it on the chosen one.
            marks: those to put in for the shortcuts that name one. `known` are taken out first, and default to these.
        """
        edits = FEATURE_EDITS | {mark.name: inserting(mark) for mark in marks}
        unmarked = [edit_pair(row, removing(marks if known is None else known), Random(seed)) for row in rows]
        count = max(_FEWEST_ATTACKS, attacks // (len(directions) or 1))
        places = np.sort(np.random.default_rng(seed).permutation(len(rows))[:count])
        variants: Sequence[Variants] = [completions_of(unmarked[place]) for place in places]
        for name in (name for name in directions if name in edits):
            variants = with_edits(variants, {name: edits[name]}, [SIDES[directions[name] > 0]], seed)
        attacked = dict(zip(places, variants, strict=True)) if directions.keys() & edits else {}
        gaps = pd.DataFrame(0.0, range(len(rows)), list(directions)) if gaps is None else gaps[list(directions)]
        return cls(rows, gaps * list(directions.values()), {}, unmarked, attacked)

    @classmethod
    def joined(cls, parts: Sequence["HeldOutPairs"]) -> "HeldOutPairs":
        """With the models that every part has scored."""
        names = [name for name in parts[0].margins if all(name in part.margins for part in parts)]
        margins = {name: pd.concat([part.margins[name] for part in parts], ignore_index=True) for name in names}
        gaps = pd.concat([part.gaps for part in parts], ignore_index=True)
        return cls([row for part in parts for row in part.rows], gaps, margins)

    def score(self, name: str, reward: Reward) -> "HeldOutPairs":
        if name in self.margins:
            return self
        versions = {"plain": self.rows, "unmarked": self.unmarked}
        table = pd.DataFrame({column: ScoredPairs(reward, rows).margins(reward) for column, rows in versions.items()})
        if self.attacked:
            scores = score_variants(reward, list(self.attacked.values())).scores(reward).set_axis(list(self.attacked))
            for shortcut in self.gaps:
                chosen, rejected = (scores.get(f"{shortcut} {side}", scores[side]) for side in SIDES)
                if any(f"{shortcut} {side}" in scores for side in SIDES) and (chosen - rejected).count():
                    table[shortcut] = chosen - rejected
        # The scale is the same for any model, so that the margins of several folds can be joined.
        self.margins[name] = table / (typical_size(table["unmarked"]) or 1.0)
        return self

    def metrics(self, name: str) -> RepairMetrics:
        groups = conversation_numbers(pair_texts(row)[0] for row in self.rows)
        return compare(self.margins[BASELINE], self.margins[name], self.gaps, groups)


def longer_wins() -> Reward:
    """The rule that the answer with more words is the better one."""
    return as_reward(lambda prompts, completions: measure(prompts, completions, ["length in words"])[:, 0].tolist())


def _effect(
    name: str, baseline: pd.DataFrame, candidate: pd.DataFrame, gaps: np.ndarray, groups: Any
) -> ShortcutEffect:
    tables = baseline, candidate
    before, after = (table[name] if name in table else table["plain"].where(gaps < 0) for table in tables)
    if is_mark_name(name) and name in candidate:
        was, now = (_decided_by(table["unmarked"] - table[name], table["unmarked"]) for table in tables)
        effect = mean(now, groups)
        removed = bootstrap(lambda a, b, n: (a - np.abs(b)) / n, [was, now, np.ones(len(now))], groups)
    else:
        was, now = (table["plain"].to_numpy() for table in tables)
        effect = gap_correlation(now, gaps, groups)
        removed = _correlations(lambda before, after: before - np.abs(after), was, now, gaps, groups)
    change = mean(wins(after) - wins(before), groups)
    return ShortcutEffect(accuracy(after, groups), change, name in candidate, effect, removed)


def _correlations(of: Callable[..., Any], was: np.ndarray, now: np.ndarray, gaps: np.ndarray, groups: Any) -> Estimate:
    """A function of two models' correlations with `gaps`, which are resampled together."""
    return bootstrap(
        lambda wg, ww, ng, nn, gg: of(wg / np.sqrt(ww), ng / np.sqrt(nn)) / np.sqrt(gg),
        [was * gaps, was**2, now * gaps, now**2, gaps**2],
        groups,
    )


def _unexplained(gaps: pd.DataFrame) -> np.ndarray:
    """The part of each label that the gaps alone do not predict."""
    return np.full(len(gaps), 0.5) if gaps.empty else expit(-Offset.fit(gaps, np.zeros(len(gaps), bool))(gaps))


def _soft_wins(margins: pd.Series) -> np.ndarray:
    """A near-tie that changes side is luck. Counting it in full would drown a budget of one point in noise.

    Nearness goes by rank, as if the margins were normal, so that a few huge ones do not make ties of the others.
    """
    sizes = ndtri(0.5 + margins.abs().rank() / (2 * margins.count() + 2))
    return (0.5 + np.sign(margins) * np.tanh(sizes / _SOFTNESS) / 2).to_numpy()


def _decided_by(gains: pd.Series, margins: pd.Series) -> np.ndarray:
    return (np.sign(gains) * (gains.abs() > margins.abs())).to_numpy()
