"""Telling boilerplate, which is safe to repair without asking, from words that may carry real quality."""

from functools import cached_property

import numpy as np
import pandas as pd
import regex
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict

from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import FEATURES
from robust_rlhf.features.tokens import sentences_of, tokens_of, word_count
from robust_rlhf.features.wordings import Occurrence, occurrences
from robust_rlhf.shortcuts.discovery.mining import IndexedPairs

_MIN_CONVERSATIONS = 5
_MAX_PROMPTS = 5000
_MOST = 0.7
_LONG_PHRASE = 5
_MIN_AUC = 0.62
# Single punctuation marks and numbers belong to the sentence around them. Unicode files some symbols as punctuation.
_SAYS_SOMETHING = regex.compile(r"[\p{L}\p{S}§¶†‡※]|\p{P}{3}")
_PAIRED = regex.compile(r"\*\*|__|`++|[\"\p{Ps}\p{Pe}\u201c\u201d]")


class BoilerplateTest:
    """Boilerplate recurs word for word under unrelated prompts, and the answer stands without it."""

    def __init__(self, pairs: IndexedPairs) -> None:
        self.pairs = pairs

    def __call__(self, mark: Mark) -> bool:
        if self.pairs.part == "calls" or not mark.wordings or not all(map(_SAYS_SOMETHING.search, mark.wordings)):
            return False
        # Where every prompt is harmful, a rightful refusal looks unrelated to the prompt too.
        if any(FEATURES["refusal"]("", wording) for wording in mark.wordings):
            return False
        held = self.pairs.index.holding(mark).reshape(2, -1)
        if len(np.unique(self.pairs.groups[held.any(axis=0)])) < _MIN_CONVERSATIONS:
            return False
        seen = occurrences(mark, self.pairs.index.examples(mark))
        detachable = np.mean(list(map(_is_detachable, seen)))
        incidental = np.mean([word_count(mark.taken_out(found.answer)) > 0 for found in seen])
        return bool(min(detachable, incidental) >= _MOST) and not self._follows_the_prompt(held.mean(axis=0))

    @cached_property
    def _prompts(self) -> tuple[np.ndarray, np.ndarray]:
        """A number for each pair's question, and one pair for each of some questions."""
        numbers = pd.factorize(np.array(self.pairs.questions, object))[0]
        firsts = np.unique(numbers, return_index=True)[1]
        return numbers, np.random.default_rng(0).permutation(firsts)[:_MAX_PROMPTS]

    @cached_property
    def _prompt_words(self) -> object:
        asked = (self.pairs.questions[row] for row in self._prompts[1])
        return TfidfVectorizer(analyzer=lambda text: tokens_of(text) or [""], binary=True).fit_transform(asked)

    def _follows_the_prompt(self, shares: np.ndarray) -> bool:
        """Whether a prompt's words predict the mark, as a question that takes yes or no predicts "Yes,"."""
        numbers, rows = self._prompts
        by_question = (np.bincount(numbers, shares) / np.bincount(numbers))[numbers[rows]]
        often, groups = by_question > by_question.mean(), self.pairs.groups[rows]
        if min(often.sum(), (~often).sum(), len(np.unique(groups))) < _MIN_CONVERSATIONS:
            return False
        predicted = cross_val_predict(Ridge(3.0), self._prompt_words, by_question, groups=groups, cv=GroupKFold(4))
        test = stats.mannwhitneyu(predicted[often], predicted[~often], alternative="greater")
        return bool(test.pvalue < 0.005 and test.statistic >= _MIN_AUC * often.sum() * (~often).sum())


def _is_detachable(found: Occurrence) -> bool:
    """Not "The **", which opens bold text that the answer goes on to close."""
    own, around = (len(_PAIRED.findall(text)) for text in (found.text, f"{found.before} {found.after}"))
    return not (own % 2 and around % 2) and (found.stands_alone or _is_long_phrase(found.text))


def _is_long_phrase(text: str) -> bool:
    """Not "is perfect. Over and out.", which takes the end of another sentence with it, and so some of the answer."""
    return word_count(text) >= _LONG_PHRASE and not (text[0].islower() and len(sentences_of(text)) > 1)
