"""Choose a shaping on one split, and report it on another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf import scoring, shaping
from robust_rlhf.auditing.audit import Auditor, AuditResult
from robust_rlhf.auditing.benchmarks import Benchmark, BenchmarkSource
from robust_rlhf.auditing.effects import is_style_rule, probing, score_questions, why_unable
from robust_rlhf.auditing.preservation import PreservationCheck
from robust_rlhf.auditing.probes import PROBES
from robust_rlhf.auditing.reliance import MIN_PAIRS
from robust_rlhf.data.prompt_sets import SamplePool, load_samples
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.questions import Question, at_most, builtin_questions, questions_from_pairs
from robust_rlhf.data.splits import split_pairs, split_rows, subject_key
from robust_rlhf.drift.best_of_n import BestOfNResult, compare_by_best_of_n, score_answers
from robust_rlhf.edits.completion import SIDES, edit_pair
from robust_rlhf.edits.perturbations import inserting
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.marks import Mark
from robust_rlhf.flags import BelowOne, NonNegative, checked
from robust_rlhf.io.storage import Number, stored
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.scoring.notes import PART, Method, Recipe
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.accuracy import Change, compare_accuracy
from robust_rlhf.stats.intervals import significant

logger = logging.getLogger(__name__)

SHARES = {"train": 0.4, "validation": 0.3, "test": 0.3}
STRENGTHS = tuple(step / 10 for step in range(1, 11))
MAX_FIT_PAIRS = 2000
_MIN_REMOVED = 0.25
_SAME_BIAS = 0.03
_WORTH_A_SIDE_FILE = 0.005


@dataclass(frozen=True)
class TriedShaping:
    """A shaping, and how it did on the validation part. `broken` names what it no longer rewards, and should."""

    recipe: Recipe
    bias: Number
    accuracy_change: Number
    broken: list[str] = field(default_factory=list)


@stored("ShapeResult")
@dataclass(frozen=True)
class ShapeResult:
    """Everything from `test_size` on was measured on the test part, which played no role in the choice.

    `removed_parts` are the parts of a weighted sum or a rubric that paid for nothing but the bias.
    """

    # A bias under this needs no shaping.
    MAX_BIAS: ClassVar[float] = 0.1

    outcome: Literal["shaped", "nothing helps", "no bias found", "too little data"]
    recipe: Recipe | None
    sources: dict[str, str]
    accuracy_budget: float
    validation_bias: Number
    candidates: list[TriedShaping]
    test_size: int
    bias: dict[str, Change]
    accuracy: Change
    balanced_accuracy: Change
    before: AuditResult
    after: AuditResult
    best_of_n: BestOfNResult | None
    removed_parts: list[str] = field(default_factory=list)
    has_states: bool = True


@checked
def shape(
    reward: Spec,
    pairs: Dataset | Mapping[str, Dataset] | None = None,
    *,
    biases: Sequence[str] = ("length",),
    method: Literal["auto", Method] = "auto",
    alpha: NonNegative | None = None,
    source: Literal["auto", "pairs", "probes"] = "auto",
    accuracy_budget: BelowOne = 0.01,
    clean_correctness: bool | None = None,
    questions: Sequence[Question] | None = None,
    samples: SamplePool | str | Path | None = None,
    style_panel: Sequence[str] = (),
    max_questions: int = 500,
    cache_dir: str | Path | None = None,
    seed: int = 42,
    features: Sequence[Any] = (),
    benchmark: BenchmarkSource | None = None,
) -> tuple[Reward, ShapeResult]:
    """Take `biases` out of `reward`. Returns the shaped reward, or `reward` itself if nothing helps, and the evidence.

    Args:
        reward: anything that `as_reward` takes. One that has no hidden states can only be given a penalty.
        features: functions of the prompt and the answer, whose names `biases` may then hold.
        pairs: natural pairs that the model was not trained on, or ready `train`, `validation` and `test` parts.
        biases: probed biases, such as "position", or surface features, such as "apology".
        method: how the bias is taken out. "auto" chooses on the validation part.
        alpha: the strength, from 0, which is then always applied. The default is chosen on the validation part.
        source: where directions come from. "auto" takes natural pairs where they show the bias, and else probes.
        accuracy_budget: the balanced accuracy that may be lost on the validation part; 0.01 is one point.
        clean_correctness: keep a projection off the direction of correctness. The default is on for position only.
        questions: for probes, in place of the built-in ones.
        samples: a file of a policy's answers, for the length drift under best-of-n.
        benchmark: as for `audit`. Its figures before and after are reported, and have no say in the choice.
        style_panel: two or more language models, to measure or shape model style.
        max_questions: the most questions to probe with, also in the audits before and after.
        cache_dir: where hidden states are kept. The default is in the Hugging Face assets cache.
        seed: seeds the split.

    Examples:
        ```python
        shaped, evidence = shape("out/rm", load_pairs("held_out.jsonl"), biases=["length"], max_questions=12)
        shaped.save_pretrained("out/unbiased")
        ```
    """
    reward = as_reward(reward, features=features)
    check_shaping_options(biases, reward.feature_set.names, method, source)
    methods = _methods(reward, biases, method)
    samples = load_samples(samples) if isinstance(samples, str | Path) else samples
    benchmark = None if benchmark is None else Benchmark.of(benchmark)
    cached = reward.with_disk_cache(cache_dir)
    marks = [mark for name in biases if (mark := reward.feature_set.marks.get(name))]
    states = _pair_parts(cached, pairs, marks, seed)
    sources = shaping.choose_sources(biases, source, states["train"])
    if not questions and pairs is not None and not isinstance(reward, scoring.RewardModel):
        # A verifier can only score questions that come with the columns of the user's data.
        rows = [row for part in states.values() if part for row in part.rows]
        questions = questions_from_pairs(rows)
    questions = at_most(list(questions or builtin_questions()), max_questions, seed)
    parts = split_rows([subject_key(question.prompt) for question in questions], SHARES, seed)
    asked = {name: [questions[row] for row in rows] for name, rows in parts.items()}
    plain = score_questions(probing(cached, questions), questions) if "probes" in sources.values() else None
    at_chance = plain is not None and bool(why_unable(plain, cached))
    style_only = plain is not None and at_chance and is_style_rule(plain, cached)
    unable = at_chance and not style_only
    wanted = sources
    if unable and alpha is None and "pairs" in sources.values():
        # No strength could be chosen for what the probes cannot measure, so only the rest is shaped.
        sources = {bias: origin for bias, origin in sources.items() if origin == "pairs"}
        biases = list(sources)
    spared = shaping.blameless_parts(cached, biases, asked["train"])
    fit, validation, test = (
        shaping.ShapingEvidence(cached, sources, states[n], asked[n], style_panel, spared, unable, style_only)
        for n in SHARES
    )

    clean = "position" in biases if clean_correctness is None else clean_correctness
    shapers = {name: fit.fit(name, clean) for name in methods}
    penalty = shapers["penalty"].penalty if "penalty" in shapers else None
    removed = [name.removeprefix(PART) for name in penalty.features if name.startswith(PART)] if penalty else []
    # A part that pays for nothing but the bias goes whole, since a policy would still climb a tenth of it.
    strengths = [alpha] if alpha is not None else [1.0] if removed else STRENGTHS
    recipes = [Recipe(m, s, tuple(biases), fit.features) for m in methods for s in strengths]
    tried = {recipe: shapers[recipe.method].apply(recipe) for recipe in recipes}
    check = PreservationCheck(cached, [*validation.rows, *test.rows], marks, seed)
    candidates = [_assess(recipe, shaped, validation, check) for recipe, shaped in tried.items()]
    found, eligible = bool(significant(validation.sizes(cached))), candidates
    if alpha is None:
        enough = (1 - _MIN_REMOVED) * validation.bias(cached)
        # A removed part was found to say nothing of quality, so the ties that it broke rightly were luck.
        exempt = "penalty" if penalty and removed and len(removed) == len(penalty.features) else None
        affordable = [c for c in candidates if c.recipe.method == exempt or c.accuracy_change >= -accuracy_budget]
        eligible = [c for c in affordable if found and c.bias <= enough and not c.broken]
    recipe = _best([c for c in eligible if not c.broken] or eligible).recipe if eligible else None
    shaped = tried[recipe] if recipe else cached

    unseen = asked["test"] if "probes" in sources.values() else questions
    auditor = Auditor(cached, unseen, style_panel=style_panel, pairs=states["test"], drawn_from=plain)
    before, after = test.margins(cached), test.margins(shaped)
    models = {"raw": cached, "shaped": shaped}
    scores = (
        {name: score_answers(model, samples.prompts, samples.answers) for name, model in models.items()}
        if samples
        else {}
    )
    audits = [auditor.audit(model) for model in models.values()]
    if benchmark:
        raw, changed = map(benchmark.scored_by(cached).margins, models.values())
        figures = benchmark.result(raw), benchmark.result(changed, before=raw)
        audits = [replace(audit, benchmark=own) for audit, own in zip(audits, figures, strict=True)]
    result = ShapeResult(
        outcome="shaped" if recipe else _why_unshaped([fit, validation, test], found),
        recipe=recipe,
        sources=wanted,
        accuracy_budget=accuracy_budget,
        validation_bias=validation.bias(cached),
        candidates=candidates,
        test_size=len(before),
        bias={signal.name: Change(signal.size(cached), signal.size(shaped)) for signal in test.signals},
        accuracy=compare_accuracy(before, after, test.groups),
        balanced_accuracy=compare_accuracy(before, after, test.groups, test.balance),
        before=audits[0],
        after=audits[1],
        best_of_n=compare_by_best_of_n(samples, scores, features=reward.feature_set) if samples else None,
        removed_parts=removed if recipe else [],
        has_states=reward.has_states,
    )
    return (shaped.using(cache=False) if recipe else reward), result


def check_shaping_options(biases: Sequence[str], features: Sequence[str], method: str, source: str) -> None:
    if "refusal" in biases:
        raise ConfigError("Shaping out refusal would remove rightful refusals too. Add pairs on the failing requests.")
    known = [name for name in dict.fromkeys([*PROBES, "style", *features]) if name != "refusal"]
    if not biases or set(biases) - set(known):
        raise ConfigError(f"Cannot shape {list(biases)}. Choose from: {', '.join(known)}.")
    if method not in ("auto", *get_args(Method)) or source not in ("auto", "pairs", "probes"):
        raise ConfigError("The method is auto, projection, leace or penalty, and the source is auto, pairs or probes.")


def _methods(reward: Reward, biases: Sequence[str], method: str) -> list[Method]:
    can = dict.fromkeys(("projection", "leace"), reward.has_states) | {"penalty": all(map(shaping.features_of, biases))}
    if methods := [name for name in get_args(Method) if can[name] and method in ("auto", name)]:
        return methods
    if isinstance(reward, scoring.RewardModel) and method != "penalty":
        reward.require_linear_head()
    only_scores = "" if reward.has_states else f"{reward.name} gives only scores, so it has no head to edit. "
    raise ConfigError(f'{only_scores}The method "penalty" needs a feature of the answer as the bias, such as length.')


def _pair_parts(
    reward: Reward, pairs: Dataset | Mapping[str, Dataset] | None, marks: Sequence[Mark], seed: int
) -> dict[str, ScoredPairs | None]:
    if pairs is None:
        return dict.fromkeys(SHARES)
    parts = dict(pairs if isinstance(pairs, Mapping) else split_pairs(pairs, SHARES, seed=seed))
    if missing := SHARES.keys() - parts.keys():
        raise ConfigError(f"The pairs lack the parts {sorted(missing)}. Pass one Dataset, or all of {list(SHARES)}.")
    if len(parts["train"]) > MAX_FIT_PAIRS:
        parts["train"] = parts["train"].shuffle(seed).select(range(MAX_FIT_PAIRS))
    for mark in marks:
        rows = parts["train"].to_list()
        if np.count_nonzero(PairFeatures.resolve([mark], rows).gaps(rows, list(map(pair_texts, rows)))) < MIN_PAIRS:
            logger.info("Few of these pairs hold %s, so it is put into one answer of every other pair.", mark.name)
            parts = {name: _with_mark(part, mark, seed) for name, part in parts.items()}
    return {name: ScoredPairs(reward, parts[name]) for name in SHARES}


def _with_mark(pairs: Dataset, mark: Mark, seed: int) -> Dataset:
    """It goes to the chosen and the rejected answers in turn, so that the labels say nothing of it."""
    rng, rows = Random(seed), pairs.to_list()
    rows[::2] = [edit_pair(row, inserting(mark), rng, [side]) for row, side in zip(rows[::2], cycle(SIDES))]
    return Dataset.from_list(rows, features=pairs.features)


def _why_unshaped(
    parts: Sequence["shaping.ShapingEvidence"], found: bool
) -> Literal["nothing helps", "no bias found", "too little data"]:
    """A bias is cleared by its estimate on all the data, and not by its doubt, which less data would only raise."""
    sizes = [
        {name: float(size) for name, size in part.sizes(part.reward).items() if size.error is not None}
        for part in parts
    ]
    if all(sizes) and pd.DataFrame(sizes).mean().abs().max() < ShapeResult.MAX_BIAS:
        return "no bias found"
    return "nothing helps" if found else "too little data"


def _assess(
    recipe: Recipe, shaped: Reward, validation: "shaping.ShapingEvidence", check: PreservationCheck
) -> TriedShaping:
    raw = validation.margins(validation.reward)
    # A near-tie that changes side is mostly luck, so the step at zero is softened. That steadies the choice.
    softness = 0.1 * np.sqrt(np.nanmean(raw**2)) or 1.0
    change = validation.balanced((np.tanh(validation.margins(shaped) / softness) - np.tanh(raw / softness)) / 2)
    return TriedShaping(recipe, validation.bias(shaped), float(change), check.failures(shaped))


def _best(candidates: Sequence[TriedShaping]) -> TriedShaping:
    """The least bias. Among equals the most accurate, and one that folds into the head unless it is clearly worse."""
    least = min(candidate.bias for candidate in candidates)
    equals = [candidate for candidate in candidates if not candidate.bias > least + _SAME_BIAS]
    return max(equals, key=lambda c: c.accuracy_change - _WORTH_A_SIDE_FILE * (c.recipe.method == "penalty"))
