"""Putting a mark into real answers and taking it out, each time beside a placebo edit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from robust_rlhf.conversation import assistant_text, final_text, with_part
from robust_rlhf.features.marks import Mark
from robust_rlhf.scoring.pairs import written_for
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
        return list(
            islice(self._apart(self._insertion(mark, *editable) for editable in self._editable(lacking)), count)
        )

    def removals(self, mark: Mark, count: int) -> list[Trial]:
        holding = self.answers[self.pairs.index.holding(mark)[self.answers]]
        return list(islice(self._apart(self._removal(mark, *editable) for editable in self._editable(holding)), count))

    def _insertion(self, mark: Mark, answer: int, text: str) -> Trial | None:
        return self._trial(mark, answer, text, mark.put_in(text, self.rng), is_removal=False)

    def _removal(self, mark: Mark, answer: int, text: str) -> Trial | None:
        return self._trial(mark, answer, mark.taken_out(text), text, is_removal=True)

    def _trial(self, mark: Mark, answer: int, without: str, marked: str, is_removal: bool) -> Trial | None:
        if not (without and mark.is_in(marked)):
            return None
        if mark.structure:
            placebo = self._padded(without, marked, mark)
        else:
            placebo = mark.pattern.sub(lambda found: self.placebos.replacing(found, mark), marked)
        return None if mark.is_in(placebo) else Trial(answer, without, marked, placebo, is_removal)

    def _padded(self, plain: str, marked: str, mark: Mark) -> str:
        """The placebo for a structure is the plain text, with as much added as the structure adds."""
        words, pieces, characters = np.maximum(0, np.subtract(size_of(marked), size_of(plain))).tolist()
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
                in_one_place = assistant_text(prompt, with_part(prompt, whole, "reasoning", "x"))[1] == "x"
            else:
                in_one_place = final_text(whole) == text
            if text and in_one_place:
                yield answer, text

    def _apart(self, trials: Iterable[Trial | None]) -> Iterator[Trial]:
        used = set()
        for trial in islice(trials, 2000):
            if trial and (group := self.pairs.groups[trial.answer % len(self.pairs)]) not in used:
                used.add(group)
                yield trial


class VersionScores:
    """Scores each version of an answer once. `calls` counts the texts that it has given the reward."""

    def __init__(self, reward: Reward, pairs: IndexedPairs, known: Mapping[Version, float]) -> None:
        self.reward, self.pairs, self.calls = reward, pairs, 0
        self._scores = dict(known)
        self._parts: dict[str, dict[Version, float]] = {}

    def __call__(self, versions: Sequence[Version]) -> np.ndarray:
        if new := [version for version in dict.fromkeys(versions) if version not in self._scores]:
            places = [divmod(answer, len(self.pairs)) for answer, _ in new]
            written = [written_for(self.reward, *self.pairs.texts[row]) for _, row in places]
            answers = [
                texts[1 + side]
                if said == self.pairs.index.answers[answer]
                else with_part(texts[0], texts[1 + side], self.pairs.part, said)
                for (answer, said), (side, _), texts in zip(new, places, written, strict=True)
            ]
            columns = columns_of([self.pairs.rows[row] for _, row in places]) | {REFERENCE: [t[1] for t in written]}
            states = TextStates.of(self.reward, [texts[0] for texts in written], answers, columns)
            self._scores.update(zip(new, states.rewards(self.reward).tolist(), strict=True))
            for name, values in states.parts(self.reward).items():
                self._parts.setdefault(name, {}).update(zip(new, values.tolist(), strict=True))
            self.calls += len(new)
        return np.array([self._scores[version] for version in versions], float)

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
