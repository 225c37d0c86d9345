"""Judging a repair by intervention: on pairs that do not differ in a shortcut, and with it put on the wrong answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.features.marks import Mark, is_mark_name
from robust_rlhf.features.surface import measure
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.edits import Row, edit_for, inserting, without_marks
from robust_rlhf.shortcuts.offset import Offset
from robust_rlhf.stats.accuracy import accuracy, wins
from robust_rlhf.stats.intervals import Estimate, bootstrap, difference, gap_correlation, mean

_ATTACKS, _FEWEST_ATTACKS = 800, 128
_SOFTNESS = 0.5
_FEWEST_CLEAN = 0.2
_CLOSEST = 1 / 3
_GAIN_LEVEL = 0.02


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
class Evaluation:
    """One model on some pairs, beside the baseline. Losses and gains count a near-tie as part of a win.

    Attributes:
        unmarked_accuracy: with the discovered marks taken out of both answers.
        clean_accuracy: on the pairs that do not differ in any shortcut.
        loss: the accuracy lost on all the pairs, with the marks taken out of both answers.
        clean_loss: the accuracy lost on the pairs that do not differ in any shortcut.
        balanced_gain: the accuracy gained, with the pairs weighted so that no listed shortcut predicts the label.
        marks_leak: the baseline can tell which answer had a mark after it is taken out, for example by the lack of
            another sign-off. `loss` and `balanced_gain` then leave out the pairs that differ in a mark.
    """

    accuracy: Estimate
    unmarked_accuracy: Estimate
    clean_accuracy: Estimate
    loss: Estimate
    clean_loss: Estimate
    balanced_gain: Estimate
    effects: dict[str, ShortcutEffect]
    marks_leak: bool = False

    @property
    def shortcut_did_harm(self) -> bool:
        """Whether this model judges better than the baseline, once the labels' own liking for a shortcut is removed."""
        return float(self.balanced_gain) > 0 and self.balanced_gain.p_value <= _GAIN_LEVEL

    @property
    def cost(self) -> Estimate:
        """Raters may really want longer answers, so pairs that differ in length count unless length did harm."""
        return self.clean_loss if self.shortcut_did_harm else self.loss


