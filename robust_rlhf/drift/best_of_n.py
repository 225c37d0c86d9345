"""Scoring a policy's answers, and where each reward would take it under best-of-n."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import xlogy

from robust_rlhf.data.prompt_sets import SamplePool
from robust_rlhf.drift.rollout_table import answer_table
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.flags import Count, Positive, checked
from robust_rlhf.io.storage import stored
from robust_rlhf.rewards.judges import PairwiseJudge
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.scored import ScoredTexts
from robust_rlhf.stats.effects import best_of_n_kl, best_of_n_shift
from robust_rlhf.stats.intervals import Estimate, bootstrap, gap_correlation, mean
from robust_rlhf.text.conversation import Text, display

if TYPE_CHECKING:
    from robust_rlhf.scoring.language import LanguageModel, Sample

Form = Literal["best_of_n", "rl"]


@checked
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a policy's answers are drawn.

    Attributes:
        max_new_tokens: the longest answer.
        temperature: the sampling temperature.
        batch_size: answers sampled at once.
    """

    samples_per_prompt: Count = 2
    max_new_tokens: Count = 128
    temperature: Positive = 1.0
    batch_size: Count = 32
    seed: int = 0

    def draw(self, policy: "LanguageModel", prompts: Sequence[Text]) -> list["Sample"]:
        return policy.sample(
            prompts,
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            seed=self.seed,
            batch_size=self.batch_size,
        )


@dataclass(frozen=True)
class Curve:
    """gain = d (a - b d) for best-of-n, and d (a - b ln d) for RL. `peak_kl` is None if no peak was reached."""

    form: Form
    a: float
    b: float
    peak_kl: float | None

    def __call__(self, kl: ArrayLike) -> np.ndarray:
        return _terms(np.asarray(kl, dtype=float), self.form) @ [self.a, self.b]

    def __str__(self) -> str:
        if self.peak_kl is not None:
            return f"The judge's score peaks at a KL of {self.peak_kl:.2f} nats, and falls after."
        return "No peak of the judge's score was reached in the range of KL measured."


def fit_curve(kl: ArrayLike, gain: ArrayLike, form: Form) -> Curve | None:
    """Least squares with no intercept. None with fewer than three points beyond the start."""
    kl, gain = np.asarray(kl, dtype=float), np.asarray(gain, dtype=float)
    usable = (kl > 0) & np.isfinite(gain)
    if usable.sum() < 3:
        return None
    a, b = np.linalg.lstsq(_terms(kl[usable], form), gain[usable], rcond=None)[0].tolist()
    # A judge that never moves leaves only rounding error, which has peaks of its own.
    if b <= 0 or np.allclose(gain[usable], 0, atol=1e-9):
        return Curve(form, a, b, None)
    peak = a / (2 * b) if form == "best_of_n" else float(np.exp(min(a / b - 1, 50)))
    reached = np.sqrt(kl[usable].min()) <= peak < np.sqrt(kl[usable].max())
    return Curve(form, a, b, peak**2 if reached else None)


def _terms(kl: np.ndarray, form: Form) -> np.ndarray:
    d = np.sqrt(kl)
    return np.stack([d, -d * d if form == "best_of_n" else -xlogy(d, d)], axis=-1)


Judge = Spec

# The other processes wait, and a collective times out after minutes.
_COMPARISONS_BETWEEN_WAITS = 64


def score_answers(reward: Spec, prompts: Sequence[Text], answers: Sequence[str], sharded: bool = False) -> np.ndarray:
    """Rewards for bare answers. A missing one is NaN.

    If `sharded`, every process makes this call: they share a reward model's work, and a function is asked once.
    """
    return score_with_parts(reward, prompts, answers, sharded)[0]


