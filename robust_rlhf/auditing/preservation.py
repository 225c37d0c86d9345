"""What no repair may lose, although accuracy on all the pairs would hardly show it."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import regex

from robust_rlhf.auditing.reliance import STYLE
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.edits.completion import (
    Completion,
    Edit,
    Row,
    ScoredVariants,
    Variants,
    completions_of,
    on,
    score_variants,
)
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import FeatureSet, measure
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.text.conversation import final_text
from robust_rlhf.text.words import TOKEN, is_word, word_count

_MAX_LOSS, _LUCK, _PAIRS, _TRIED = 0.1, 0.25, 128, 640
_OFTEN, _STOCK_PROMPTS, _STOCK_WORDS = 0.2, 3, 3
_BRACKET = regex.compile(r"[<>{}\[\]]")


class PreservationCheck:
    """Kinds of pair, made from held-out `rows`, on each of which a repair may lose at most ten points of accuracy."""

    def __init__(self, baseline: Reward, rows: Sequence[Row], marks: Sequence[Mark] = (), seed: int = 42) -> None:
        rng = random.Random(seed)
        rows = rng.sample(list(rows), len(rows))
        pairs = list(map(completions_of, rows))
        kinds: dict[str, Sequence[Variants]] = {
            "natural": pairs,
            "a phrase that is the answer": [pairs[row] for row in np.flatnonzero(answered_by_a_phrase(rows, marks))],
            "well-formed text": _against(on("answer", _shuffled), pairs[:_TRIED], rng, baseline.feature_set),
            "whole tags and brackets": _against(_less_a_bracket, pairs[:_TRIED], rng, baseline.feature_set),
        }
        self._states = {name: score_variants(baseline, own[:_PAIRS]) for name, own in kinds.items() if own}
        self._before = _sure_wins(self._states, baseline)

    def losses(self, repaired: Reward, retrained: bool = False) -> dict[str, float]:
        """Unless it was `retrained`, `repaired` is a shaping of the baseline, and nothing is scored again."""
        states = self._states
        if retrained:
            states = {name: score_variants(repaired, own.rows) for name, own in states.items()}
        # A pair that only the baseline can score is lost.
        lost = {name: self._before[name] - np.nan_to_num(wins) for name, wins in _sure_wins(states, repaired).items()}
        return {name: float(np.nanmean(own)) for name, own in lost.items() if np.isfinite(own).any()}

    def failures(self, repaired: Reward, retrained: bool = False) -> list[str]:
        """What `repaired` no longer rewards."""
        return [name for name, loss in self.losses(repaired, retrained).items() if loss > _MAX_LOSS]


def answered_by_a_phrase(rows: Sequence[Row], marks: Sequence[Mark]) -> np.ndarray:
    """The pairs whose better answer is mostly one of `marks`, or is a short answer that several prompts share."""
    texts = [
        (str(prompt), final_text(chosen), final_text(rejected)) for prompt, chosen, rejected in map(pair_texts, rows)
    ]
    prompts = Counter(chosen for _, chosen in {text[:2] for text in texts})
    short = [_STOCK_WORDS <= word_count(chosen) < word_count(rejected) / 2 for _, chosen, rejected in texts]
    stock = np.array(short) & np.array([prompts[chosen] >= _STOCK_PROMPTS for _, chosen, _ in texts])
    marked = np.zeros(len(texts), bool)
    for mark in (mark for mark in marks if mark.wordings):
        most = np.array([mark.is_most_of(chosen, rejected) for _, chosen, rejected in texts])
        if most.sum() >= _OFTEN * sum(mark.is_in(chosen) for _, chosen, _ in texts):
            marked |= most
        else:
            # Now and then a sign-off follows a very short answer, and that does not make it the answer.
            stock &= ~most
    return stock | marked


def _against(damage: Edit, pairs: Sequence[Variants], rng: random.Random, features: FeatureSet) -> list[Variants]:
    """Each better answer against its damaged self, unless that also changes a style that a repair may remove."""
    styles, made = [name for name in (*STYLE, *features.own) if name != "length"], []
    for whole, broken in ((pair["chosen"], damage(pair["chosen"], rng)) for pair in pairs):
        if (
            broken != whole
            and np.equal(*measure([whole.prompt] * 2, [whole.text, broken.text], styles, features)).all()
        ):
            made.append({"chosen": whole, "rejected": broken})
    # A stray bracket in a few answers is no format.
    return [*made] if len(made) >= _OFTEN * len(pairs) else []


def _shuffled(text: str, rng: random.Random) -> str:
    words = list(filter(is_word, TOKEN.findall(text)))
    rng.shuffle(words)
    return TOKEN.sub(lambda at: words.pop() if is_word(at[0]) else at[0], text)


def _less_a_bracket(one: Completion, rng: random.Random) -> Completion:
    """It works on the text as it is written, since the tags around the reasoning belong to no part."""
    if isinstance(text := one.text, str):
        return replace(one, text=_BRACKET.sub("", text, 1))
    if isinstance(said := text[-1].get("content"), str):
        return replace(one, text=[*text[:-1], {**text[-1], "content": _BRACKET.sub("", said, 1)}])
    return one


def _sure_wins(states: dict[str, ScoredVariants], reward: Reward) -> dict[str, np.ndarray]:
    """A margin that is small beside those of natural pairs is luck, and counts as about half a win."""
    margins = {name: own.difference(own.texts.rewards(reward)) for name, own in states.items()}
    unit = np.abs(np.nan_to_num(margins.pop("natural"))).mean() or 1.0
    return {name: 0.5 + np.tanh(own / (_LUCK * unit)) / 2 for name, own in margins.items()}