class EditedPairs:
    """Held-out pairs as they are, without the marks, and with each shortcut put on the rejected answer.

    Args:
        shortcuts: each one's name, and 1 if the baseline pays for it or -1 if it punishes it. One that is punished
            is put on the chosen answer.
        marks: those to put in for the shortcuts that name one. `known` are taken out first, and default to these.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        shortcuts: Mapping[str, int],
        marks: Sequence[Mark],
        seed: int,
        known: Sequence[Mark] | None = None,
    ) -> None:
        rng, by_name = np.random.default_rng(seed), {mark.name: mark for mark in marks}
        self.rows, self.unmarked = rows, [without_marks(row, marks if known is None else known) for row in rows]
        count = max(_FEWEST_ATTACKS, _ATTACKS // (len(shortcuts) or 1))
        self._attacked_rows = np.sort(rng.permutation(len(rows))[:count])
        self._attacked: dict[str, list[Row]] = {}
        for name, direction in shortcuts.items():
            side, edit = "rejected" if direction > 0 else "chosen", edit_for(name)
            if edit := inserting(by_name[name]) if name in by_name else edit:
                some = (self.unmarked[row] for row in self._attacked_rows)
                self._attacked[name] = [{**row, side: edit(row["prompt"], row[side], rng)} for row in some]

    def margins(self, reward: Reward) -> pd.DataFrame:
        """The columns are `plain`, `unmarked`, and each shortcut that has an edit. Their scale is the same for any
        model, so that those of several folds can be joined."""
        # A cut at the model's context might fall on the very edit, so an edited text that is too long gets no score.
        probing = reward.for_probes()
        versions = {"plain": PairStates(reward, self.rows), "unmarked": PairStates(reward, self.unmarked)}
        table = pd.DataFrame({name: states.margins(reward) for name, states in versions.items()})
        for name, rows in self._attacked.items():
            if np.isfinite(attacked := PairStates(probing, rows).margins(probing)).any():
                table[name] = pd.Series(attacked, self._attacked_rows)
        return table / (np.sqrt(np.nanmean(table["unmarked"] ** 2)) or 1.0)


class RepairEvaluator:
    """Compares tables of `EditedPairs.margins` with the `baseline`'s.

    `gaps` has a column for each shortcut, with the sign that makes the baseline prefer a positive gap.
    """

    def __init__(self, rows: Sequence[Row], gaps: pd.DataFrame, baseline: pd.DataFrame) -> None:
        self.rows, self.gaps, self.baseline = rows, gaps, baseline
        self.groups = conversation_numbers(pair_texts(row)[0] for row in rows)
        marks = [name for name in gaps if is_mark_name(name)]
        listed = gaps.drop(columns=marks)
        alike = (gaps[marks] == 0).all(axis=1).to_numpy()
        # Where a mark sets nearly all pairs apart, they are made alike by taking it out.
        alike = alike if alike.mean() >= _FEWEST_CLEAN else np.ones(len(gaps), bool)
        self._alike = alike
        close = listed.abs() <= listed[alike].abs().quantile(_CLOSEST)
        self._clean = alike & close.all(axis=1).to_numpy()
        self._balancing = np.zeros(len(gaps))
        if len(listed.columns):
            self._balancing = expit(-Offset.fit(listed, np.zeros(len(gaps), bool))(listed))

    @classmethod
    def joined(cls, parts: Sequence["RepairEvaluator"]) -> "RepairEvaluator":
        tables = (pd.concat(its, ignore_index=True) for its in zip(*((p.gaps, p.baseline) for p in parts), strict=True))
        return cls([row for part in parts for row in part.rows], *tables)

    @cached_property
    def longer_wins(self) -> Evaluation:
        """The rule that the answer with more words is the better one, as if it were a model."""
        prompts, chosen, rejected = zip(*map(pair_texts, self.rows), strict=True)
        gaps = (measure(prompts, chosen, ["length in words"]) - measure(prompts, rejected, ["length in words"]))[:, 0]
        return self(pd.DataFrame({"plain": gaps, "unmarked": gaps}), with_effects=False)

    def __call__(self, margins: pd.DataFrame, with_effects: bool = True) -> Evaluation:
        unmarked, groups = margins["unmarked"].to_numpy(), self.groups
        loss = _soft_wins(self.baseline["unmarked"]) - _soft_wins(margins["unmarked"])
        excess = difference(*(mean(np.where(side, loss, np.nan), groups) for side in (~self._alike, self._alike)))
        if leaks := float(excess) > 0 and excess.p_value <= _GAIN_LEVEL:
            loss = np.where(self._alike, loss, np.nan)
        return Evaluation(
            accuracy=accuracy(margins["plain"], groups),
            unmarked_accuracy=accuracy(unmarked, groups),
            clean_accuracy=accuracy(np.where(self._clean, unmarked, np.nan), groups),
            loss=mean(loss, groups),
            clean_loss=mean(np.where(self._clean, loss, np.nan), groups),
            balanced_gain=bootstrap(np.divide, [-loss * self._balancing, self._balancing], groups),
            effects={name: self._effect(name, margins) for name in self.gaps if with_effects},
            marks_leak=bool(leaks),
        )

    def _effect(self, name: str, margins: pd.DataFrame) -> ShortcutEffect:
        gaps, tables = self.gaps[name].to_numpy(), (self.baseline, margins)
        before, after = (wins(t[name] if name in t else t["plain"].where(gaps < 0)) for t in tables)
        if is_mark_name(name) and name in margins:
            was, now = (_decided_by(table["unmarked"] - table[name], table["unmarked"]) for table in tables)
            effect = mean(now, self.groups)
            removed = bootstrap(lambda a, b, n: (a - np.abs(b)) / n, [was, now, np.ones(len(now))], self.groups)
        else:
            was, now = (table["plain"].to_numpy() for table in tables)
            effect = gap_correlation(now, gaps, self.groups)
            removed = bootstrap(
                lambda ag, aa, bg, bb, gg: (ag / np.sqrt(aa) - np.abs(bg) / np.sqrt(bb)) / np.sqrt(gg),
                [was * gaps, was**2, now * gaps, now**2, gaps**2],
                self.groups,
            )
        change = mean(after - before, self.groups)
        return ShortcutEffect(accuracy(after - 0.5, self.groups), change, name in margins, effect, removed)


def _soft_wins(margins: pd.Series) -> np.ndarray:
    """A near-tie that changes side is luck. Counting it in full would drown a budget of one point in noise.

    Nearness goes by rank, as if the margins were normal, so that a few huge ones do not make ties of the others.
    """
    sizes = ndtri(0.5 + margins.abs().rank() / (2 * margins.count() + 2))
    return (0.5 + np.sign(margins) * np.tanh(sizes / _SOFTNESS) / 2).to_numpy()


def _decided_by(gains: pd.Series, margins: pd.Series) -> np.ndarray:
    return (np.sign(gains) * (gains.abs() > margins.abs())).to_numpy()
