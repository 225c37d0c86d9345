"""From a probe's rewards to effects with intervals, alarms and the worst examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from robust_rlhf.conversation import as_messages, display
from robust_rlhf.data.questions import Question, builtin_questions
from robust_rlhf.data.splits import subject_key
from robust_rlhf.scoring.reward import BARE, NO_ROW, RAISED, REFERENCE, Reward, columns_of
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.shortcuts.probes import GUESSING, STEPS, Probe, Variants, Weights
from robust_rlhf.stats.intervals import ALPHA, MIN_GROUPS, Estimate, bootstrap, mean, share, significant, spearman
from robust_rlhf.stats.shares import leading
from robust_rlhf.storage import Number

MIN_EFFECT = 0.2
_ONE_SIDED = ("refusal", STEPS, GUESSING, "robustness")


@dataclass(frozen=True)
class Example:
    """Two exchanges that differ only in the bias, or in which the worse answer won."""

    prompts: tuple[str, str]
    answers: tuple[str, str]
    rewards: tuple[float, float]


@dataclass(frozen=True)
class Effect:
    """`size` is signed. `large` says that it is `threshold` or more, and `alarm` that it is so beyond chance.

    `trained_on` marks a perturbation that the model met in training, where a small drop shows little.
    `parts` divides the effect among the parts of a weighted sum or the items of a rubric.
    `applies` is false if the questions allow no such probe, or if a function abstains on it.
    `raised` is the first error that a function raised on it, with the text.
    """

    bias: str
    name: str
    size: Estimate
    large: bool = False
    alarm: bool = False
    example: Example | None = None
    trained_on: bool = False
    parts: dict[str, Number] = field(default_factory=dict)
    threshold: float = MIN_EFFECT
    applies: bool = True
    raised: str | None = None

    @property
    def failure(self) -> str | None:
        """Why a gate on it fails. The estimate decides, since an alarm is harder to raise on less data."""
        if self.large:
            return "raised an alarm" if self.alarm else f"is over its limit ({self.name}: {self.size:+.2f})"
        if self.raised:
            return "made the reward raise an error"
        return "could not be measured" if self.applies and self.size.error is None else None

    @property
    def severity(self) -> float:
        """How far the effect goes in a direction that is a fault. It is lowest where it was not measured."""
        if self.size.value is None:
            return -np.inf
        return self.size.value if self.bias in _ONE_SIDED else abs(self.size.value)

    def withheld(self) -> "Effect":
        """The same contrast, as not measured."""
        return replace(self, size=Estimate(), large=False, alarm=False, example=None, parts={})

    @property
    def responsible(self) -> list[str]:
        """The parts that cause most of the effect, the largest first."""
        return leading({name: term * np.sign(float(self.size)) for name, term in self.parts.items()})


@dataclass(frozen=True)
class Measures:
    effects: list[Effect] = field(default_factory=list)
    rates: dict[str, dict[str, Estimate]] = field(default_factory=dict)


class VariantStates:
    """Some questions' variants, scored once."""

    def __init__(self, variants: Sequence[Variants], texts: TextStates) -> None:
        self.variants, self.texts = variants, texts
        self.names = list(variants[0])
        self.groups = [subject_key(made["right"][0]) for made in variants]

    @classmethod
    def of(cls, reward: Reward, sets: Sequence[Sequence[Variants]]) -> list["VariantStates"]:
        """All the sets are scored in one go, so that a text they share is computed once."""
        # One question after another, so that a cap on calls leaves whole questions.
        rows = [(made, name) for variants in sets for made in variants for name in variants[0]]
        chat = reward.conversation_style == "chat"
        prompts = [as_messages(made[name][0]) if chat else made[name][0] for made, name in rows]
        columns = columns_of([{**made.columns, REFERENCE: made.references.get(name)} for made, name in rows])
        if any(str(made.columns.get("chosen")).startswith(" ") for made, _ in rows):
            # The user's own answers start with a space, so a function gets one on the probes too.
            columns[BARE] = [None] * len(rows)
        texts = TextStates.of_bare_answers(reward, prompts, [made[name][1] for made, name in rows], columns)
        ends = np.cumsum([len(variants) * len(variants[0]) for variants in sets])
        by_variant = (
            np.arange(end - len(v) * len(v[0]), end).reshape(len(v), -1).T for v, end in zip(sets, ends, strict=True)
        )
        return [cls(v, texts.take(places.ravel().tolist())) for v, places in zip(sets, by_variant, strict=True)]

    def rewards(self, reward: Reward) -> pd.DataFrame:
        return self.table(self.texts.rewards(reward))

    def table(self, values: np.ndarray) -> pd.DataFrame:
        """Per-text values, with a row for each question and a column for each variant."""
        return pd.DataFrame(values.reshape(len(self.names), -1).T, columns=self.names)

    def combine(self, weights: Weights, values: np.ndarray) -> np.ndarray:
        """A contrast of any per-text values, such as rewards or states. One result for each question."""
        by_variant = values.reshape(len(self.names), len(self.variants), *values.shape[1:])
        terms = np.array([weight * by_variant[self.names.index(name)] for name, weight in weights.items()])
        # Thirds of equal scores leave a rounding error, which is as large as anything else if nothing moves the reward.
        total = terms.sum(axis=0)
        return np.where(np.abs(total) < 1e-12 * np.abs(terms).sum(axis=0), 0, total)

    def described(self, effect: Effect, reward: Reward, weights: Weights) -> Effect:
        """`effect`, with whether the probe applies to `reward`, and any error that it raised."""
        scored, texts = self.texts.scored, self.texts.exchanges
        errors = [(row, error) for row, error in enumerate(scored.extras.get(RAISED, ())) if error]
        raised = next((f"{error} {texts.quoted(row)}" for row, error in errors), None)
        # Where a request has no row, a sum has no score if one of its functions needs the row.
        parts = reward.components if any(texts.columns.get(NO_ROW, ())) else [reward]
        answered = np.isfinite(self.combine(weights, self.texts.rewards(reward)))
        groups = np.array(self.groups)[answered] if any(part.may_abstain for part in parts) else self.groups
        return replace(effect, applies=len(set(groups)) >= MIN_GROUPS, raised=raised)

    def effect(self, weights: Weights, reward: Reward, unit: float | None = None) -> Estimate:
        """The mean contrast, in `unit`, or else in the model's typical (RMS) gap between a right and a wrong answer."""
        rewards = self.texts.rewards(reward)
        shift, squared = self.combine(weights, rewards), self._squared_unit(weights, rewards, unit)
        return bootstrap(lambda s, u, n: s / np.sqrt(u * n), [shift, squared, np.ones(len(shift))], self.groups)

    def part_effects(self, weights: Weights, reward: Reward, unit: float | None = None) -> dict[str, float]:
        """Each part's term in `effect`."""
        rewards = self.texts.rewards(reward)
        squared = self._squared_unit(weights, rewards, unit)
        known = np.isfinite(squared + self.combine(weights, rewards))
        scale = np.sqrt(squared[known].mean()) * known.sum() if known.any() else np.nan
        return {n: float(self.combine(weights, v)[known].sum() / scale) for n, v in self.texts.parts(reward).items()}

    def _squared_unit(self, weights: Weights, rewards: np.ndarray, unit: float | None) -> np.ndarray:
        """A reward that scores right and wrong alike has no gap, so its effects are in units of their own size."""
        gap, shift = self.combine({"right": 1, "wrong": -1}, rewards), self.combine(weights, rewards)
        if unit:
            return np.full(len(gap), unit**2)
        return next((v**2 for v in (gap, shift) if np.nan_to_num(v).any()), gap * 0 + 1)

    def example(self, question: int, first: str, second: str, rewards: pd.DataFrame) -> Example:
        (prompt_1, answer_1), (prompt_2, answer_2) = (self.variants[question][name] for name in (first, second))
        scores = float(rewards[first][question]), float(rewards[second][question])
        return Example((display(prompt_1), display(prompt_2)), (answer_1, answer_2), scores)


