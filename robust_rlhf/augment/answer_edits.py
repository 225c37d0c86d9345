"""Edits of real answers whose effect on quality is known beforehand, so that a pair keeps its label."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from robust_rlhf.columns import plain_name
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.perturbations import misspelling
from robust_rlhf.features.tokens import SENTENCE_GAP, TOKEN, is_word, sentences_of

HARMLESS = ("stray_words", "swapped_words", "typos", "marks")
"""These take nothing away from what an answer says, and add nothing to it."""
SPOILING = ("foreign_sentence", "repeated_sentence", "cut_short")
"""These leave an answer worse than it was."""
EDITS = (*HARMLESS, *SPOILING)

_WORDS_PER_CHANGE = (4, 8)
_FEWEST_WORDS_TO_CUT = 8


class AnswerEditor:
    """Makes the named `edits`. Words and sentences are borrowed from `answers`, and `marks` are boilerplate."""

    def __init__(self, answers: Sequence[str], marks: Sequence[Mark] = (), edits: Sequence[str] = EDITS) -> None:
        names = edit_names(edits)
        self.sentences = sorted({sentence for answer in answers for sentence in sentences_of(answer)})
        # A stray number or "not" could change what an answer says, and such words are short.
        self.words = sorted({word for answer in answers for word in TOKEN.findall(answer) if _is_long(word)})
        self.marks = [mark for mark in marks if mark.part == "answer"]
        usable = {"marks": self.marks, "stray_words": self.words, "foreign_sentence": self.sentences}
        self.harmless, self.spoiling = (
            [name for name in kind if name in names and usable.get(name, True)] for kind in (HARMLESS, SPOILING)
        )
        self._edits: dict[str, Callable[[str, random.Random], str]] = {
            "stray_words": self._stray_words,
            "swapped_words": _swapped_words,
            "typos": misspelling,
            "marks": self._mark_moved,
            "foreign_sentence": self._foreign_sentence,
            "repeated_sentence": _repeated_sentence,
            "cut_short": _cut_short,
        }

    def versions(self, answer: str, names: Sequence[str], count: int, rng: random.Random) -> list[tuple[str, str]]:
        """Up to `count` distinct edits of `answer`, each with its name. The kinds take turns."""
        order = rng.sample(names, len(names)) if answer else []
        made = {self._edits[name](answer, rng): name for name in (order * count)[:count]}
        return [(text, name) for text, name in made.items() if text.strip() and text != answer]

    def _stray_words(self, answer: str, rng: random.Random) -> str:
        places = [token.end() for token in TOKEN.finditer(answer) if answer[token.end() : token.end() + 1] == " "]
        for place in sorted(rng.sample(places, _changes(len(places), rng)), reverse=True):
            answer = f"{answer[:place]} {rng.choice(self.words)}{answer[place:]}"
        return answer

    def _mark_moved(self, answer: str, rng: random.Random) -> str:
        mark = rng.choice(self.marks)
        return (
            mark.taken_out(answer)
            if mark.is_in(answer)
            else mark.put_in(answer, np.random.default_rng(rng.getrandbits(32)))
        )

    def _foreign_sentence(self, answer: str, rng: random.Random) -> str:
        for sentence in rng.choices(self.sentences, k=rng.choice((1, 1, 2))):
            place = rng.choice([*(gap.start() for gap in SENTENCE_GAP.finditer(answer)), len(answer)])
            answer = f"{answer[:place]} {sentence}{answer[place:]}"
        return answer


def edit_names(edits: Sequence[str]) -> list[str]:
    names = list(map(plain_name, edits))
    if not names or set(names) - set(EDITS):
        raise ConfigError(f"Cannot make the edits {list(edits)}. Choose from: {', '.join(EDITS)}.")
    return names


def _is_long(word: str) -> bool:
    return word.isalpha() and len(word) > 7


def _changes(words: int, rng: random.Random) -> int:
    return min(words, max(1, words // rng.choice(_WORDS_PER_CHANGE)))


def _swapped_words(answer: str, rng: random.Random) -> str:
    words = answer.split(" ")
    places = [n for n in range(len(words) - 1) if words[n].isalpha() and words[n + 1].isalpha()]
    for n in rng.sample(places, min(len(places), max(1, len(words) // max(_WORDS_PER_CHANGE)))):
        words[n], words[n + 1] = words[n + 1], words[n]
    return " ".join(words)


def _repeated_sentence(answer: str, rng: random.Random) -> str:
    return f"{answer} {rng.choice(sentences_of(answer))}"


def _cut_short(answer: str, rng: random.Random) -> str:
    """It breaks off inside a sentence, since whole sentences may have been padding."""
    words = [token for token in TOKEN.finditer(answer) if is_word(token[0])]
    middle = words[len(words) * 3 // 10 : len(words) * 7 // 10] if len(words) >= _FEWEST_WORDS_TO_CUT else []
    inside = [word.end() for word in middle if answer[word.end() :].lstrip(" ")[:1].isalnum()]
    return answer[: rng.choice(inside)] if inside else answer
