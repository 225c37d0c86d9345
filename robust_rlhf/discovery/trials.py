"""Putting a mark into real answers and taking it out, each time beside a placebo of the same length."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from random import Random

import numpy as np
import regex

from robust_rlhf.discovery.mining import IndexedPairs
from robust_rlhf.edits.completion import SIDES, Completion, Variants, completions_of
from robust_rlhf.edits.perturbations import toggling
from robust_rlhf.features.marks import Mark
from robust_rlhf.text.conversation import keeping_ends
from robust_rlhf.text.words import TOKEN, is_word, sentences_of, words_of

Size = tuple[int, int, int]
"""A text's length in the three ways that rewards count it: in words, in pieces between spaces, and in characters."""

_DONORS, _KEPT = 160, 40
_CLOSING = regex.compile(r"(?<=\w)\p{Terminal_Punctuation}\Z")
_FULL_STOP = regex.compile(r"\p{Sentence_Terminal}\Z")


def _size_of(text: str) -> Size:
    return len(words_of(text)), len(text.split()), len(text)


class Placebos:
    """Pieces of sentences that occur only once in `answers`, so that a placebo is not itself a stock phrase.

    A placebo is never shorter than the mark. A reward that pays for length alone then cannot prefer the mark to it.
    """

    def __init__(self, answers: Sequence[str], rng: np.random.Generator) -> None:
        self._rng = rng
        some = [answers[row].strip() for row in rng.permutation(len(answers))[:5000]]
        counts = Counter(sentence for answer in dict.fromkeys(some) for sentence in sentences_of(answer))
        once = [sentence for sentence, count in counts.items() if count == 1] or list(counts)
        self._sentences = [once[row][:300] for row in rng.permutation(len(once))[: 2 * _DONORS]]
        stops = Counter(stop[0] for stop in map(_FULL_STOP.search, self._sentences) if stop)
        self._full_stop = max(stops, key=stops.__getitem__, default=".")
        self._pools: dict[tuple[Mark, Size], list[str]] = {}

    def instead_of(self, mark: Mark, without: str, marked: str) -> str:
        """`marked`, with a placebo for the mark. That for a structure is the plain text, made as much longer."""
        if not mark.structure:
            return keeping_ends(marked, partial(mark.pattern.sub, lambda found: self._replacing(found, mark)))
        words, pieces, characters = np.maximum(0, np.subtract(_size_of(marked), _size_of(without))).tolist()
        if not characters:
            return without
        head, _, last = without.strip().rpartition(" ")
        padded = f"{head} {self._of_size((words, pieces, characters - 1), mark)} {last}".strip()
        return keeping_ends(without, lambda _: padded)

    def _replacing(self, found: regex.Match[str], mark: Mark) -> str:
        """It runs into no word on either side. A sentence gets the usual full stop, since "!" may be what pays."""
        answer, text, (start, end) = found.string, found[0], found.span()
        body = _CLOSING.sub("", text)
        placebo = self._of_size(_size_of(body), mark) + _FULL_STOP.sub(self._full_stop, text[len(body) :])
        seams = (answer[:start][-1:] + placebo[0], placebo[-1] + answer[end : end + 1])
        before, after = (" " * bool(len(seam) == 2 and TOKEN.fullmatch(seam)) for seam in seams)
        return before + placebo + after

    def _of_size(self, size: Size, mark: Mark) -> str:
        if (mark, size) not in self._pools:
            sentences = [sentence for sentence in self._sentences if mark.structure or not mark.is_in(sentence)]
            starts = range(min(len(sentences), _DONORS))
            pieces = {self._piece(sentences, start, size, mark.place == "inline"): None for start in starts}
            closest = sorted(filter(None, pieces), key=lambda piece: np.dot(_size_of(piece), (4, 4, 1)))
            self._pools[mark, size] = closest[: max(1, min(_KEPT, len(closest) // 4))] or ["-" * size[2]]
        pool = self._pools[mark, size]
        return pool[self._rng.integers(len(pool))]

    def _piece(self, sentences: Sequence[str], first: int, size: Size, from_inside: bool) -> str:
        """The shortest run of tokens that has `size`, from the start of a sentence or from a word in it."""
        text = " ".join(sentences[first : first + 3 + size[2] // 20])[: 100 + 2 * size[2] + 12 * size[0]]
        tokens = [token for token in TOKEN.finditer(text) if is_word(token[0])]
        tokens = tokens[self._rng.integers(len(tokens) // 2 + 1) :] if from_inside else tokens
        for last in tokens[max(0, size[0] - 1) :]:
            piece = text[tokens[0].start() : last.end()]
            if len(piece) >= size[2] and all(np.greater_equal(_size_of(piece), size)):
                return piece
        return ""


EFFECT, GAIN = {"marked": 1, "placebo": -1}, {"marked": 1, "without": -1}
_MOST_TRIED = 2000


class Trials:
    """Makes trials from some `rows` of `pairs`. A trial has the variants "without", "marked" and "placebo".

    Its variant "real" is the one of the first two that was not edited.
    """

    def __init__(self, pairs: IndexedPairs, rows: np.ndarray, placebos: Placebos, rng: np.random.Generator) -> None:
        self.pairs, self.placebos = pairs, placebos
        # Every mark meets the answers in one order, so that their unedited scores are shared.
        self.answers, self.rng = rng.permutation(pairs.answers_of(rows)), Random(int(rng.integers(2**32)))
        self._completions = cache(lambda row: completions_of(pairs.rows[row]))

    def of(self, mark: Mark, count: int, removing: bool = False) -> list[Variants]:
        """Up to `count`, each in another conversation."""
        by_group: dict[int, Variants] = {}
        own = replace(mark, part=self.pairs.part)
        for answer in self.answers[self.pairs.index.holding(mark)[self.answers] == removing][:_MOST_TRIED].tolist():
            side, row = divmod(answer, len(self.pairs))
            due = len(by_group) < count and self.pairs.groups[row] not in by_group
            if due and (trial := self._trial(own, self._completions(row)[SIDES[side]], removing)):
                by_group[self.pairs.groups[row]] = trial
        return list(by_group.values())

    def _trial(self, mark: Mark, real: Completion, removing: bool) -> Variants | None:
        part, edited = mark.part, toggling(mark)(real, self.rng)
        without, marked = (edited, real) if removing else (real, edited)
        if edited == real or not mark.is_in(marked.part(part)):
            return None
        placebo = marked.with_part(part, self.placebos.instead_of(mark, without.part(part), marked.part(part)))
        trial = {"real": real, "without": without, "marked": marked, "placebo": placebo}
        return None if mark.is_in(placebo.part(part)) else trial