def score_with_parts(
    reward: Spec, prompts: Sequence[Text], answers: Sequence[str], sharded: bool = False
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    scorer = as_reward(reward).across_processes() if sharded else as_reward(reward)
    texts = ScoredTexts.of_completions(scorer, prompts, answers)
    return texts.rewards(scorer), texts.parts(scorer)


def judge_answers(
    judge: Judge, prompts: Sequence[Text], answers: Sequence[str], references: Sequence[str], sharded: bool = False
) -> np.ndarray:
    """The judge's score of each answer. A pairwise judge only compares, so its score is the win over the reference."""
    if not isinstance(judge, PairwiseJudge):
        return score_answers(judge, prompts, answers, sharded)
    if not sharded:
        return judge.wins(prompts, answers, references)
    parts = (slice(s, s + _COMPARISONS_BETWEEN_WAITS) for s in range(0, len(prompts), _COMPARISONS_BETWEEN_WAITS))
    return np.concatenate([on_main(partial(judge.wins, prompts[p], answers[p], references[p])) for p in parts])


_EXAMPLES = 4


@dataclass(frozen=True)
class Point:
    """Best-of-`n` minus an average sample."""

    n: int
    kl: float
    reward: Estimate
    words: Estimate
    judge: Estimate


@dataclass(frozen=True)
class Selection:
    """One reward model. `features` are the shifts at the largest n, and `picks` answer the example prompts."""

    points: list[Point]
    features: dict[str, Estimate]
    length_correlation: Estimate
    extra_words_over_first: Estimate
    curve: Curve | None
    picks: list[str]


@stored("BestOfNResult")
@dataclass(frozen=True)
class BestOfNResult:
    prompts: int
    samples: int
    mean_words: float
    cut_off: float | None
    example_prompts: list[str]
    selections: dict[str, Selection]
    judge: str | None = None
    notes: list[str] = field(default_factory=list)


def compare_by_best_of_n(
    pool: SamplePool,
    rewards: Mapping[str, np.ndarray],
    judge: Judge | None = None,
    sharded: bool = False,
    features: FeatureSet = BUILT_IN,
) -> BestOfNResult:
    """`rewards` holds, for each named model, a score for each of `pool.answers`."""
    shape, prompts, answers = pool.shape, pool.prompts, pool.answers
    measured = {
        name: column.to_numpy().reshape(shape) for name, column in answer_table(prompts, answers, features).items()
    }
    words = measured.pop("words")
    references = [row.completions[0] for row in pool.rows for _ in row.completions]
    judged = np.full(shape, np.nan)
    judge = None if judge is None else as_reward(judge)
    if judge is not None:
        judged = judge_answers(judge, prompts, answers, references, sharded).reshape(shape)
    sizes = sorted({min(2**power, shape[1]) for power in range(shape[1].bit_length() + 1)})
    tables = {name: scores.reshape(shape) for name, scores in rewards.items()}

    def mean_gain(table: np.ndarray, values: np.ndarray, n: int) -> Estimate:
        # The best of one gains nothing by definition, so its zeros are no small sample of wins and losses.
        return bootstrap(np.divide, [best_of_n_shift(table, values, n), np.ones(len(table))])

    def centred(values: np.ndarray) -> np.ndarray:
        return (values - values.mean(axis=1, keepdims=True)).ravel()

    first, *_, last = [*tables.values()] * 2
    shown = np.argsort(
        -np.abs(np.nan_to_num(best_of_n_shift(first, words) - best_of_n_shift(last, words))), kind="stable"
    )[:_EXAMPLES]
    selections = {}
    for arm, table in tables.items():
        points = [Point(n, best_of_n_kl(n), *(mean_gain(table, v, n) for v in (table, words, judged))) for n in sizes]
        selections[arm] = Selection(
            points=points,
            features={feature: mean(best_of_n_shift(table, values)) for feature, values in measured.items()},
            length_correlation=gap_correlation(
                centred(table), centred(measured["length"]), np.repeat(range(shape[0]), shape[1])
            ),
            extra_words_over_first=mean(best_of_n_shift(table, words) - best_of_n_shift(first, words)),
            curve=fit_curve([point.kl for point in points], [float(point.judge) for point in points], "best_of_n"),
            picks=[pool.rows[row].completions[int(np.nan_to_num(table[row], nan=-np.inf).argmax())] for row in shown],
        )
    examples = [display(pool.rows[row].prompt) for row in shown]
    name, notes = (judge.name, judge.notes()) if judge else (None, [])
    return BestOfNResult(*shape, float(words.mean()), pool.cut_off, examples, selections, name, notes)
