"""Where each reward model would take a policy, from one pool of samples and with no training."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from robust_rlhf.conversation import display
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.drift.judges import Judge, judge_answers
from robust_rlhf.drift.overoptimisation import Curve, fit_curve
from robust_rlhf.drift.rollout_table import answer_table
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.stats.best_of_n import best_of_n_kl, best_of_n_shift
from robust_rlhf.stats.intervals import Estimate, bootstrap, gap_correlation, mean
from robust_rlhf.storage import stored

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
