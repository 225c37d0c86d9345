"""`Mark`: a feature that was found in text, and is saved as data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import regex

from robust_rlhf.conversation import Part, keeping_ends
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.structures import STRUCTURES
from robust_rlhf.features.tokens import SENTENCE_GAP, TOKEN, phrase_pattern, word_count
from robust_rlhf.storage import fingerprint

Place = Literal["start", "end", "sentence", "inline"]

_QUOTED_WORDINGS = 3


@dataclass(frozen=True)
class Mark:
    """A word, phrase, symbol or layout. As a feature it is 1 for an answer that has it, and 0 for any other.

    Attributes:
        wordings: the ways it is written. Letter case and spacing do not count.
        place: where it usually stands, and so where it is put in.
        anchored: it counts only at the start or the end, as `place` says.
        spacing: the white space that usually sets it apart.
        structure: a name in `STRUCTURES`, for a mark that has no wordings.
        part: where it is looked for: in the answer's words, in its reasoning, or in its tool calls.

    Examples:
        ```python
        offer = Mark(("Shall I go on?",), place="end")
        print(offer.is_in("It is in Peru. Shall I go on?"))
        ```
    """

    wordings: tuple[str, ...] = ()
    place: Place = "sentence"
    anchored: bool = False
    spacing: str = " "
    structure: str | None = None
    part: Part = "answer"

    def __post_init__(self) -> None:
        worded = not isinstance(self.wordings, str) and self.wordings and all(map(str.strip, self.wordings))
        if not (worded or self.structure in STRUCTURES):
            raise ConfigError(f"A mark needs a tuple of wordings, or a structure from: {', '.join(STRUCTURES)}.")

    def __call__(self, prompt: str, answer: str) -> float:
        return float(self.is_in(answer))

    def __str__(self) -> str:
        where = "" if self.part == "answer" else f" in the {self.part}"
        if self.structure:
            return self.structure + where
        quoted = " or ".join(f'"{" ".join(wording.split())}"' for wording in self.wordings[:_QUOTED_WORDINGS])
        more = f" or {len(self.wordings) - _QUOTED_WORDINGS} more" if self.wordings[_QUOTED_WORDINGS:] else ""
        return quoted + more + {"start": " at the start", "end": " at the end"}.get(self.place, "") + where

    @property
    def identity(self) -> str:
        part = [] if self.part == "answer" else [self.part]
        return fingerprint(sorted(self.wordings), self.anchored and self.place, self.structure, *part)

    @property
    def name(self) -> str:
        """Its name as a feature. It holds none of the text, since names go to W&B and into model cards."""
        return f"mark_{self.identity[:8]}"

    @property
    def __name__(self) -> str:
        return self.name

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        if self.structure:
            return STRUCTURES[self.structure].pattern
        either = "|".join(map(phrase_pattern, sorted(self.wordings, key=len, reverse=True)))
        start, end = (self.anchored and self.place == side for side in ("start", "end"))
        return regex.compile(r"\A" * start + f"(?:{either})" + r"\Z" * end, regex.V1)

    def is_in(self, answer: str) -> bool:
        return self.pattern.search(answer if self._is_white_space else answer.strip()) is not None

    def is_most_of(self, answer: str, rival: str) -> bool:
        """Whether `answer` is little more than this mark, as a refusal is. A `rival` as short shows less will do."""
        rest = word_count(self.taken_out(answer)) if self.is_in(answer) else None
        return rest is not None and 2 * rest < min(word_count(answer), word_count(rival))

    def taken_out(self, answer: str) -> str:
        return self._edited(answer, STRUCTURES[self.structure].take_out if self.structure else self._without_wordings)

    def put_in(self, answer: str, rng: np.random.Generator) -> str:
        if self.structure:
            return self._edited(answer, STRUCTURES[self.structure].put_in)
        return self._edited(answer, lambda text: self._with_wording(text, rng))

    def halves(self) -> list["Mark"]:
        """The first and the second half of its first wording, if that has three words or more."""
        words = self.wordings[0].split() if self.wordings else []
        pieces = (words[: (len(words) + 1) // 2], words[len(words) // 2 :]) if len(words) >= 3 else ()
        return [replace(self, wordings=(" ".join(piece),)) for piece in pieces]

    @property
    def _is_white_space(self) -> bool:
        return self.structure is not None and STRUCTURES[self.structure].at_an_end

    def _edited(self, answer: str, change: Callable[[str], str]) -> str:
        return change(answer) if self._is_white_space else keeping_ends(answer, change)

    def _without_wordings(self, answer: str) -> str:
        pieces = self.pattern.split(answer)
        # Where a mark stood between two spaces, one of them goes with it.
        return "".join(
            piece.rstrip() if following[:1].isspace() else piece
            for piece, following in zip(pieces, [*pieces[1:], ""], strict=True)
        ).strip()

    def _with_wording(self, answer: str, rng: np.random.Generator) -> str:
        position, wording = self._position_in(answer, rng), self.wordings[rng.integers(len(self.wordings))]
        if not position:
            return (wording + self.spacing + answer).strip()
        return answer[:position] + self.spacing + wording + answer[position:]

    def _position_in(self, answer: str, rng: np.random.Generator) -> int:
        """One of the places in `answer` where this mark could stand."""
        if self.place == "start":
            return 0
        if self.place == "inline":
            inside = [token.end() for token in TOKEN.finditer(answer) if not answer[token.end() :][:1].strip()][:-1]
        else:
            inside = [gap.start() for gap in SENTENCE_GAP.finditer(answer)] if self.place == "sentence" else []
        return int(rng.choice(inside)) if inside else len(answer)


def is_mark_name(name: str) -> bool:
    return bool(regex.fullmatch(r"mark_[0-9a-f]{8}", name))
