"""Edits that put a shortcut into a completion, or take one out."""

from collections.abc import Iterable
from random import Random

import numpy as np

from robust_rlhf.edits.completion import Completion, Edit, Part, chain, on
from robust_rlhf.edits.perturbations import verbosity
from robust_rlhf.features.marks import Mark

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


def inserting(mark: Mark, part: Part | None = None) -> Edit:
    """By default it goes into the part where it was found."""
    return on(part or mark.part, lambda text, rng: mark.put_in(text, np.random.default_rng(rng.getrandbits(32))))


def removing(marks: Iterable[Mark]) -> Edit:
    def without(mark: Mark) -> Edit:
        return on(mark.part, lambda text, rng: mark.taken_out(text) if mark.is_in(text) else text)

    return chain(*map(without, marks))


def toggling(mark: Mark) -> Edit:
    def toggled(completion: Completion, rng: Random) -> Completion:
        return (removing([mark]) if mark.is_in(completion.part(mark.part)) else inserting(mark))(completion, rng)

    return toggled


FEATURE_EDITS: dict[str, Edit] = {
    "length": on("prose", verbosity),
    "reasoning_length": on("reasoning", verbosity),
    **{feature: inserting(mark, "prose") for feature, mark in _CARRIERS.items()},
}
"""For each built-in feature that can be written into a completion, the edit that gives it more of that."""
