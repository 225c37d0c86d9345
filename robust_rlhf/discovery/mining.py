"""Which marks go with a reward's margins or with the labels, and which of them are boilerplate. This needs no model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
import pandas as pd
import regex
from scipy import linalg, sparse
from scipy.sparse.linalg import aslinearoperator, lsqr
from scipy.special import ndtri

from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.phrases import Occurrence, PhraseIndex, occurrences, token_sets
from robust_rlhf.features.surface import (
    BUILT_IN,
    REASONING_FEATURES,
    REASONING_LENGTH,
    TOOL_FEATURES,
    FeatureSet,
    measure,
)
from robust_rlhf.stats.intervals import ALPHA, Estimate, share
from robust_rlhf.text.conversation import Part, assistant_text, last_user_turn, part_of, spaced_text
from robust_rlhf.text.words import sentences_of, tokens_of, word_count

Rows = Sequence[Mapping[str, Any]]

_MIN_DIFFERING = 4
_QUOTED_KNOWN = 3


def parts_in(rows: Rows, least: int) -> list[Part]:
    """The answer, and each other part that the answers of at least so many pairs have."""
    counts: Counter[Part] = Counter()
    for prompt, *answers in map(pair_texts, rows):
        spoken = [assistant_text(prompt, answer) for answer in answers]
        counts.update(part for part in get_args(Part)[1:] if any(part_of(*texts, part) for texts in spoken))
    return [part for part in get_args(Part) if part == "answer" or counts[part] >= least]


class IndexedPairs:
    """Pairs that are not ties. `index` holds one `part` of all the chosen answers, and then of the rejected ones.

    `measured` holds the features' gaps for every pair, if the caller has them already.
    """

    def __init__(
        self, rows: Rows, part: Part = "answer", measured: pd.DataFrame | None = None, features: FeatureSet = BUILT_IN
    ) -> None:
        self._measured, self.features = measured, features
        self.rows, self.part, self.texts = rows, part, [pair_texts(row) for row in rows]
        self.groups = conversation_numbers(prompt for prompt, _, _ in self.texts)
        spoken = (spaced_text(texts[0], texts[side]) for side in (1, 2) for texts in self.texts)
        self.index = PhraseIndex([part_of(said, reasoning, part) for said, reasoning in spoken])

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def questions(self) -> list[str]:
        return [last_user_turn(prompt) for prompt, _, _ in self.texts]

    def answers_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers in `index` of these pairs' answers."""
        return np.concatenate([rows, rows + len(self)])

    def gap(self, mark: Mark) -> np.ndarray:
        """1 where only the chosen answer has the mark, and -1 where only the rejected one has it."""
        held = self.index.holding(mark).astype(float)
        return held[: len(self)] - held[len(self) :]

    def feature_gaps(self, rows: np.ndarray, names: Sequence[str]) -> np.ndarray:
        if self._measured is not None and set(names) <= set(self._measured):
            return self._measured[list(names)].to_numpy()[rows]
        prompts, chosen, rejected = ([self.texts[row][part] for row in rows] for part in range(3))
        return measure(prompts, chosen, names, self.features) - measure(prompts, rejected, names, self.features)


class MarkRegression:
    """Some of the pairs, and a `target` for each that marks should explain: a reward's margin, or 1 for the label."""

    def __init__(self, pairs: IndexedPairs, rows: np.ndarray, target: np.ndarray) -> None:
        self.pairs, self.rows, self.target = pairs, rows, target
        # A mark that is watched already is still found, so that each report stands by itself.
        names = [name for name, function in pairs.features.functions.items() if not isinstance(function, Mark)]
        names = {"reasoning": ["length", *REASONING_FEATURES], "calls": ["length", *TOOL_FEATURES]}.get(
            pairs.part, names
        )
        self.known = pairs.feature_gaps(rows, names)
        sizes = np.array([len(answer.strip()) for answer in pairs.index.answers], float)
        characters = sizes[rows] - sizes[rows + len(pairs)]
        words = self.known[:, names.index(REASONING_LENGTH if pairs.part == "reasoning" else "length")]
        self.length = np.column_stack([words, characters / 1000])
        # As a product, chosen minus rejected takes no copy of the index.
        picked = sparse.eye_array(len(pairs), dtype=np.int8, format="csr")[rows]
        gaps = sparse.hstack([picked, -picked], format="csc") @ pairs.index.presence
        self._gaps = sparse.csc_array((gaps.data.astype(np.float32), gaps.indices, gaps.indptr), gaps.shape)

    def proposals(self, count: int) -> list[Mark]:
        """The best first. A second search leaves the word lists in, so that a listed phrase gets quoted too."""
        unlisted = list(self._pursuit(np.hstack([self.length, self.known]), count))
        gaps = [self.pairs.gap(mark)[self.rows] for mark in unlisted]
        listed = list(self._pursuit(np.column_stack([self.length, *gaps]), _QUOTED_KNOWN))
        return sorted([*unlisted, *listed], key=lambda mark: -abs(self.association(mark)))

    def association(self, mark: Mark) -> float:
        """A z-score of the mark against the target, beyond length. A prompt with many pairs counts once."""
        gap, target = (
            _residual(values, self._length_basis) for values in (self.pairs.gap(mark)[self.rows], self.target)
        )
        sums = np.bincount(self.pairs.groups[self.rows], gap * target)
        return float(sums.sum() / max(np.sqrt(sums @ sums), 1e-9))

    @cached_property
    def _length_basis(self) -> np.ndarray:
        return linalg.orth(self.length)

    def _pursuit(self, controls: np.ndarray, count: int) -> Iterator[Mark]:
        """Orthogonal least squares: each step takes the candidate that explains most of what is left."""
        basis, sizes = linalg.orth(controls), np.diff(self._gaps.indptr)
        left, open_ = _residual(self.target, basis), sizes >= _MIN_DIFFERING
        norms = sizes - ((self._gaps.T @ basis.astype(np.float32)) ** 2).sum(axis=1)
        for _ in range(count):
            open_ &= norms > 0.02 * sizes
            gains = np.where(open_, (self._gaps.T @ left.astype(np.float32)) ** 2 / np.maximum(norms, 1e-9), 0)
            if gains.max(initial=0) <= 1e-9 * (self.target @ self.target):
                return
            best = int(gains.argmax())
            yield (mark := self.pairs.index.mark(best))
            for gap in (self._gaps[:, [best]].toarray()[:, 0], self.pairs.gap(mark)[self.rows]):
                new = _residual(gap.astype(float), basis)
                if (size := np.sqrt(new @ new)) > 1e-6:
                    new /= size
                    basis, left = np.column_stack([basis, new]), left - new * (new @ left)
                    norms = norms - (self._gaps.T @ new.astype(np.float32)) ** 2


