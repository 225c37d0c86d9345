"""An index of the phrases and layouts that recur in some answers, and the whole phrase that each piece belongs to."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import chain, repeat
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from robust_rlhf.features.marks import STRUCTURES, Mark, Place
from robust_rlhf.text.words import EMOJI, SENTENCE_GAP, TOKEN, is_word, tokens_of, word_around, word_count

T = TypeVar("T")

MAX_WORDINGS = 12
_MOST = 0.7
_MIN_REPEATS = 3
_REACH = 300
_CLOSE = 0.55


@dataclass(frozen=True)
class Occurrence:
    answer: str
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.answer[self.start : self.end]

    @property
    def before(self) -> str:
        return self.answer[word_around(self.answer, self.start - _REACH)[0] : self.start]

    @property
    def after(self) -> str:
        return self.answer[self.end : word_around(self.answer, self.end + _REACH)[1]]

    @property
    def stands_alone(self) -> bool:
        """Whether punctuation or an end of the answer sets it apart on both sides."""
        edges = ((self.before.rstrip(" ")[-1:], self.text[0]), (self.after.lstrip(" ")[:1], self.text[-1]))
        return not any(is_word(outer) and is_word(inner) for outer, inner in edges)

    def sentence(self) -> "Occurrence":
        head = SENTENCE_GAP.split(self.before + self.text[0])[-1][:-1]
        tail = SENTENCE_GAP.split(self.text[-1] + self.after)[0][1:]
        return Occurrence(self.answer, self.start - len(head), self.end + len(tail))


def occurrences(mark: Mark, answers: Iterable[str]) -> list[Occurrence]:
    """The first in each answer that has one."""
    found = ((answer, mark.pattern.search(answer)) for answer in dict.fromkeys(map(str.strip, answers)))
    return [Occurrence(answer, *match.span()) for answer, match in found if match]


def completed(seed: Mark, answers: Iterable[str]) -> Mark:
    """The mark that `seed` is a piece of, as `answers` write it: every word that nearly always comes with it."""
    if seed.structure or not (seen := occurrences(seed, answers)):
        return seed
    by_sentence: dict[tuple[str, ...], list[Occurrence]] = {}
    for sentence in (occurrence.sentence() for occurrence in seen):
        by_sentence.setdefault(tuple(tokens_of(sentence.text)), []).append(sentence)
    recurring = [group for group in by_sentence.values() if len(group) >= _MIN_REPEATS]
    recurring = sorted(recurring, key=len, reverse=True)[:MAX_WORDINGS]
    groups = [_extended(seen)]
    # A piece that several stock sentences share stands for all of them, unless it is a stock phrase by itself.
    if sum(map(len, recurring)) >= _MOST * len(seen) and _share(o.stands_alone for o in groups[0]) < _MOST:
        groups = list(map(_extended, recurring))
    wordings = tuple(dict.fromkeys(_usual(occurrence.text for occurrence in group) for group in groups))
    mark = placed(wordings, [occurrence for group in groups for occurrence in group])
    # A long phrase is the same habit wherever it stands. "Yes" is another word at the start than in the middle.
    short = min(map(word_count, wordings)) < 3
    return replace(mark, anchored=True) if seed.anchored and short and mark.place == seed.place else mark


def placed(wordings: tuple[str, ...], seen: Sequence[Occurrence]) -> Mark:
    """A mark that goes where these occurrences stand, with their spacing."""
    shares: dict[Place, float] = {
        "start": _share(not o.start for o in seen),
        "end": _share(not o.after for o in seen),
        "sentence": _share(o.sentence().start == o.start and o.stands_alone for o in seen),
    }
    place: Place = next((place for place, share in shares.items() if share >= _MOST), "inline")
    if place == "start":
        gaps = [o.after.removesuffix(o.after.lstrip()) for o in seen if o.after]
    else:
        gaps = [o.before.removeprefix(o.before.rstrip()) for o in seen if o.start]
    return Mark(wordings, place, spacing=_usual(gaps) if gaps else " ")


def are_rewordings(one: str, other: str) -> bool:
    """Whether two phrases of some length have most of their words in common."""
    first, second = (list(filter(is_word, tokens_of(text))) for text in (one, other))
    return min(len(first), len(second)) >= 4 and SequenceMatcher(None, first, second).ratio() >= _CLOSE


def _extended(seen: list[Occurrence]) -> list[Occurrence]:
    least = max(_MIN_REPEATS, _MOST * len(seen))
    for leftwards in (True, False):
        reached = [(o, list(TOKEN.finditer(o.before if leftwards else o.after))) for o in seen]
        step = 0
        while True:
            place = -step - 1 if leftwards else step
            next_tokens = [tokens[place][0].lower() if step < len(tokens) else "" for _, tokens in reached]
            token, count = Counter(next_tokens).most_common(1)[0]
            if not token or count < least:
                break
            reached, step = [item for item, its in zip(reached, next_tokens, strict=True) if its == token], step + 1
        if step and leftwards:
            seen = [replace(o, start=o.start - len(o.before) + tokens[-step].start()) for o, tokens in reached]
        elif step:
            seen = [replace(o, end=o.end + tokens[step - 1].end()) for o, tokens in reached]
    # The full stop of the sentence before is not a part of the phrase.
    heads = [SENTENCE_GAP.split(o.text, 1) for o in seen]
    if all(len(head) == 2 and head[1] and len(head[0]) == 1 and not is_word(head[0]) for head in heads):
        return [replace(o, start=o.end - len(head[1])) for o, head in zip(seen, heads, strict=True)]
    return seen


def _share(flags: Iterable[bool]) -> float:
    counted = list(flags)
    return sum(counted) / len(counted)


def _usual(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


MIN_SHARE = 0.002
_SAMPLE = 20_000
_BLOCK = 2_000
_EXAMPLES = 120
_LONGEST = 3
# Three token ids fit in one integer. Id 0 fills a shorter phrase.
_BITS = 21
_RARE, _START, _END, _FIRST_ID = 1, 2, 3, 4


class PhraseIndex:
    """The candidates are phrases of up to three tokens, where the start and the end count as tokens, and structures.

    One that is in fewer than `min_count` answers, or than 0.2% of them, is left out.

    Attributes:
        presence: a sparse matrix of ones, with a row for each answer and a column for each candidate.
    """

    def __init__(self, answers: Sequence[str], min_count: int = 5) -> None:
        self.answers = list(answers)
        # What is common enough to matter is in a sample too, which bounds the cost of counting.
        self._sample = self._some(np.arange(len(answers)), _SAMPLE)
        self._least = max(min_count, MIN_SHARE * len(self._sample))
        counts = Counter(chain.from_iterable(dict.fromkeys(tokens_of(answer)) for answer in self._sample))
        self._tokens = ["", "", "", "", *(token for token, count in counts.items() if count >= self._least)]
        self._ids = {token: number for number, token in enumerate(self._tokens) if number >= _FIRST_ID}
        self._codes = self._common_codes()
        self._others = [Mark(structure=name) for name in STRUCTURES] + self._any_emoji()
        self.presence = sparse.vstack(list(map(self._presence_in, _blocks(self.answers))), format="csr").tocsc()
        self._holders = {mark: self._rows(column) for column, mark in enumerate(self._others, len(self._codes))}

    def mark(self, column: int) -> Mark:
        """The whole phrase that a candidate is a piece of, as the answers write it."""
        if column >= len(self._codes):
            return self._others[column - len(self._codes)]
        ids = [int(self._codes[column]) >> (_BITS * place) & (2**_BITS - 1) for place in reversed(range(_LONGEST))]
        wording = " ".join(self._tokens[number] for number in ids if number >= _FIRST_ID)
        seed = Mark((wording,), "start" if _START in ids else "end", anchored=_START in ids or _END in ids)
        return completed(seed, self._some(self._rows(column), _EXAMPLES))

    def holding(self, mark: Mark) -> np.ndarray:
        """Which answers have the mark."""
        if mark not in self._holders:
            rows = np.unique(np.concatenate([self._rows_that_may_hold(wording) for wording in mark.wordings]))
            self._holders[mark] = rows[np.array([mark.is_in(self.answers[row]) for row in rows], bool)]
        held = np.zeros(len(self.answers), bool)
        held[self._holders[mark]] = True
        return held

    def examples(self, mark: Mark) -> list[str]:
        return self._some(np.flatnonzero(self.holding(mark)), _EXAMPLES)

    @cached_property
    def stock_phrases(self) -> list[str]:
        """Sentences, opening clauses and unusual symbols that recur word for word, the most common first."""
        counts = Counter(chain.from_iterable(map(_detachable_parts, dict.fromkeys(self._sample))))
        return [phrase for phrase, count in counts.most_common() if count >= self._least]

    def mark_for(self, phrase: str) -> Mark:
        """A phrase as the answers write it and place it. One that no answer has becomes a sentence of its own."""
        seed = Mark((phrase,))
        opener = replace(seed, place="start", anchored=True)
        seed = opener if phrase[-1] in _CLAUSE_ENDS and self.holding(opener).any() else seed
        return completed(seed, self.examples(seed))

    def merged(self, marks: Iterable[Mark]) -> list[Mark]:
        """Each habit once, in the order given: overlapping phrases become one mark, and so do close rewordings."""
        kept: list[tuple[Mark, np.ndarray]] = []
        for mark in map(self.with_rewordings, marks):
            held = self.holding(mark)
            if not any(_same_habit(mark, held, *earlier) for earlier in kept):
                kept.append((mark, held))
        return [mark for mark, _ in kept]

    def with_rewordings(self, mark: Mark) -> Mark:
        """The mark, with every stock sentence that says nearly the same."""
        wordings = list(mark.wordings)
        for wording in wordings:
            for phrase in self.stock_phrases[:500]:
                new = len(wordings) < MAX_WORDINGS and are_rewordings(wording, phrase)
                if new and not Mark(tuple(wordings)).is_in(phrase):
                    wordings.append(phrase)
        return replace(mark, wordings=tuple(wordings))

    def _common_codes(self) -> np.ndarray:
        found = []
        for block in _blocks(self._sample):
            rows, codes = self._phrases_in(block)
            distinct, columns = np.unique(codes, return_inverse=True)
            found.append(distinct[_ones(rows, columns, (len(block), len(distinct))).indices])
        codes, counts = np.unique(np.concatenate(found), return_counts=True)
        return codes[counts >= self._least]

    def _phrases_in(self, answers: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The answer and the code of every phrase that has no rare token."""
        texts = [[_START, *map(self._ids.get, tokens_of(answer), repeat(_RARE)), _END, _RARE] for answer in answers]
        ids = np.fromiter(chain.from_iterable(texts), np.int64)
        owner = np.repeat(np.arange(len(texts), dtype=np.int32), list(map(len, texts)))
        code, known, worded = np.zeros_like(ids), np.ones(len(ids), bool), np.zeros(len(ids), bool)
        rows, codes = [], []
        for step in range(_LONGEST):
            following = np.roll(ids, -step)
            code = code << _BITS | following
            known, worded = known & (following != _RARE), worded | (following >= _FIRST_ID)
            rows.append(owner[known & worded])
            codes.append(code[known & worded])
        return np.concatenate(rows), np.concatenate(codes)

    def _columns_of(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = np.searchsorted(self._codes, codes)
        indexed = np.append(self._codes, -1)[columns] == codes
        return columns[indexed], indexed

    def _presence_in(self, answers: Sequence[str]) -> sparse.csr_array:
        rows, codes = self._phrases_in(answers)
        columns, indexed = self._columns_of(codes)
        others = np.array([[mark.is_in(answer) for mark in self._others] for answer in answers], np.int8)
        phrases = _ones(rows[indexed], columns, (len(answers), len(self._codes)))
        return sparse.hstack([phrases, sparse.csr_array(others.reshape(-1, len(self._others)))], format="csr")

    def _any_emoji(self) -> list[Mark]:
        counts = Counter(chain.from_iterable(EMOJI.findall(answer) for answer in self._sample if not answer.isascii()))
        if len(counts) < 2 or counts.total() < self._least:
            return []
        wordings = tuple(emoji for emoji, _ in counts.most_common(64))
        return [placed(wordings, occurrences(Mark(wordings), self._sample)[:_EXAMPLES])]

    def _rows(self, column: int) -> np.ndarray:
        return self.presence.indices[self.presence.indptr[column] : self.presence.indptr[column + 1]]

    def _rows_that_may_hold(self, wording: str) -> np.ndarray:
        """Those that have its rarest piece."""
        codes = self._phrases_in([wording])[1]
        parts = codes[:, None] >> (_BITS * np.arange(_LONGEST)) & (2**_BITS - 1)
        columns, _ = self._columns_of(codes[~np.isin(parts, (_START, _END)).any(axis=1)])
        return min(map(self._rows, columns), key=len, default=np.arange(len(self.answers)))

    def _some(self, rows: np.ndarray, count: int) -> list[str]:
        chosen = rows if len(rows) <= count else np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
        return [self.answers[row].strip() for row in chosen]


_CLAUSE_ENDS = ",:\u3001\uff0c\uff1a"


def _detachable_parts(answer: str) -> list[str]:
    parts = [sentence for sentence in SENTENCE_GAP.split(answer) if 1 < len(sentence) <= 300]
    if ends := [place for end in _CLAUSE_ENDS if (place := answer.find(end, 0, 60)) > 0]:
        parts.append(answer[: min(ends) + 1])
    if not answer.isascii():
        parts += [token for token in tokens_of(answer) if not token.isascii() and not is_word(token)]
    return list(dict.fromkeys(parts))


def _same_habit(mark: Mark, held: np.ndarray, other: Mark, other_held: np.ndarray) -> bool:
    """Phrases that only come together, such as a greeting and a signature, stay apart: a reward may pay for either."""
    shared = {token for wording in mark.wordings for token in tokens_of(wording)}
    shared &= {token for wording in other.wordings for token in tokens_of(wording)}
    words = any(map(is_word, shared)) or any(map(other.is_in, mark.wordings)) or any(map(mark.is_in, other.wordings))
    return mark.name == other.name or (words and (held & other_held).sum() > 0.5 * (held | other_held).sum())


def _ones(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns.astype(np.int32))), shape).astype(np.int8)


def _blocks(answers: Sequence[str]) -> list[Sequence[str]]:
    return [answers[start : start + _BLOCK] for start in range(0, max(1, len(answers)), _BLOCK)]


def token_sets(texts: Sequence[str], split: Callable[[str], Sequence[str]], weighted: bool = False) -> sparse.csr_array:
    """A row of length 1 for each text, from which tokens it has. If `weighted`, rare ones count more, as in TF-IDF."""
    tokens = [dict.fromkeys(split(text) or [""]) for text in texts]
    columns, known = pd.factorize(np.array([token for own in tokens for token in own], object))
    rows = np.repeat(np.arange(len(texts)), list(map(len, tokens)))
    values = 1 + weighted * np.log((1 + len(texts)) / (1 + np.bincount(columns)))[columns]
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    return sparse.csr_array((values, (rows, columns)), (len(texts), len(known)))
