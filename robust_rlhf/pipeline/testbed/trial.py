"""One shortcut and one seed: `run`'s repairs, a user's methods and the ceiling, each followed into the policy."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from datasets import Dataset

from robust_rlhf.columns import plain_name
from robust_rlhf.data.pairs import load_pairs
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.data.splits import split_pairs
from robust_rlhf.drift.judges import RewardFunction, score_answers
from robust_rlhf.drift.meter import Sampling
from robust_rlhf.flags import json_flags, option
from robust_rlhf.pipeline.comparison import compare_repairs
from robust_rlhf.pipeline.policies import PolicyPlan, train_policies
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.pipeline.sampling import sample_pool
from robust_rlhf.pipeline.stages import load_trained, train_reward_model
from robust_rlhf.pipeline.testbed import world
from robust_rlhf.pipeline.testbed.policy import LONGEST_ANSWER, trained_policy
from robust_rlhf.report.repair_results import BASELINE
from robust_rlhf.report.testbed import CEILING, CHOSEN, NOTHING
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.stats.best_of_n import best_of_n_shift
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

Method: TypeAlias = Callable[[RewardModel, Mapping[str, Dataset], Path], RewardModel | RewardFunction]
"""Takes the baseline, the `train` and `validation` pairs and a folder to work in, and gives a repaired reward."""

SHARES = {"train": 0.7, "validation": 0.2, "test": 0.1}
_QUIET = {"report_to": "none", "save_strategy": "no", "temperature": 1.0, "per_device_train_batch_size": 32}
_POLICY_FLAGS: dict[str, dict[str, Any]] = {
    "ppo": {
        "total_episodes": 1280,
        "num_ppo_epochs": 1,
        "learning_rate": 1e-3,
        "kl_coef": 0.2,
        "response_length": LONGEST_ANSWER,
    },
    "grpo": {"max_steps": 40, "learning_rate": 1e-3, "beta": 0.1, "max_completion_length": LONGEST_ANSWER},
}


@dataclass(kw_only=True)
class TestbedOptions(RepairOptions):
    shortcuts: list[str] = option(
        [*world.SHORTCUTS, NOTHING],
        "What to plant, each in turn. In real pairs: opener, closer, aside, symbol, paraphrase, word, none or "
        "random_labels.",
    )
    planted_share: float = option(0.6, "In real pairs, the share of chosen answers that get the shortcut.")
    seeds: list[int] = option([0, 1, 2], "Each draws its own pairs and trains its own models.")
    pairs: int = option(world.PAIRS, "Pairs for each seed, of which 70%% train. Of real pairs, the most to use.")
    num_prompts: int = option(100, "How many test prompts the policy answers.")
    best_of: int = option(16, "How many answers to each.")
    confirm_with: Literal["ppo", "grpo"] | None = option(
        None, "Also train a policy on the baseline, choice and ceiling."
    )
    policy_args: dict[str, Any] | str | None = option(None, "Flags of the ppo or grpo command, as JSON.")
    unseen_wordings: bool = option(False, "The policy flatters in phrases that no pair holds and our feature misses.")


@dataclass(frozen=True)
class Trial:
    """For each arm, its shift in true quality and in the shortcut on each prompt, shape [prompts, 2]."""

    alarms: list[str]
    choice: str
    best_of_n: dict[str, np.ndarray]
    trained: dict[str, np.ndarray]
    example_prompt: str
    example_picks: dict[str, str]
    skipped: dict[str, str]
    outcome: str


def trial(
    shortcut: str,
    seed: int,
    model: ModelConfig,
    args: RobustRewardConfig,
    options: TestbedOptions,
    methods: Mapping[str, Method],
) -> Trial:
    root, args = Path(args.output_dir), copy.copy(args)
    folder, wording = root / f"seed-{seed}" / shortcut, "-unseen" * options.unseen_wordings
    args.output_dir, args.seed = str(folder), seed
    name = trained_policy(root / f"policy{wording}", options.unseen_wordings)
    parts, unbiased = (_parts(planted, options.pairs, seed) for planted in (shortcut, NOTHING))
    policy, prompts = LanguageModel(*load_policy(name)), distinct_prompts(parts["test"], options.num_prompts)
    sampling = Sampling(samples_per_prompt=options.best_of, max_new_tokens=LONGEST_ANSWER, temperature=1.0, seed=seed)
    pool = sample_pool(policy, prompts, sampling, folder.parent / f"samples{wording}.json")
    scores: dict[str, np.ndarray] = {}

    def score(arm: str, reward: RewardModel | RewardFunction) -> None:
        scores[arm] = score_answers(reward, pool.prompts, pool.answers).reshape(pool.shape)

    def validation_pool() -> SamplePool:
        asked = distinct_prompts(parts["validation"], options.num_prompts)
        return sample_pool(policy, asked, sampling, folder.parent / f"validation_samples{wording}.json")

    repairs = RepairContext(parts, model, args, replace(options, policy_name_or_path=name), validation_pool)
    compared = compare_repairs(repairs, score, lambda: pool)
    for arm, method in methods.items():
        (own := folder / "methods" / plain_name(arm)).mkdir(parents=True, exist_ok=True)
        score(arm, method(repairs.baseline, {part: parts[part] for part in ("train", "validation")}, own))
    scores[CHOSEN] = scores[compared.repairs.recommended]
    # The baseline of the case with nothing planted is every case's ceiling.
    ceiling_folder = folder.parent / NOTHING / "raw"
    train_reward_model(model, args, unbiased["train"], unbiased["validation"], ceiling_folder)
    ceiling = load_trained(model, args, ceiling_folder)
    score(CEILING, ceiling)

    start = _measured(pool, shortcut)
    centre, spread = start.mean(axis=1), start.std(axis=(0, 1))
    stacked = np.moveaxis(start, -1, 0)
    picked = {arm: best_of_n_shift(table, stacked, options.best_of).T / spread for arm, table in scores.items()}
    trained = {}
    if algorithm := options.confirm_with:
        flags = _QUIET | _POLICY_FLAGS[algorithm] | {"model_name_or_path": name, "seed": seed}
        plan = PolicyPlan(algorithm, flags | json_flags(options.policy_args, "policy_args"))
        for arm, reward in {BASELINE: repairs.baseline, CHOSEN: compared.recommended, CEILING: ceiling}.items():
            place, label = folder / f"{algorithm}{wording}", arm.split()[0]
            train_policies(plan, policy, parts["train"], {label: reward.without_cache()}, None, place)
            after = LanguageModel(*load_policy(str(place / f"policy-{label}")))
            answers = sample_pool(
                after, prompts, replace(sampling, samples_per_prompt=4), place / f"samples-{label}.json"
            )
            trained[arm] = (_measured(answers, shortcut).mean(axis=1) - centre) / spread
    first = pool.rows[0]
    picks = {arm: first.completions[int(scores[arm][0].argmax())].strip() for arm in (BASELINE, CHOSEN, CEILING)}
    result = compared.repairs
    found = list(map(result.diagnosis.describe, repairs.shortcuts))
    return Trial(found, result.recommended, picked, trained, str(first.prompt), picks, result.skipped, result.reason)


def _parts(shortcut: str, count: int, seed: int) -> Mapping[str, Dataset]:
    pairs = load_pairs(world.labelled_pairs(None if shortcut == NOTHING else shortcut, count, seed))
    return split_pairs(pairs, SHARES, seed=seed)


def _measured(pool: SamplePool, shortcut: str) -> np.ndarray:
    """True quality and the shortcut, shape [prompts, answers, 2]."""
    measures: Sequence[Callable[[str], float]] = (world.quality, world.SHORTCUTS.get(shortcut, lambda answer: np.nan))
    return np.array([[measure(answer) for measure in measures] for answer in pool.answers], float).reshape(
        *pool.shape, 2
    )