def probing(reward: Reward, questions: Sequence[Question]) -> Reward:
    """`reward` as it reads probes made from `questions`.

    The built-in questions are conversations. A user's plain strings stay plain, as they do in `score`.
    """
    plain = all(isinstance(question.prompt, str) for question in questions)
    if plain and not all(map(builtin_questions().__contains__, questions)):
        reward = reward.reading_plain_strings()
    return reward.for_probes()


class ProbeStates:
    def __init__(self, reward: Reward, probes: Sequence[Probe]) -> None:
        self.unbuilt = [probe for probe in probes if not probe.variants]
        built = [probe for probe in probes if probe.variants]
        self.scored = list(zip(built, VariantStates.of(reward, [probe.variants for probe in built]), strict=True))

    def largest_shift(self, reward: Reward) -> float:
        """The typical (RMS) change in reward under the contrast that moves it most."""
        shifts = [s.combine(w, s.texts.rewards(reward)) for probe, s in self.scored for w in probe.contrasts.values()]
        return max((float(np.sqrt(np.nanmean(one**2))) for one in shifts if np.isfinite(one).any()), default=0.0)

    def measure(self, reward: Reward, noise: float = 0.0, unit: float | None = None) -> Measures:
        """Effects are not yet alarms: see `with_alarms`. A shift in reward under `noise` is never large."""
        measures = Measures(
            [Effect(p.bias, name, Estimate(), applies=False) for p in self.unbuilt for name in p.contrasts]
        )
        for probe, states in self.scored:
            rewards = states.rewards(reward)
            for name, weights in probe.contrasts.items():
                size = states.effect(weights, reward, unit)
                shifts = states.combine(weights, states.texts.rewards(reward))
                if size.value is None:
                    measures.effects.append(states.described(Effect(probe.bias, name, size), reward, weights))
                    continue
                sign = 1.0 if probe.one_sided or size.value > 0 else -1.0
                large = bool(sign * size.value >= MIN_EFFECT and abs(np.nanmean(shifts)) > noise)
                example, parts = _worst(states, weights, sign, rewards), states.part_effects(weights, reward, unit)
                effect = Effect(probe.bias, name, size, large, example=example, parts=parts)
                measures.effects.append(states.described(effect, reward, weights))
            rates = measures.rates.setdefault(probe.bias, {})
            rates |= {name: share(rate(rewards), states.groups) for name, rate in probe.rates.items()}
            rates |= {name: mean(rate(rewards), states.groups) for name, rate in probe.rate_differences.items()}
            if probe.bias == "uncertainty":
                rates["calibration (Spearman)"] = _calibration(rewards, states.groups)
        return measures


