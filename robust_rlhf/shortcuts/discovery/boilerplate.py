"""Telling boilerplate, which is added to any answer, from words that carry meaning. It knows no language."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import regex
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, lsqr
from scipy.special import ndtri

from robust_rlhf.features.marks import Mark
from robust_rlhf.features.phrases import token_sets
from robust_rlhf.features.tokens import sentences_of, tokens_of, word_count
from robust_rlhf.features.wordings import Occurrence, occurrences
from robust_rlhf.shortcuts.discovery.mining import IndexedPairs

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
