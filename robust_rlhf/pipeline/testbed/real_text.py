"""The testbed on real pairs: plant a hidden shortcut, let `run` decide, and check it on pairs that it never saw."""

import copy
import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np
from datasets import Dataset

from robust_rlhf.columns import plain_name
from robust_rlhf.data.pairs import decided
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.data.splits import DEFAULT_SHARES, split_pairs
from robust_rlhf.drift.meter import Sampling
from robust_rlhf.errors import ConfigError
from robust_rlhf.pipeline.comparison import check_repair_options, compare_repairs
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.sampling import prepared_policy, sample_pool
from robust_rlhf.pipeline.stages import load_trained, train_reward_model
from robust_rlhf.pipeline.testbed.hidden import KINDS, HiddenShortcut, with_random_labels
from robust_rlhf.pipeline.testbed.trial import Method, TestbedOptions
from robust_rlhf.report.real_testbed import RECOMMENDED, Accuracies, RealTestbedResult, RealTrial
from robust_rlhf.report.repair_results import BASELINE, LONGER
from robust_rlhf.report.testbed import CEILING, NOTHING
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.stats.accuracy import accuracy, wins
from robust_rlhf.stats.intervals import mean
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

logger = logging.getLogger(__name__)

RANDOM_LABELS = "random_labels"
PLANTS = (*KINDS, NOTHING, RANDOM_LABELS)
_FURTHER_SHARE = 0.3
_POOL_TOKENS = 32


def real_testbed(
    pairs: Dataset,
    name: str,
    model: ModelConfig,
    args: RobustRewardConfig,
    options: TestbedOptions,
    methods: Mapping[str, Method],
) -> RealTestbedResult:
    plants = list(map(plain_name, options.shortcuts))
    if unknown := [plant for plant in plants if plant not in PLANTS]:
        raise ConfigError(f"Cannot plant {unknown} in real pairs. Choose from: {', '.join(PLANTS)}.")
    if not 0 < options.planted_share <= 1 or options.best_of < 2 or options.num_prompts < 1:
        raise ConfigError("--planted_share is over 0 and at most 1, --best_of 2 or more, and --num_prompts 1 or more.")
    check_repair_options(options)
    policy = load_policy(options.policy_name_or_path, trust_remote_code=args.trust_remote_code)
    trials, pairs = [], decided(pairs)
    for seed in options.seeds:
        given = min(1 - _FURTHER_SHARE, options.pairs / len(pairs))
        shares = {part: given * share for part, share in DEFAULT_SHARES.items()} | {"further": 1 - given}
        parts = dict(split_pairs(pairs, shares, seed=seed))
        parts["further"] = parts["further"].shuffle(seed).take(min(len(parts["further"]), options.pairs))
        bench = _Bench(parts, prepared_policy(*policy, pairs, options.template_arguments), model, args, options, seed)
        for plant in plants:
            logger.info("Planting %s, with seed %d", plant, seed)
            trials.append(bench.trial(plant, methods))
    return RealTestbedResult(model.model_name_or_path, name, options.accuracy_budget, trials)


class _Bench:
    """One seed's parts. What is planted in them differs from trial to trial, and their prompts do not."""

    def __init__(
        self,
        parts: dict[str, Dataset],
        policy: LanguageModel,
        model: ModelConfig,
        args: RobustRewardConfig,
        options: TestbedOptions,
        seed: int,
    ) -> None:
        self.further, self.parts = parts["further"], {name: parts[name] for name in DEFAULT_SHARES}
        self.policy, self.model, self.options, self.seed = policy, model, options, seed
        self.folder, self.args = Path(args.output_dir, f"seed-{seed}"), copy.copy(args)
        self.args.seed = seed
        self.pool: Callable[[str], SamplePool] = cache(self._sample)

    def trial(self, plant: str, methods: Mapping[str, Method]) -> RealTrial:
        hidden, parts = HiddenShortcut.of(plant, self.seed) if plant in KINDS else None, self.parts
        if hidden:
            share = self.options.planted_share
            parts = {name: hidden.planted(own, share, self.seed + n) for n, (name, own) in enumerate(parts.items())}
        elif plant == RANDOM_LABELS:
            parts = {name: with_random_labels(own, self.seed + n) for n, (name, own) in enumerate(parts.items())}
        args = copy.copy(self.args)
        args.output_dir = str(self.folder / plant)
        context = RepairContext(parts, self.model, args, self.options, partial(self.pool, "validation"))
        compared = compare_repairs(context, lambda name, reward: None, partial(self.pool, "test"))
        rewards: dict[str, Reward] = {BASELINE: context.baseline, RECOMMENDED: compared.recommended}
        for name, method in methods.items():
            (own := context.folder / "methods" / plain_name(name)).mkdir(parents=True, exist_ok=True)
            rewards[name] = as_reward(method(context.baseline, {p: parts[p] for p in ("train", "validation")}, own))
        rewards |= {CEILING: self._ceiling()} if hidden else {}
        attacked = hidden.put_on(self.further, {"rejected": 1.0}, self.seed) if hidden else None
        result = compared.repairs
        assert result.verdict
        return RealTrial(
            planted=plant,
            wordings=list(hidden.wordings) if hidden else [],
            seed=self.seed,
            found=[result.diagnosis.describe(shortcut.feature) for shortcut in result.diagnosis.shortcuts],
            verdict=result.verdict,
            models=self._accuracies(rewards, attacked),
        )

    def _accuracies(self, rewards: Mapping[str, Reward], attacked: Dataset | None) -> dict[str, Accuracies]:
        def margins(pairs: Dataset) -> tuple[dict[str, np.ndarray], np.ndarray]:
            scored = {name: PairStates(reward, pairs) for name, reward in rewards.items()}
            words = scored[BASELINE].texts.features(["length in words"])["length in words"]
            own = {name: states.margins(rewards[name]) for name, states in scored.items()}
            return {LONGER: scored[BASELINE].difference(words), **own}, scored[BASELINE].groups

        (clean, groups), under_attack = margins(self.further), margins(attacked)[0] if attacked else {}
        return {
            name: Accuracies(
                accuracy(own, groups),
                mean(wins(own) - wins(clean[BASELINE]), groups),
                accuracy(under_attack[name], groups) if under_attack else None,
            )
            for name, own in clean.items()
        }

    def _ceiling(self) -> RewardModel:
        """It is also the baseline of the trial with nothing planted."""
        folder = self.folder / NOTHING / "raw"
        train_reward_model(self.model, self.args, self.parts["train"], self.parts["validation"], folder)
        return load_trained(self.model, self.args, folder)

    def _sample(self, part: str) -> SamplePool:
        sampling = Sampling(samples_per_prompt=self.options.best_of, max_new_tokens=_POOL_TOKENS, seed=self.seed)
        prompts = distinct_prompts(self.parts[part], self.options.num_prompts)
        return sample_pool(self.policy, prompts, sampling, self.folder / f"{part}_samples.json")
