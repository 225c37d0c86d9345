"""Putting a mark into real answers and taking it out, each time beside a placebo edit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from robust_rlhf.conversation import Text, editable_part, keeping_ends, with_part
from robust_rlhf.features.marks import Mark
from robust_rlhf.scoring.reward import REFERENCE, Reward, columns_of
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.shortcuts.discovery.mining import IndexedPairs
from robust_rlhf.shortcuts.discovery.placebos import Placebos, size_of
from robust_rlhf.stats.shares import leading

Version = tuple[int, str]
"""The number of an answer in the index, and a text to score in its place."""


@dataclass(frozen=True)
class Trial:
    """Three versions of one answer. `is_removal` says that the marked one is the real one."""

    answer: int
    without: str
    marked: str
    placebo: str
    is_removal: bool

    @property
    def versions(self) -> list[Version]:
        return [(self.answer, text) for text in (self.without, self.marked, self.placebo)]


class Editor:
    """Makes trials from `answers`, which are numbers in the index of `pairs`. Each trial is in another conversation."""

    def __init__(self, pairs: IndexedPairs, answers: np.ndarray, placebos: Placebos, rng: np.random.Generator) -> None:
        self.pairs, self.placebos, self.rng = pairs, placebos, rng
        # Every mark meets the answers in one order, so that their unedited scores are shared.
        self.answers = rng.permutation(answers)

    def insertions(self, mark: Mark, count: int) -> list[Trial]:
        lacking = self.answers[~self.pairs.index.holding(mark)[self.answers]]
        texts = self._editable(lacking)
        return self._apart((self._trial(mark, n, t, mark.put_in(t, self.rng), False) for n, t in texts), count)

    def removals(self, mark: Mark, count: int) -> list[Trial]:
        holding = self.answers[self.pairs.index.holding(mark)[self.answers]]
        texts = self._editable(holding)
        return self._apart((self._trial(mark, n, mark.taken_out(t), t, True) for n, t in texts), count)

    def _trial(self, mark: Mark, answer: int, without: str, marked: str, is_removal: bool) -> Trial | None:
        if not (without.strip() and mark.is_in(marked)):
            return None
        if mark.structure:
            placebo = keeping_ends(without, lambda plain: self._padded(plain, without, marked, mark))
        else:
            placebo = keeping_ends(
                marked, partial(mark.pattern.sub, lambda found: self.placebos.replacing(found, mark))
            )
        return None if mark.is_in(placebo) else Trial(answer, without, marked, placebo, is_removal)

    def _padded(self, plain: str, without: str, marked: str, mark: Mark) -> str:
        """The placebo for a structure is the plain text, with as much added as the structure adds."""
        words, pieces, characters = np.maximum(0, np.subtract(size_of(marked), size_of(without))).tolist()
        if not characters:
            return plain
        head, _, last = plain.rpartition(" ")
        return f"{head} {self.placebos.of_size((words, pieces, characters - 1), mark)} {last}".strip()

    def _editable(self, answers: np.ndarray) -> Iterator[tuple[int, str]]:
        for answer in answers.tolist():
            side, row = divmod(answer, len(self.pairs))
            text, texts = self.pairs.index.answers[answer], self.pairs.texts[row]
            prompt, whole = texts[0], texts[1 + side]
            if self.pairs.part == "reasoning":
                in_one_place = editable_part(prompt, with_part(prompt, whole, "reasoning", "x"), "reasoning") == "x"
            else:
                in_one_place = editable_part(prompt, whole, "answer") == text
            if text and in_one_place:
                yield answer, text

    def _apart(self, trials: Iterable[Trial | None], count: int) -> list[Trial]:
        by_group: dict[int, Trial] = {}
        for trial in filter(None, islice(trials, 2000)):
            by_group.setdefault(self.pairs.groups[trial.answer % len(self.pairs)], trial)
            if len(by_group) == count:
                break
        return list(by_group.values())


class VersionScores:
    """Scores each version of an answer once. `calls` counts the texts that it has given the reward."""

    def __init__(self, reward: Reward, pairs: IndexedPairs, known: Mapping[Version, float]) -> None:
        self.reward, self.pairs, self.calls = reward, pairs, 0
        self._scores = dict(known)
        self._parts: dict[str, dict[Version, float]] = {}

    def __call__(self, versions: Sequence[Version]) -> np.ndarray:
        if new := [version for version in dict.fromkeys(versions) if version not in self._scores]:
            prompts, answers, references = map(list, zip(*map(self._written, new), strict=True))
            columns = columns_of([self.pairs.rows[answer % len(self.pairs)] for answer, _ in new])
            states = TextStates.of(self.reward, prompts, answers, columns | {REFERENCE: references})
            self._scores.update(zip(new, states.rewards(self.reward).tolist(), strict=True))
            for name, values in states.parts(self.reward).items():
                self._parts.setdefault(name, {}).update(zip(new, values.tolist(), strict=True))
            self.calls += len(new)
        return np.array([self._scores[version] for version in versions], float)

    def _written(self, version: Version) -> tuple[Text, Text, Text]:
        """The prompt, this version of its answer, and the chosen answer, as the reward reads them."""
        side, row = divmod(version[0], len(self.pairs))
        prompt, *answers = self.pairs.texts[row]
        is_edited = version[1] != self.pairs.index.answers[version[0]]
        answer = with_part(prompt, answers[side], self.pairs.part, version[1]) if is_edited else answers[side]
        return prompt, answer, answers[0]

    def of_trials(self, trials: Sequence[Trial]) -> np.ndarray:
        """Three rows: the scores without the mark, with it, and with the placebo."""
        return self([version for trial in trials for version in trial.versions]).reshape(-1, 3).T

    def responsible(self, trials: Sequence[Trial], sign: float) -> tuple[str, ...]:
        """The parts of a weighted sum or a rubric that set the marked versions apart from the placebos."""
        compared = [trial.versions[1:] for trial in trials]
        shifts = {
            name: sign
            * np.nansum([part.get(marked, np.nan) - part.get(placebo, np.nan) for marked, placebo in compared])
            for name, part in self._parts.items()
        }
        return tuple(leading(shifts))
