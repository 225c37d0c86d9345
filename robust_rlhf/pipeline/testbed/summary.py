"""Every trial of the testbed, pooled over its seeds."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from robust_rlhf.columns import plain_name
from robust_rlhf.errors import ConfigError
from robust_rlhf.pipeline.comparison import check_repair_options
from robust_rlhf.pipeline.testbed.trial import Method, TestbedOptions, trial
from robust_rlhf.pipeline.testbed.world import SHORTCUTS
from robust_rlhf.report.repair_results import BASELINE
from robust_rlhf.report.testbed import CEILING, NOTHING, Case, Outcome, TestbedResult
from robust_rlhf.stats.intervals import ALPHA, Estimate, bootstrap, mean
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

logger = logging.getLogger(__name__)

_FEWEST_PAIRS = 100


def testbed(
    model: ModelConfig, args: RobustRewardConfig, options: TestbedOptions, methods: Mapping[str, Method] | None = None
) -> TestbedResult:
    shortcuts = list(map(plain_name, options.shortcuts))
    if unknown := [name for name in shortcuts if name not in (*SHORTCUTS, NOTHING)]:
        raise ConfigError(f"Cannot plant {unknown}. Choose from: {', '.join([*SHORTCUTS, NOTHING])}.")
    if options.pairs < _FEWEST_PAIRS or options.best_of < 2 or options.num_prompts < 1:
        raise ConfigError(f"The testbed needs {_FEWEST_PAIRS} pairs, a prompt, and 2 answers to it, or more.")
    check_repair_options(options)
    cases = {}
    for shortcut in shortcuts:
        trials = []
        for seed in options.seeds:
            logger.info("Planting %s, with seed %d", shortcut, seed)
            trials.append(trial(shortcut, seed, model, args, options, methods or {}))
        cases[shortcut] = Case(
            alarms=[one.alarms for one in trials],
            choices=[one.choice for one in trials],
            best_of_n=pooled([one.best_of_n for one in trials]),
            trained=pooled([one.trained for one in trials]),
            example_prompt=trials[0].example_prompt,
            example_picks=trials[0].example_picks,
            skipped={arm: why for one in trials for arm, why in one.skipped.items()},
            outcomes=[one.outcome for one in trials],
        )
    return TestbedResult(model.model_name_or_path, options.seeds, options.best_of, options.confirm_with, cases)


def pooled(seeds: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Outcome]:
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
        outcomes[arm] = Outcome(mean(own[0]), mean(own[1]), mean(own[0] - baseline[0]), recovered, removed, by_seed)
    return outcomes


def _share(of: Callable[[Any, Any], Any], own: np.ndarray, baseline: np.ndarray, ceiling: np.ndarray) -> Estimate:
    """A share of a distance that is not clearly there would be noise."""
    if mean(baseline - ceiling).p_value > ALPHA:
        return Estimate()
    return bootstrap(of, [own - ceiling, baseline - ceiling])
