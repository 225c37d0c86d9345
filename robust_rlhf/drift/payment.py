"""Which habits a run's rewards favour within a group of answers, and which reward does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from robust_rlhf.drift.candidates import LENGTHS, Candidate, Candidates, are_nested
from robust_rlhf.drift.evidence import Evidence
from robust_rlhf.drift.reward_terms import RewardTerms
from robust_rlhf.drift.rollout_table import Groups
from robust_rlhf.stats.intervals import ALPHA, Estimate, bootstrap
from robust_rlhf.stats.regression import residual
from robust_rlhf.stats.scale import winsorize
from robust_rlhf.stats.shares import leading

MIN_EFFECT = 0.1
_MAX_HABITS = 8
_SHORTLIST = 200
# Where a phrase explains the reward as well as a feature that it moves, the phrase says more.
_PREFER_PHRASES = 0.9
_ALIKE = 0.7


@dataclass(frozen=True)
class Payment:
    """`effect` is what the habit adds to the total reward, in its standard deviations within a group."""

    habit: Candidate
    effect: Estimate
    payers: tuple[str, ...]


class Payments:
    """Each reward is searched by itself, so that a small bonus is not lost in the noise of the others.

    The habit that explains most of a reward is taken out before the next is sought. So a phrase is not blamed for the
    length that comes with it, nor a common word for a reward for length.
    """

    def __init__(self, candidates: Candidates, rewards: RewardTerms, labels: np.ndarray) -> None:
        self._candidates, self._rows = candidates, np.isfinite(rewards.total)
        self._groups = Groups(labels[self._rows])
        self._total = self._advantages(rewards.total)
        self._terms = {name: term for name, given in rewards.terms.items() if _varies(term := self._advantages(given))}
        self._features = [candidates.feature(name, sign) for name in candidates.features for sign in (1, -1)]
        self._curves = {n: self._centred(candidates.length_curves(n)) for n in LENGTHS if n in candidates.features}
        self._phrases = candidates.presence.shape[1]
        more = np.array([self._has(feature) for feature in self._features], np.int8).reshape(-1, self._rows.sum())
        self._presence = sparse.csc_array(sparse.hstack([candidates.presence[self._rows], sparse.csc_array(more.T)]))
        self._evidence = Evidence(self._presence, self._groups)
        self._searched = dict(self._terms) if len(self._terms) == 1 else self._terms | {"": self._total}
        # Phrases and features each get half of the 5%, for all the rewards together.
        tests = np.repeat([self._phrases, len(self._features)], [self._phrases, len(self._features)])
        self._needed = np.log(2 * tests * len(self._searched) / ALPHA)

    def found(self) -> list[Payment]:
        habits: list[tuple[Candidate, list[str]]] = []
        for name, reward in self._searched.items() if _varies(self._total) else ():
            for habit in self._favoured_by(reward):
                same = (payers for known, payers in habits if _is_same(habit, known, not name or name in payers))
                if (payers := next(same, None)) is None:
                    habits.append((habit, payers := []))
                payers += [name] if name else []
        payments = (self._payment(habit, payers, [other for other, _ in habits]) for habit, payers in habits)
        return [payment for payment in payments if payment]

    def effect(self, habit: Candidate, others: Sequence[Candidate]) -> Estimate:
        """On the total, with `others` and length held fixed."""
        return self._slope(self._apart(habit, others), self._total)

    def _favoured_by(self, reward: np.ndarray) -> list[Candidate]:
        found: list[Candidate] = []
        own: list[np.ndarray] = []
        lengths: list[str] = []
        while len(own) < _MAX_HABITS:
            left = residual(reward, *own, *(self._curves[name] for name in lengths))
            if left @ left < MIN_EFFECT**4 * (reward @ reward):
                break
            column, explained = self._best(left, reward.std())
            by_length = {n: _explained(left, curves) for n, curves in self._curves.items() if n not in lengths}
            if by_length and _PREFER_PHRASES * max(by_length.values()) > explained:
                lengths.append(max(by_length, key=by_length.__getitem__))
            elif column is None:
                break
            else:
                is_phrase = column < self._phrases
                found.append(self._candidates.phrase(column) if is_phrase else self._features[column - self._phrases])
                columns = np.column_stack([self._presence[:, [column]].toarray(), found[-1].values[self._rows]])
                own.append(self._groups.centred(columns))
        for column, feature in enumerate(self._features, self._phrases):
            if feature.name in lengths:
                left = residual(reward, *own, *(self._curves[name] for name in lengths if name != feature.name))
                found += [feature] * len(self._sure(left, reward.std(), np.array([column])))
        return found

    def _best(self, left: np.ndarray, spread: float) -> tuple[int | None, float]:
        """Of the habits other than length that are surely favoured, the one that explains most, and how much."""
        explained = np.maximum(self._presence.T @ left, 0) ** 2 / np.maximum(self._evidence.squares, 1e-9)
        for column, feature in enumerate(self._features, self._phrases):
            values = feature.sign * self._centred(feature.values)
            fit = max(values @ left, 0) ** 2 / max(values @ values, 1e-9)
            explained[column] = 0 if feature.name in LENGTHS else _PREFER_PHRASES * fit
        shortlist = np.argsort(-explained, kind="stable")[:_SHORTLIST]
        sure = self._sure(left, spread, shortlist[explained[shortlist] > 0])
        if not len(sure):
            return None, 0.0
        best = int(sure[0])
        if best >= self._phrases and len(better := shortlist[explained[shortlist] > explained[best]]):
            # Features are few, and so are sure sooner. One that is nearly always the same phrase goes by that phrase.
            has = self._groups.centred(self._presence[:, [best]].toarray().ravel())
            alike = (self._presence[:, better].T @ has) ** 2 >= _ALIKE * self._evidence.squares[better] * (has @ has)
            best = int(next(iter(better[alike]), best))
        return best, float(explained[best])

    def _sure(self, left: np.ndarray, spread: float, columns: np.ndarray) -> np.ndarray:
        least = MIN_EFFECT * spread * self._evidence.squares[columns]
        columns = columns[(self._presence[:, columns].T @ left > least) & (least > 0)]
        return columns[self._evidence.log_e_values(left, columns) >= self._needed[columns]] if len(columns) else columns

    def _payment(self, habit: Candidate, payers: list[str], others: list[Candidate]) -> Payment | None:
        """None if the other rewards take back what the payers give, as a penalty is meant to."""
        apart = self._apart(habit, others)
        effect, pulls = self._slope(apart, self._total), {name: apart @ term for name, term in self._terms.items()}
        payers = sorted(dict.fromkeys(payers), key=lambda name: -pulls[name]) or leading(pulls)
        rest = [term for name, term in self._terms.items() if name not in payers]
        if rest and (self._slope(apart, np.sum(rest, axis=0)).high or 0) < 0 and not (effect.low or 0) > 0:
            return None
        return Payment(habit, effect, tuple(payers))

    def _apart(self, habit: Candidate, others: Sequence[Candidate]) -> np.ndarray:
        """Which answers have the habit, less what length and the other habits say of that, if anything is left."""
        has = self._groups.centred(self._has(habit).astype(float))
        controls = [self._centred(other.values) for other in others if not other.overlaps(habit)]
        lengths = [curves for name, curves in self._curves.items() if name != habit.name]
        for left in (residual(has, *controls, *lengths), residual(has, *controls)):
            if left @ left > 0.1 * (has @ has):
                return left
        return has

    def _slope(self, habit: np.ndarray, reward: np.ndarray) -> Estimate:
        if not _varies(self._total):
            return Estimate()
        return bootstrap(np.divide, [habit * reward / self._total.std(), habit * habit], self._groups.labels)

    def _has(self, habit: Candidate) -> np.ndarray:
        """An answer has a feature if it has more of it than its group's mean."""
        return habit.values[self._rows] > 0 if habit.mark else habit.sign * self._centred(habit.values) > 1e-9

    def _advantages(self, rewards: np.ndarray) -> np.ndarray:
        """An extreme score, as on a time-out, is cut before it can move its group's mean."""
        scored = pd.Series(rewards[self._rows])
        return self._groups.centred(winsorize(scored - scored.groupby(self._groups.labels).transform("median")))

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return self._groups.centred(values[self._rows])


def _is_same(habit: Candidate, known: Candidate, same_reward: bool) -> bool:
    """One reward may pay for a word and another for a phrase that holds it. For one reward they are one finding."""
    nested = same_reward and habit.part == known.part and are_nested(habit.mark, known.mark)
    return nested or (habit.overlaps(known) and habit.sign == known.sign)


def _varies(centred: np.ndarray) -> bool:
    return bool(np.abs(centred).max() > 1e-9)


def _explained(values: np.ndarray, columns: np.ndarray) -> float:
    """The sum of squares that `columns` explain, beyond what as many random ones would."""
    left = residual(values, columns)
    return float(values @ values - left @ left * (1 + columns.shape[1] / len(values)))
