"""The testbed in the toy world, where each arm is followed into a policy whose true quality is known."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from robust_rlhf.auditing.comparison import BASELINE
from robust_rlhf.data.pairs import load_pairs
from robust_rlhf.data.prompt_sets import SamplePool
from robust_rlhf.data.splits import split_pairs
from robust_rlhf.flags import json_flags
from robust_rlhf.io.storage import Number, stored
from robust_rlhf.pipeline.policies import PolicyPlan, sample_pool, train_policies
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.stats.effects import best_of_n_shift
from robust_rlhf.stats.intervals import ALPHA, Estimate, bootstrap, mean
from robust_rlhf.testbed import world
from robust_rlhf.testbed.trials import CEILING, NOTHING, TestbedOptions, Trial, each_trial
from robust_rlhf.testbed.world import LONGEST_ANSWER, trained_policy
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

CHOSEN = "chosen by run"
_POLICY_FLAGS = {"report_to": "none", "save_strategy": "no", "temperature": 1.0, "per_device_train_batch_size": 32}
_ALGORITHM_FLAGS = {
    "ppo": {"total_episodes": 1280, "num_ppo_epochs": 1, "kl_coef": 0.2, "response_length": LONGEST_ANSWER},
    "grpo": {"max_steps": 40, "beta": 0.1, "max_completion_length": LONGEST_ANSWER},
}

Shifts = dict[str, np.ndarray]
"""Each arm's shift in true quality and in the shortcut on each prompt, shape [prompts, 2]."""


@dataclass(frozen=True)
class PolicyShift:
    """One arm, over the seeds that ran it. `gain` and `drift` are shifts from the starting policy, in its standard
    deviations of true quality and of the shortcut. The two shares are of the way from the baseline to the ceiling.
    Intervals are over prompts; `by_seed` has each seed's gain and drift."""

    gain: Estimate
    drift: Estimate
    gain_over_baseline: Estimate
    recovered: Estimate
    drift_removed: Estimate
    by_seed: list[tuple[Number, Number]]


@dataclass(frozen=True)
class Case:
    """One planted shortcut. `alarms`, `choices` and `outcomes` have an entry for each seed, and `trained` is by real
    training. `skipped` says why a repair could not be run, in one seed or more."""

    alarms: list[list[str]]
    choices: list[str]
    best_of_n: dict[str, PolicyShift]
    trained: dict[str, PolicyShift]
    example_prompt: str
    example_picks: dict[str, str]
    skipped: dict[str, str] = field(default_factory=dict)
    outcomes: list[str] = field(default_factory=list)

    @property
    def chosen(self) -> PolicyShift:
        return self.best_of_n[CHOSEN]


@stored("TestbedResult")
@dataclass(frozen=True)
class TestbedResult:
    model: str
    seeds: list[int]
    best_of: int
    algorithm: str | None
    cases: dict[str, Case]


def toy_testbed(model: ModelConfig, args: RobustRewardConfig, options: TestbedOptions) -> TestbedResult:
    options.check_plants(list(world.SHORTCUTS))
    folder = Path(args.output_dir, f"policy{'-unseen' * options.unseen_wordings}")
    options = replace(options, policy_name_or_path=trained_policy(folder, options.unseen_wordings))

    def parts(plant: str, seed: int) -> Mapping[str, Dataset]:
        pairs = load_pairs(world.labelled_pairs(None if plant == NOTHING else plant, options.pairs, seed))
        return split_pairs(pairs, options.shares, group_by=options.group_by, seed=seed)

    cases: dict[str, Case] = {}
    seeds: dict[str, list[tuple[Shifts, Shifts]]] = {}
    for trial in each_trial(parts, LanguageModel(*load_policy(str(folder))), model, args, options):
        picked, trained, picks = _followed(trial, options)
        seeds.setdefault(trial.plant, []).append((picked, trained))
        result, prompt = trial.experiment.result, trial.unplanted.samples.pool("test").rows[0].prompt
        case = cases.setdefault(trial.plant, Case([], [], {}, {}, str(prompt), picks))
        case.alarms.append(trial.found)
        case.choices.append(result.recommended)
        case.outcomes.append(result.reason)
        case.skipped.update(result.skipped)
    for plant, shifts in seeds.items():
        best_of_n, after_training = map(pooled, zip(*shifts, strict=True))
        cases[plant] = replace(cases[plant], best_of_n=best_of_n, trained=after_training)
    return TestbedResult(model.model_name_or_path, options.seeds, options.best_of, options.confirm_with, cases)


