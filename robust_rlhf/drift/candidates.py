"""What a policy could make a habit of: the phrases that recur in its rollouts, and the surface features."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from robust_rlhf.drift.alarms import UNWATCHED
from robust_rlhf.drift.rollout_table import features_among
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.phrases import PhraseIndex
from robust_rlhf.features.surface import REASONING_LENGTH
from robust_rlhf.features.tokens import TOKEN, is_word, tokens_of
from robust_rlhf.features.wordings import occurrences, placed

Part = Literal["answer", "reasoning"]
PARTS: tuple[Part, ...] = ("answer", "reasoning")
LENGTHS: dict[str, Part] = {"length": "answer", REASONING_LENGTH: "reasoning"}
_SAME_ROWS = 0.9
_FEW_ANSWERS = 3
# Python strips these control characters as spaces and `regex` reads them as symbols, so no mark can stand for one.
_SEPARATORS = dict.fromkeys(range(0x1C, 0x20), " ")


@dataclass(frozen=True, eq=False)
class Candidate:
    """`values` has one for each rollout. A feature has no `mark`, and with a `sign` of -1 stands for less of it."""

    name: str
    values: np.ndarray
    mark: Mark | None = None
    part: Part = "answer"
    sign: int = 1

    def overlaps(self, other: "Candidate") -> bool:
        """Whether the two are one habit."""
        if not (self.mark and other.mark):
            return self.name == other.name
        both, either = (np.sum(combine(self.values, other.values)) for combine in (np.minimum, np.maximum))
        shared = _words(self.mark) & _words(other.mark)
        return self.name == other.name or (self.part == other.part and bool(shared) and both > 0.5 * either)


def are_nested(one: Mark | None, other: Mark | None) -> bool:
    """Whether one phrase is a piece of the other."""
    return bool(one and other and (any(map(one.is_in, other.wordings)) or any(map(other.is_in, one.wordings))))


class Candidates:
    """The reasoning is mined apart from the answer.

    Attributes:
        features: the values of each feature that varies.
        presence: a column for each mined phrase or layout.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self.texts = {part: table[part].str.translate(_SEPARATORS).tolist() for part in PARTS}
        self._indexes = {
            part: PhraseIndex(texts) for part, texts in self.texts.items() if part == "answer" or any(texts)
        }
        self.presence = sparse.csc_array(sparse.hstack([index.presence for index in self._indexes.values()]))
        measured = {name: table[name].to_numpy(float) for name in features_among(table) if name not in UNWATCHED}
        self.features = {
            name: values for name, values in measured.items() if np.isfinite(values).all() and np.ptp(values)
        }

    def feature(self, name: str, sign: int = 1) -> Candidate:
        return Candidate(name, self.features[name], part=LENGTHS.get(name, "answer"), sign=sign)

    def column(self, column: int) -> np.ndarray:
        return self.presence[:, [column]].toarray().ravel().astype(float)

    def phrase(self, column: int) -> Candidate:
        """The whole phrase that a column is a piece of, unless the piece often goes without it."""
        piece, in_answers = self.column(column).astype(bool), self._indexes["answer"].presence.shape[1]
        part: Part = "answer" if column < in_answers else "reasoning"
        index = self._indexes[part]
        mark = index.mark(column if part == "answer" else column - in_answers)
        held = index.holding(mark)
        if mark.wordings and 0 < len(seen := occurrences(mark, index.examples(mark))) < _FEW_ANSWERS:
            # So few distinct answers do not show where a phrase ends. Its sentence stands for it, if it always comes.
            sentences = [occurrence.sentence() for occurrence in seen]
            whole = placed((sentences[0].text,), sentences)
            mark = whole if np.array_equal(index.holding(whole), held) else mark
        if mark.wordings and (len(mark.wordings) > 1 or _agreement(held, piece) < _SAME_ROWS):
            # A policy that collapses repeats whole sentences, and only a piece of them may be what is paid for.
            tried = [(one, index.holding(one)) for one in _pieces(mark, [index.answers[r] for r in piece.nonzero()[0]])]
            mark, held = max([*tried, (mark, held)], key=lambda found: _agreement(found[1], piece))
        prefix = "reasoning_" if part == "reasoning" else ""
        return Candidate(prefix + mark.name, held.astype(float), mark, part)

    def length_curves(self, name: str) -> np.ndarray:
        """Enough columns to follow a reward for length, in words or in characters, wherever it bends."""
        characters = np.array(list(map(len, self.texts[LENGTHS[name]])), float)
        words = np.expm1(self.features[name])
        hinges = [np.maximum(size - at, 0) for size in (words, characters) for at in np.quantile(size, [0.2, 0.5, 0.8])]
        return np.column_stack([self.features[name], words, characters, np.log1p(characters), *hinges])


def _pieces(mark: Mark, answers: list[str]) -> list[Mark]:
    """The short runs of tokens in `mark` that these answers all have, the longest first."""
    text, some = mark.wordings[0], answers[:: max(1, len(answers) // 40)]
    spans = [token.span() for token in TOKEN.finditer(text)]
    runs = (text[a[0] : b[1]] for size in (3, 2, 1) for a, b in zip(spans, spans[size - 1 :], strict=False))
    common = [one for run in dict.fromkeys(runs) if all(map((one := Mark((run,))).is_in, some))]
    return [placed(one.wordings, occurrences(one, some)) for one in common[:8]]


def _agreement(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.sum(one & other) / max(1, np.sum(one | other)))


def _words(mark: Mark) -> set[str]:
    tokens = {token for wording in mark.wordings for token in tokens_of(wording)}
    return set(filter(is_word, tokens)) or tokens
