"""A weighted sum of rewards, which keeps each one's share."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

import numpy as np

from robust_rlhf.conversation import Style, Text, style_of
from robust_rlhf.errors import ConfigError
from robust_rlhf.scoring.reward import NO_ROW, RAISED, Exchanges, Reward, Scored, Usage


class WeightedSum(Reward):
    """The sum of `rewards`, each times its weight.

    As in TRL, a function that gives None adds nothing. If a model or a judge fails on a text, the sum is missing too,
    since a zero in its place would be a made-up score.
    """

    name = "sum"

    def __init__(self, rewards: Iterable[Reward], weights: Iterable[float] | None = None) -> None:
        self.rewards = named_apart(rewards)
        try:
            given = [1.0] * len(self.rewards) if weights is None else list(map(float, weights))
        except (TypeError, ValueError):
            given = []
        if not self.rewards or len(given) != len(self.rewards) or not np.isfinite(given).all():
            raise ConfigError(f"A sum needs one number as the weight of each of its rewards: {list(self.rewards)}.")
        self.weights = dict(zip(self.rewards, given, strict=True))
        parts = self.rewards.values()
        self.may_abstain = all(part.may_abstain for part in parts)
        self.makes_calls = any(part.makes_calls for part in parts)
        self.step_separator = next((part.step_separator for part in parts if part.step_separator), None)
        self.spec = {"kind": "sum"}

    def evaluate(self, texts: Exchanges) -> Scored:
        scores, extras, overlong = {}, dict[str, list[Any]](), np.zeros(len(texts), bool)
        for name, part in self.rewards.items():
            own = texts.restyled("plain") if part.conversation_style == "plain" else texts
            scored = part.scored(own)
            scores[name], overlong = part.final_scores(scored, own), overlong | scored.too_long
            for key, values in scored.extras.items():
                if key == RAISED:
                    extras[key] = [one or other for one, other in zip(values, extras.get(key, values), strict=True)]
                else:
                    extras[f"{name}/{key}" if key in extras else key] = values
        missing = np.isnan(list(scores.values()))
        failed = missing[[not part.may_abstain for part in self.rewards.values()]].any(axis=0) | missing.all(axis=0)
        # No trainer would see what is left of the sum where a part lacks its row, or raises an error.
        failed |= missing.any(axis=0) & np.array(texts.columns.get(NO_ROW, False), bool)
        failed |= np.array(extras.get(RAISED, False), bool)
        parts = {name: np.where(failed, np.nan, self.weights[name] * np.nan_to_num(s)) for name, s in scores.items()}
        return Scored(np.sum(list(parts.values()), axis=0), parts, None, overlong, extras)

    @property
    def part_names(self) -> list[str]:
        return list(self.rewards)

    @property
    def components(self) -> list[Reward]:
        return [self, *(inner for part in self.rewards.values() for inner in part.components)]

    @property
    def conversation_style(self) -> Style | None:
        return "chat" if any(part.conversation_style == "chat" for part in self.rewards.values()) else None

    def style_for(self, prompt: Text) -> Style:
        styles = {part.style_for(prompt) for part in self.rewards.values()}
        return styles.pop() if len(styles) == 1 else style_of(prompt)

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for part in self.rewards.values() for note in part.notes()))

    def verify(self) -> None:
        for part in self.rewards.values():
            part.verify()

    def using(self, **usage: Unpack[Usage]) -> Self:
        return self._changed(rewards={name: part.using(**usage) for name, part in self.rewards.items()})

    def full_spec(self) -> dict[str, Any]:
        parts = {name: part.full_spec() | {"weight": self.weights[name]} for name, part in self.rewards.items()}
        return super().full_spec() | {"rewards": parts}

    def _settings(self) -> Any:
        return [(part.identity, self.weights[name]) for name, part in self.rewards.items()]


def named_apart(rewards: Iterable[Reward]) -> Mapping[str, Reward]:
    """The rewards by name. A name that is taken gets a number."""
    named: dict[str, Reward] = {}
    for number, reward in enumerate(rewards, 1):
        named[f"{reward.name}_{number}" if reward.name in named else reward.name] = reward
    return named