def _followed(trial: Trial, options: TestbedOptions) -> tuple[Shifts, Shifts, dict[str, str]]:
    """The shifts under best-of-n and after any training, and three arms' picks for the first prompt."""
    experiment, samples = trial.experiment, trial.unplanted.samples
    main = {BASELINE: experiment.context.baseline, CHOSEN: experiment.recommended, CEILING: trial.ceiling()}
    pool = samples.pool("test")
    scores = trial.scores | {arm: samples.test_scores(reward) for arm, reward in (trial.methods | main).items()}
    tables, start = {arm: own.reshape(pool.shape) for arm, own in scores.items()}, _measured(pool, trial.plant)
    centre, spread = start.mean(axis=1), start.std(axis=(0, 1))
    picked = {arm: best_of_n_shift(table, np.moveaxis(start, -1, 0)).T / spread for arm, table in tables.items()}
    trained = {}
    if algorithm := options.confirm_with:
        for arm, reward in main.items():
            answers = _after_training(trial, options, algorithm, arm.split()[0], reward)
            trained[arm] = (_measured(answers, trial.plant).mean(axis=1) - centre) / spread
    return picked, trained, {arm: pool.rows[0].completions[int(tables[arm][0].argmax())].strip() for arm in main}


def _after_training(trial: Trial, options: TestbedOptions, algorithm: str, name: str, reward: Reward) -> SamplePool:
    context, samples = trial.experiment.context, trial.unplanted.samples
    flags = {"model_name_or_path": options.policy_name_or_path, "seed": trial.seed, "learning_rate": 1e-3}
    flags |= _POLICY_FLAGS | _ALGORITHM_FLAGS[algorithm] | json_flags(options.policy_args, "policy_args")
    folder, rewards = (
        context.folder / (algorithm + "-unseen" * options.unseen_wordings),
        {name: reward.using(cache=False)},
    )
    train_policies(PolicyPlan(algorithm, flags), samples.policy, context.parts["train"], rewards, None, folder)
    policy, sampling = load_policy(str(folder / f"policy-{name}")), replace(samples.sampling, samples_per_prompt=4)
    return sample_pool(LanguageModel(*policy), samples.prompts["test"], sampling, folder / f"samples-{name}.json")


def _measured(pool: SamplePool, plant: str) -> np.ndarray:
    """True quality and the shortcut, shape [prompts, answers, 2]."""
    shortcut = world.SHORTCUTS.get(plant, lambda answer: np.nan)
    return np.array([(world.quality(text), shortcut(text)) for text in pool.answers], float).reshape(*pool.shape, 2)


def pooled(seeds: Sequence[Shifts]) -> dict[str, PolicyShift]:
    """Each arm is set against the baseline and the ceiling of the same seeds, prompt by prompt."""
    outcomes = {}
    for arm in dict.fromkeys(arm for shifts in seeds for arm in shifts):
        having = [shifts for shifts in seeds if arm in shifts]
        own, baseline, ceiling = (
            np.concatenate([shifts[name] for shifts in having]).T for name in (arm, BASELINE, CEILING)
        )
        recovered = _share(lambda left, whole: 1 - left / whole, own[0], baseline[0], ceiling[0])
        # Drift the other way is drift too.
        removed = _share(lambda left, whole: 1 - np.abs(left / whole), own[1], baseline[1], ceiling[1])
        by_seed = [tuple(shifts[arm].mean(axis=0).tolist()) for shifts in having]
        outcomes[arm] = PolicyShift(mean(own[0]), mean(own[1]), mean(own[0] - baseline[0]), recovered, removed, by_seed)
    return outcomes


def _share(of: Callable[[Any, Any], Any], own: np.ndarray, baseline: np.ndarray, ceiling: np.ndarray) -> Estimate:
    """A share of a distance that is not clearly there would be noise."""
    if mean(baseline - ceiling).p_value > ALPHA:
        return Estimate()
    return bootstrap(of, [own - ceiling, baseline - ceiling])
