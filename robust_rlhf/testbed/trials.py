"""The loop of both testbeds: for each seed and each planted shortcut, `run`'s experiment and the user's methods."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from datasets import Dataset
from pydantic import Field

from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import Share, option
from robust_rlhf.io.importing import import_named
from robust_rlhf.pipeline.arms import PolicySamples, RepairContext
from robust_rlhf.pipeline.experiment import Experiment
from robust_rlhf.pipeline.options import RepairOptions
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.testbed import world
from robust_rlhf.text.columns import plain_name
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

logger = logging.getLogger(__name__)

NOTHING, CEILING = "none", "ceiling"


@dataclass(kw_only=True)
class TestbedOptions(RepairOptions):
    shortcuts: list[str] = option(
        [*world.SHORTCUTS, NOTHING],
        "What to plant, each in turn. In real pairs: opener, closer, aside, symbol, paraphrase, word, none or "
        "random_labels.",
    )
    planted_share: Share = option(0.6, "In real pairs, the share of chosen answers that get the shortcut.")
    seeds: list[int] = option([0, 1, 2], "Each draws its own pairs and trains its own models.")
    pairs: Annotated[int, Field(ge=100)] = option(
        world.PAIRS, "Pairs for each seed, of which 70%% train. Of real pairs, the most to use."
    )
    confirm_with: Literal["ppo", "grpo"] | None = option(None, "Train a policy on the baseline, choice and ceiling.")
    unseen_wordings: bool = option(False, "The policy flatters in phrases that no pair holds and our feature misses.")
    methods: list[str] | None = option(
        None, "Your own repairs, each module:function(baseline, pairs, folder), which returns a reward."
    )

    def check_plants(self, known: Sequence[str]) -> None:
        if unknown := [plant for plant in map(plain_name, self.shortcuts) if plant not in (*known, NOTHING)]:
            raise ConfigError(f"Cannot plant {unknown}. Choose from: {', '.join([*known, NOTHING])}.")
        if bad := [name for name in self.methods or [] if ":" not in name]:
            raise ConfigError(f"--methods takes module:function, not {bad[0]!r}.")
        self.check()


@dataclass(frozen=True)
class Trial:
    """`scores` are each arm's, of the policy's answers to test prompts. `methods` are the user's rewards."""

    plant: str
    seed: int
    experiment: Experiment
    scores: dict[str, np.ndarray]
    methods: dict[str, Reward]
    unplanted: RepairContext

    def ceiling(self) -> Reward:
        """The baseline of the trial with nothing planted."""
        self.unplanted.train_baseline()
        return self.unplanted.baseline

    @property
    def found(self) -> list[str]:
        return list(map(self.experiment.diagnosis.describe, self.experiment.context.shortcuts))


def each_trial(
    parts: Callable[[str, int], Mapping[str, Dataset]],
    policy: LanguageModel,
    model: ModelConfig,
    args: RobustRewardConfig,
    options: TestbedOptions,
) -> Iterator[Trial]:
    """`parts` gives the pairs for a plant and a seed. What is planted must leave their prompts as they are."""
    methods = {name: import_named(name) for name in options.methods or []}

    def context_of(plant: str, seed: int, samples: PolicySamples) -> RepairContext:
        own = copy.copy(args)
        own.output_dir, own.seed = str(samples.file.with_name(plant)), seed
        return RepairContext(samples.parts if plant == NOTHING else parts(plant, seed), model, own, options, samples)

    def trial(plant: str, seed: int, samples: PolicySamples) -> Trial:
        logger.info("Planting %s, with seed %d", plant, seed)
        context, scores, rewards = context_of(plant, seed, samples), dict[str, np.ndarray](), {}
        experiment = Experiment(context, lambda arm, reward: scores.update({arm: samples.test_scores(reward)}))
        given = {part: context.parts[part] for part in ("train", "validation")}
        for name, method in methods.items():
            (folder := context.folder / "methods" / plain_name(name)).mkdir(parents=True, exist_ok=True)
            rewards[name] = as_reward(method(context.baseline, given, folder))
        return Trial(plant, seed, experiment, scores, rewards, context_of(NOTHING, seed, samples))

    for seed in options.seeds:
        file = Path(args.output_dir, f"seed-{seed}", f"samples{'-unseen' * options.unseen_wordings}.json")
        samples = PolicySamples(policy, parts(NOTHING, seed), options, seed, file)
        for plant in options.shortcuts:
            yield trial(plain_name(plant), seed, samples)
