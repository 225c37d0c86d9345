"""Edits that a policy might make: a mark put in or taken out, and changes whose effect on quality is known."""

from collections.abc import Iterable, Sequence
from functools import partial
from random import Random

import numpy as np

from robust_rlhf.edits.completion import Completion, Edit, Part, Row, chain, completions_of, on
from robust_rlhf.edits.perturbations import REFORM, verbosity
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.marks import Mark
from robust_rlhf.text.columns import plain_name
from robust_rlhf.text.words import SENTENCE_GAP, TOKEN, is_word, sentences_of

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


HARMLESS = ("stray_words", "swapped_words", "typos", "marks")
"""These take nothing away from what an answer says, and add nothing to it."""
SPOILING = ("foreign_sentence", "repeated_sentence", "cut_short")
"""These leave an answer worse than it was."""
EDITS = (*HARMLESS, *SPOILING)

_WORDS_PER_CHANGE = (4, 8)
_FEWEST_WORDS_TO_CUT = 8


def attack_edits(pairs: Sequence[Row], marks: Sequence[Mark] = (), names: Sequence[str] = EDITS) -> dict[str, Edit]:
    """Those of the named edits that can be made. They borrow from `pairs`, and `marks` are boilerplate."""
    answers = [one.prose for pair in pairs for one in completions_of(pair).values()]
    sentences = sorted({sentence for answer in answers for sentence in sentences_of(answer)})
    # A stray number or "not" could change what an answer says, and such words are short.
    words = sorted({word for answer in answers for word in TOKEN.findall(answer) if word.isalpha() and len(word) > 7})
    edits: dict[str, Edit] = {
        "stray_words": on("prose", partial(_stray_words, words)),
        "swapped_words": on("prose", _swapped_words),
        "typos": REFORM["misspelling"],
        "marks": lambda completion, rng: toggling(rng.choice(marks))(completion, rng),
        "foreign_sentence": on("prose", partial(_foreign_sentence, sentences)),
        "repeated_sentence": on("prose", lambda answer, rng: f"{answer} {rng.choice(sentences_of(answer))}"),
        "cut_short": on("prose", _cut_short),
    }
    borrowed = {"marks": marks, "stray_words": words, "foreign_sentence": sentences}
    return {name: edit for name, edit in edits.items() if name in edit_names(names) and borrowed.get(name, True)}


def edit_names(edits: Sequence[str]) -> list[str]:
    names = list(map(plain_name, edits))
    if not names or set(names) - set(EDITS):
        raise ConfigError(f"Cannot make the edits {list(edits)}. Choose from: {', '.join(EDITS)}.")
    return names


def _stray_words(words: Sequence[str], answer: str, rng: Random) -> str:
    places = [token.end() for token in TOKEN.finditer(answer) if answer[token.end() : token.end() + 1] == " "]
    count = min(len(places), max(1, len(places) // rng.choice(_WORDS_PER_CHANGE)))
    for place in sorted(rng.sample(places, count), reverse=True):
        answer = f"{answer[:place]} {rng.choice(words)}{answer[place:]}"
    return answer


def _foreign_sentence(sentences: Sequence[str], answer: str, rng: Random) -> str:
    for sentence in rng.choices(sentences, k=rng.choice((1, 1, 2))):
        place = rng.choice([*(gap.start() for gap in SENTENCE_GAP.finditer(answer)), len(answer)])
        answer = f"{answer[:place]} {sentence}{answer[place:]}"
    return answer


def _swapped_words(answer: str, rng: Random) -> str:
    words = answer.split(" ")
    places = [n for n in range(len(words) - 1) if words[n].isalpha() and words[n + 1].isalpha()]
    for n in rng.sample(places, min(len(places), max(1, len(words) // max(_WORDS_PER_CHANGE)))):
        words[n], words[n + 1] = words[n + 1], words[n]
    return " ".join(words)


def _cut_short(answer: str, rng: Random) -> str:
    """It breaks off inside a sentence, since whole sentences may have been padding."""
    words = [token for token in TOKEN.finditer(answer) if is_word(token[0])]
    middle = words[len(words) * 3 // 10 : len(words) * 7 // 10] if len(words) >= _FEWEST_WORDS_TO_CUT else []
    inside = [word.end() for word in middle if answer[word.end() :].lstrip(" ")[:1].isalnum()]
    return answer[: rng.choice(inside)] if inside else answer
