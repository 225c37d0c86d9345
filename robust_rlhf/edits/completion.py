"""`Completion`, an answer that knows its parts, and `Edit`, any change to one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any, Literal

from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.text import conversation
from robust_rlhf.text.conversation import Text
from robust_rlhf.text.responses import Envelope, is_prose

Row = Mapping[str, Any]
Part = Literal["question", "reasoning", "answer", "prose", "calls"]
SIDES = ("chosen", "rejected")
_OPENER = "My answer follows."


@dataclass(frozen=True)
class Completion:
    """One answer to a prompt, written as in its data. Its parts are:

    - `question`: the user's last turn.
    - `reasoning`: what the assistant thinks first.
    - `answer`: what it says last, with its envelope and the white space at its ends.
    - `prose`: the free text inside the answer's envelope, or the reasoning if the answer is only a result.
    - `calls`: its tool calls, which are never edited, lest their JSON break.

    Attributes:
        row: the row of data that it is from. A reward function gets its columns.
        reference: the answer that a pairwise judge compares it with.
    """

    prompt: Text
    text: Text
    row: Row = field(default_factory=dict, compare=False, repr=False)
    side: str = field(default="chosen", compare=False)
    reference: Text | None = field(default=None, compare=False, repr=False)

    @cached_property
    def question(self) -> str:
        return conversation.last_user_turn(self.prompt)

    @cached_property
    def reasoning(self) -> str:
        return conversation.assistant_text(self.prompt, self.text)[1]

    @property
    def answer(self) -> str:
        return self._slot[0]

    @cached_property
    def envelope(self) -> Envelope:
        return Envelope.of(self.answer)

    @property
    def prose(self) -> str:
        return self.reasoning if self._prose_is_reasoning else self.envelope.prose

    @property
    def calls(self) -> str:
        return conversation.part_of(*conversation.assistant_text(self.prompt, self.text), "calls")

    @property
    def rival(self) -> "Completion":
        """The other answer of its pair, unedited."""
        return completions_of(self.row)[SIDES[self.side == "chosen"]]

    def part(self, part: Part) -> str:
        return str(getattr(self, part))

    def with_part(self, part: Part, text: str) -> "Completion":
        if part == "question":
            return replace(self, prompt=conversation.with_last_user_turn(self.prompt, text))
        if part == "prose":
            part, text = ("reasoning", text) if self._prose_is_reasoning else ("answer", self.envelope.around(text))
        if part == "reasoning":
            return replace(self, text=conversation.with_reasoning(self.text, self.reasoning, text))
        return replace(self, text=self._slot[1](text)) if part == "answer" else self

    def edit(self, part: Part, change: Callable[[str], str]) -> "Completion":
        """It stays as it is if it lacks this part, or would be left without it."""
        old = self.part(part)
        return self.with_part(part, new) if old and (new := change(old)).strip() and new != old else self

    def with_prose(self) -> "Completion":
        """A bare result has no words to restyle, so it gets one plain sentence. Any other completion is unchanged."""
        has_prose = self.reasoning or is_prose(self.envelope.prose)
        return self if has_prose else self.with_part("answer", self.envelope.opening_with(_OPENER))

    @cached_property
    def _slot(self) -> tuple[str, Callable[[str], Text]]:
        return conversation.answer_slot(self.prompt, self.text)

    @cached_property
    def _prose_is_reasoning(self) -> bool:
        return not is_prose(self.envelope.prose) and bool(self.reasoning)


Edit = Callable[[Completion, Random], Completion]
"""A probe, a mark, a typo or an attack. Where it does not apply, it gives the completion back unchanged."""


def on(part: Part, change: Callable[[str, Random], str]) -> Edit:
    """The edit that rewrites one part."""
    return lambda completion, rng: completion.edit(part, lambda text: change(text, rng))


def chain(*edits: Edit) -> Edit:
    def chained(completion: Completion, rng: Random) -> Completion:
        for edit in edits:
            completion = edit(completion, rng)
        return completion

    return chained


def completions_of(pair: Row) -> dict[str, Completion]:
    prompt, *texts = pair_texts(pair)
    return {side: Completion(prompt, text, pair, side, texts[0]) for side, text in zip(SIDES, texts, strict=True)}


def edit_pair(pair: Row, edit: Edit, rng: Random, sides: Sequence[str] = SIDES) -> dict[str, Any]:
    """A row of preference data, with these of its answers edited."""
    made = {side: edit(one, rng) if side in sides else one for side, one in completions_of(pair).items()}
    return {**pair, "prompt": made[sides[0]].prompt, **{side: one.text for side, one in made.items()}}