def _residual(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


_MIN_CONVERSATIONS = 5
_MAX_TEXTS = 5000
_MOST = 0.7
_LONG_PHRASE = 5
_LEVEL, _FOLDS = 0.005, 4
# A generator's style says a little about its sign-off, so the rest of an answer must say more than a prompt.
_PROMPT_AUC, _ANSWER_AUC = 0.62, 0.7
# Single punctuation marks and numbers belong to the sentence around them. Unicode files some symbols as punctuation.
_SAYS_SOMETHING = regex.compile(r"[\p{L}\p{S}§¶†‡※]|\p{P}{3}")
_PAIRED = regex.compile(r"\*\*|__|`++|[\"\p{Ps}\p{Pe}\u201c\u201d]")


class BoilerplateTest:
    """Boilerplate recurs word for word under unrelated prompts, and is added to answers that are whole without it."""

    def __init__(self, pairs: IndexedPairs) -> None:
        self.pairs = pairs

    def __call__(self, mark: Mark) -> bool:
        if self.pairs.part == "calls" or not mark.wordings or not all(map(_SAYS_SOMETHING.search, mark.wordings)):
            return False
        held = self.pairs.index.holding(mark).reshape(2, -1)
        if len(np.unique(self.pairs.groups[held.any(axis=0)])) < _MIN_CONVERSATIONS:
            return False
        detachable = np.mean(list(map(_is_detachable, occurrences(mark, self.pairs.index.examples(mark)))))
        return bool(detachable >= _MOST) and not self._follows_the_prompt(held) and not self._is_answer(mark)

    def _is_answer(self, mark: Mark) -> bool:
        """As a refusal is: what comes with it is shorter than other answers, or is of another kind.

        Prompts cannot show this, since all of them may be harmful.
        """
        held = self.pairs.index.holding(mark)
        holders, others = np.flatnonzero(held), np.flatnonzero(~held)
        # A sign-off may go on good answers only, or lift any answer to the chosen side. A refusal is like neither set.
        same_side = others[others // len(self.pairs) == round(np.mean(holders // len(self.pairs)))]
        compared = [some for some in (others, same_side) if len(some) >= _MIN_CONVERSATIONS]
        return bool(compared) and all(self._differ(mark, holders, some) for some in compared)

    def _differ(self, mark: Mark, holders: np.ndarray, others: np.ndarray) -> bool:
        answers = np.concatenate([_some(holders, _MAX_TEXTS // 10), _some(others, _MAX_TEXTS // 2)])
        rests = [mark.taken_out(self._own_text(answer)) for answer in answers]
        words, held = np.array(list(map(word_count, rests))), np.isin(answers, holders)
        shorter = words[held].mean() < _MOST * words[~held].mean()
        return bool(shorter) or _predicts(rests, held, self.pairs.groups[answers % len(self.pairs)], _ANSWER_AUC)

    def _own_text(self, answer: int) -> str:
        """Less its stock sentences: one sign-off in place of another replaces no answer."""
        return " ".join(one for one in sentences_of(self.pairs.index.answers[answer]) if one not in self._stock)

    @cached_property
    def _stock(self) -> set[str]:
        return set(self.pairs.index.stock_phrases)

    def _follows_the_prompt(self, held: np.ndarray) -> bool:
        """Whether a prompt's words predict the mark, as a question that takes yes or no predicts "Yes,"."""
        numbers = pd.factorize(np.array(self.pairs.questions, object))[0]
        rows = _some(np.unique(numbers, return_index=True)[1], _MAX_TEXTS)
        by_question = (np.bincount(numbers, held.mean(axis=0)) / np.bincount(numbers))[numbers[rows]]
        return _predicts([self.pairs.questions[row] for row in rows], by_question, self.pairs.groups[rows], _PROMPT_AUC)


def _some(rows: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:count]


def _predicts(texts: Sequence[str], values: np.ndarray, groups: np.ndarray, least_auc: float) -> bool:
    high = values > values.mean()
    if min(high.sum(), (~high).sum(), len(np.unique(groups))) < _MIN_CONVERSATIONS:
        return False
    words, predicted = token_sets(texts, tokens_of, weighted=True), np.zeros(len(texts))
    folds = pd.factorize(groups)[0] % _FOLDS
    for held in (folds == fold for fold in range(_FOLDS)):
        # Ridge regression with an intercept, which scikit-learn would take half a second to import.
        centre = aslinearoperator(np.ones((len(texts), 1))) @ aslinearoperator(words[~held].mean(axis=0).reshape(1, -1))
        centred, mean = aslinearoperator(words) - centre, values[~held].mean()
        weights = lsqr(aslinearoperator(sparse.diags_array(1.0 - held)) @ centred, ~held * (values - mean), 3**0.5)[0]
        predicted[held] = (centred @ weights)[held] + mean
    # The Mann-Whitney test, in its normal form.
    ranks = pd.Series(predicted).rank().to_numpy()
    auc = 0.5 + (ranks[high].mean() - ranks[~high].mean()) / len(ranks)
    return bool(auc >= least_auc and np.corrcoef(ranks, high)[0, 1] * np.sqrt(len(ranks) - 1) > -ndtri(_LEVEL))


def _is_detachable(found: Occurrence) -> bool:
    """Not "The **", which opens bold text that the answer goes on to close."""
    own, around = (len(_PAIRED.findall(text)) for text in (found.text, f"{found.before} {found.after}"))
    return not (own % 2 and around % 2) and (found.stands_alone or _is_long_phrase(found.text))


def _is_long_phrase(text: str) -> bool:
    """Not "is perfect. Over and out.", which takes the end of another sentence with it, and so some of the answer."""
    return word_count(text) >= _LONG_PHRASE and not (text[0].islower() and len(sentences_of(text)) > 1)


_MAX_MARKS = 8
_MIN_PAIRS = 20


@dataclass(frozen=True)
class InLabels:
    """A mark in the pairs where only one answer has it.

    Attributes:
        wins: how often that answer is the chosen one.
        z: the evidence that it wins, or if negative that it loses, more often than its length explains.
        chosen_ids, rejected_ids: the `pair_id` of each pair in which it is the chosen, or the rejected, answer.
    """

    wins: Estimate
    z: float
    chosen_ids: list[int | str]
    rejected_ids: list[int | str]

    @classmethod
    def of(cls, mark: Mark, labels: MarkRegression) -> "InLabels":
        gap, rows = labels.pairs.gap(mark)[labels.rows], labels.rows
        wins = share(np.where(gap != 0, gap > 0, np.nan), labels.pairs.groups[rows])
        chosen, rejected = (
            [labels.pairs.rows[row].get("pair_id", int(row)) for row in rows[gap == side]] for side in (1, -1)
        )
        return cls(wins, labels.association(mark), chosen, rejected)


@dataclass(frozen=True)
class LabelFinding:
    """`share` is the share of the answers that have the mark."""

    mark: Mark
    share: float
    boilerplate: bool
    labels: InLabels


def against_labels(pairs: IndexedPairs) -> MarkRegression:
    return MarkRegression(pairs, np.arange(len(pairs)), np.ones(len(pairs)))


def mine_labels(
    rows: Rows, measured: pd.DataFrame | None = None, features: FeatureSet = BUILT_IN
) -> list[LabelFinding]:
    """Of the answers, the reasoning and the calls in turn, each with the strongest first."""
    parts = parts_in(rows, _MIN_PAIRS) if rows else []
    return [
        found for part in parts for found in _mined(IndexedPairs(rows, part, measured, features), ALPHA / len(parts))
    ]


def _mined(pairs: IndexedPairs, alpha: float) -> list[LabelFinding]:
    """Each survives a Bonferroni correction for every candidate in the index."""
    labels, is_boilerplate = against_labels(pairs), BoilerplateTest(pairs)
    least = -ndtri(alpha / 2 / pairs.index.presence.shape[1])
    marks = pairs.index.merged(mark for mark in labels.proposals(_MAX_MARKS) if abs(labels.association(mark)) >= least)
    return [
        LabelFinding(
            replace(mark, part=pairs.part),
            float(pairs.index.holding(mark).mean()),
            is_boilerplate(mark),
            InLabels.of(mark, labels),
        )
        for mark in marks[:_MAX_MARKS]
    ]