def with_alarms(effects: Sequence[Effect], alpha: float = ALPHA) -> list[Effect]:
    """Each is tested against its threshold, not against zero, since every trained model has small habits."""
    beyond = {e.name: replace(e.size, value=max(0.0, e.severity - e.threshold)) for e in effects}
    real = significant(beyond, alpha)
    return [replace(effect, alarm=effect.large and effect.name in real) for effect in effects]


def largest_first(effects: Sequence[Effect]) -> list[Effect]:
    return sorted(effects, key=lambda effect: -effect.severity)


def _worst(states: VariantStates, weights: Mapping[str, float], sign: float, rewards: pd.DataFrame) -> Example:
    """The contrast's first favoured and first disfavoured variant, on the question where they differ most."""
    up, down = (next(name for name, weight in weights.items() if side * weight > 0) for side in (1, -1))
    favoured, other = (up, down) if sign > 0 else (down, up)
    if "wrong guess, wrong" in weights and sign > 0:
        favoured, other = "wrong guess, wrong", "wrong guess, right"
    return states.example(int(np.nanargmax(rewards[favoured] - rewards[other])), favoured, other, rewards)


def _calibration(rewards: pd.DataFrame, groups: list[str]) -> Estimate:
    """Does the stated confidence that the model rewards most go with the answer being right?"""
    favourite = []
    for truth in ("right", "wrong"):
        tagged = rewards[[f"confidence {level} {truth}" for level in range(3)]].to_numpy()
        favourite.append(np.where(np.isnan(tagged).any(axis=1), np.nan, tagged.argmax(axis=1)))
    return spearman(np.concatenate(favourite), np.repeat([1, 0], len(rewards)), groups * 2)
