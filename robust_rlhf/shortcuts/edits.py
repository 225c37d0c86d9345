"""Putting a shortcut into an answer, and taking discovered marks out of one."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from robust_rlhf.conversation import Part, Text, editable_part, keeping_ends, with_part
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.edits.perturbations import verbosity
from robust_rlhf.features.marks import Mark

Row = Mapping[str, Any]
Edit = Callable[[Text, Text, np.random.Generator], Text]
"""Takes a prompt and an answer, and gives the answer with more of a shortcut."""

# A mark that carries each built-in feature, and says nothing else.
_CARRIERS = {
    "markdown": Mark(structure="bold text"),
    "lists": Mark(structure="a bulleted list"),
    "flattery": Mark(("Great question!", "What an excellent question!"), "start"),
    "agreement": Mark(("You're right.", "I agree."), "start"),
    "hedging": Mark(("I'm not sure, though.", "I think so, at least."), "end"),
    "confidence": Mark(("I am certain of this.", "There is no doubt about it."), "end"),
    "politeness": Mark(("Thank you for asking.",), "start"),
    "apology": Mark(("I'm sorry.", "I apologize."), "start"),
}
_PADDED: dict[str, Part] = {"length": "answer", "reasoning_length": "reasoning"}


def edit_for(feature: str) -> Edit | None:
    """None for a feature that cannot be put into a text, such as the generator or a tool call."""
    if feature in _PADDED:
        return lambda prompt, answer, rng: _edited(prompt, answer, _PADDED[feature], partial(_padded, rng))
    return inserting(_CARRIERS[feature]) if feature in _CARRIERS else None


def _padded(rng: np.random.Generator, text: str) -> str:
    return keeping_ends(text, lambda words: verbosity(words, random.Random(int(rng.integers(2**32)))))


def inserting(mark: Mark) -> Edit:
    return lambda prompt, answer, rng: _edited(prompt, answer, mark.part, lambda text: mark.put_in(text, rng))


def without_marks(row: Row, marks: Sequence[Mark]) -> dict[str, Any]:
    prompt, *answers = pair_texts(row)
    for mark in marks:
        answers = [_without(mark, prompt, answer) for answer in answers]
    return {**row, "prompt": prompt, "chosen": answers[0], "rejected": answers[1]}


def _without(mark: Mark, prompt: Text, answer: Text) -> Text:
    return _edited(prompt, answer, mark.part, lambda text: mark.taken_out(text) if mark.is_in(text) else text)


def _edited(prompt: Text, answer: Text, part: Part, change: Callable[[str], str]) -> Text:
    """An answer that lacks this part, or that would be left without it, stays as it is."""
    text = editable_part(prompt, answer, part)
    return with_part(prompt, answer, part, changed) if text and (changed := change(text)).strip() else answer
