"""Which marks go with a reward's margins, or with the labels, once length and the known features are taken out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, get_args

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from robust_rlhf.conversation import Part, assistant_text, last_user_turn, part_of, spaced_text
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.phrases import PhraseIndex
from robust_rlhf.features.surface import BUILT_IN, REASONING_FEATURES, REASONING_LENGTH, FeatureSet, measure
from robust_rlhf.features.tool_use import TOOL_FEATURES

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
