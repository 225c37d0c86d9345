"""Which few words of an answer carry a fact, a step, or what the user asked for. No model is needed for this."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import regex

from robust_rlhf.features.tokens import TOKEN, is_word, sentences_of, tokens_of

# A number, or a run of capitalised words that does not start its sentence.
_FACT = regex.compile(r"(?<=[^\d.,])\d++(?:[.,]\d++)*+|(?<=[\w,] )\p{Lu}\p{Ll}{2,}(?: \p{Lu}\p{Ll}+)*+(?![\w'\u2019])")
_FEWEST_WORDS, _MOST_WORDS = 5, 60
_STEP_WORDS = 5
_COMMON_SHARE, _COMMON_COUNT = 0.02, 3


@dataclass(frozen=True)
class Span:
    """The characters from `start` to `end` of one sentence of `answer`, which begins at `offset`."""

    answer: str
    sentence: str
    offset: int
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.sentence[self.start : self.end]

    def sentence_with(self, replacement: str) -> str:
        return self.sentence[: self.start] + replacement + self.sentence[self.end :]

    def answer_with(self, replacement: str) -> str:
        return self.answer[: self.offset + self.start] + replacement + self.answer[self.offset + self.end :]


class SpanChooser:
    """`answers` show which words are so common that they say nothing."""

    def __init__(self, answers: Iterable[str]) -> None:
        words = [set(tokens_of(answer)) for answer in answers]
        self._counts = Counter(word for own in words for word in own)
        self._common = max(_COMMON_COUNT, _COMMON_SHARE * len(words))
        self._finders: dict[str, Callable[[str, str], list[tuple[int, int]]]] = {
            "fact": self._facts,
            "step": self._steps,
            "instruction": self._echoes,
        }

    def choose(self, attribute: str, question: str, answer: str, rng: random.Random) -> Span | None:
        """None if the answer has no such span. Questions are passed over, since they state nothing."""
        spans, offset = [], 0
        for sentence in sentences_of(answer):
            offset = answer.index(sentence, offset)
            if _FEWEST_WORDS <= len(_words(sentence)) <= _MOST_WORDS and not sentence.endswith(("?", "\uff1f")):
                spans += [
                    Span(answer, sentence, offset, *place) for place in self._finders[attribute](question, sentence)
                ]
            offset += len(sentence)
        return rng.choice(spans) if spans else None

    def _facts(self, question: str, sentence: str) -> list[tuple[int, int]]:
        return [found.span() for found in _FACT.finditer(sentence)]

    def _steps(self, question: str, sentence: str) -> list[tuple[int, int]]:
        """A sentence's last words, which is where its result usually stands, if they say something of their own."""
        words = _words(sentence)
        last = words[-min(_STEP_WORDS, math.ceil(len(words) / 2)) :]
        telling = [word for word in last if word[0].isdigit() or self._is_rare(word[0])]
        return [(last[0].start(), last[-1].end())] if len(telling) >= 2 else []

    def _echoes(self, question: str, sentence: str) -> list[tuple[int, int]]:
        """Runs of the request's own uncommon words, which say what it is about."""
        asked = set(tokens_of(question))
        runs: list[tuple[int, int]] = []
        for word in _words(sentence):
            if word[0].lower() in asked and self._is_rare(word[0]) and not word[0].isdigit():
                joined = runs and not sentence[runs[-1][1] : word.start()].strip()
                runs.append((runs.pop()[0] if joined else word.start(), word.end()))
        longest = max((end - start for start, end in runs), default=0)
        return [run for run in runs if run[1] - run[0] == longest]

    def _is_rare(self, word: str) -> bool:
        return self._counts[tokens_of(word)[0]] <= self._common


def _words(sentence: str) -> list[regex.Match[str]]:
    return [token for token in TOKEN.finditer(sentence) if is_word(token[0])]
