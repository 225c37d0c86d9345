"""The whole loop: check, split, train, diagnose, repair, and compare the arms on held-out pairs and on a policy."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from robust_rlhf.data.checks import check_leaks
from robust_rlhf.data.pairs import LoadReport
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.drift.best_of_n import compare_by_best_of_n
from robust_rlhf.drift.judges import Judge, score_answers
from robust_rlhf.drift.meter import Sampling
from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.features.registry import using_features
from robust_rlhf.flags import json_flags
from robust_rlhf.pipeline.check import check
from robust_rlhf.pipeline.comparison import Comparison, check_repair_options, compare_repairs
from robust_rlhf.pipeline.policies import PolicyPlan, train_policies
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.run_options import RunOptions
from robust_rlhf.pipeline.run_split import begin_run
from robust_rlhf.pipeline.sampling import prepared_policy, sample_pool
from robust_rlhf.report.arms import arms_table
from robust_rlhf.report.check import CheckResult
from robust_rlhf.report.repair_results import BASELINE
from robust_rlhf.report.results import RunResult, TrainingResult
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.completions import unfinished_notes, warn_if_unfinished
from robust_rlhf.scoring.loading import default_device, load_policy
from robust_rlhf.scoring.processes import is_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.benchmarks import Benchmark
from robust_rlhf.storage import fingerprint
from robust_rlhf.trainers import tracking
from robust_rlhf.trainers.drift_callback import DriftCallback
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

__all__ = ["RunOptions", "run"]

logger = logging.getLogger(__name__)


def run(
    pairs: Dataset,
    loaded: LoadReport,
    name: str,
    model: ModelConfig,
    args: RobustRewardConfig,
    options: RunOptions,
    judge: Judge | None = None,
    benchmark: Benchmark | None = None,
    budget: CallBudget | None = None,
) -> RunResult:
    """Check the pairs, compare the repairs, and try the result on a policy.

    `judge` and `benchmark` only report. Every process of a launch must call it: they share each training and scoring.
    """
    check_repair_options(options)
    options, parts = begin_run(pairs, options, args)
    trial = _PolicyTrial(parts, args, options, judge)
    logger.info("Checking %d pairs", len(pairs))
    checked = _checked(pairs, loaded, parts, model, args)
    margins: dict[str, np.ndarray] = {}

    def visit(arm: str, reward: Reward) -> None:
        trial.score(arm, reward)
        if benchmark:
            margins[arm] = benchmark.margins(reward)

    with tracking.grouped(f"{Path(args.output_dir).resolve().name}-{fingerprint(name, args.seed)[:6]}"):
        sample = partial(trial.sample, "validation", "validation_samples.json")
        repairs = RepairContext(parts, model, args, options, sample, budget)
        compared = compare_repairs(repairs, visit, lambda: trial.pool)
        repaired, shaping, policies = compared.repairs, compared.shaping, {}
        if trial.plan:
            with using_features(compared.marks):
                policies = trial.train(trial.plan, repairs, compared)
        else:
            # The examples are those where the first and the last arm differ most.
            ordered = sorted(trial.scores.items(), key=lambda arm: arm[0] == repaired.recommended != BASELINE)
            picks = compare_by_best_of_n(trial.pool, dict(ordered), trial.judge, sharded=True)
            picks = replace(picks, notes=[*unfinished_notes(trial.pool.answers, "--max_new_tokens"), *picks.notes])
            two = {"raw": picks.selections[BASELINE], "shaped": picks.selections["shaping"]}
            repaired, shaping = (
                replace(repaired, best_of_n=picks),
                replace(shaping, best_of_n=replace(picks, selections=two)),
            )
        outcome = repaired.verdict.outcome if repaired.verdict else None
        if is_main():
            tracking.log_summary(args, arms_table(repaired), {"recommended": repaired.recommended, "outcome": outcome})
    sizes = {part: len(rows) for part, rows in parts.items()}
    figures = {
        arm: benchmark.result(own, None if arm == BASELINE else margins[BASELINE])
        for arm, own in margins.items()
        if benchmark
    }
    policy = options.policy_name_or_path
    return RunResult(name, policy, checked, sizes, compared.training, shaping, policies, repaired, figures, outcome)


class _PolicyTrial:
    """The arms on a policy. Its settings are checked and the policy is loaded before anything is trained."""

    def __init__(
        self, parts: Mapping[str, Dataset], args: RobustRewardConfig, options: RunOptions, judge: Judge | None
    ) -> None:
        if options.num_prompts < 1 or options.best_of < 2:
            raise ConfigError("--num_prompts must be 1 or more, and --best_of 2 or more.")
        self.parts, self.options, self.folder = parts, options, Path(args.output_dir)
        self.answering: dict[str, Any] = {"max_new_tokens": options.max_new_tokens, "temperature": options.temperature}
        self.sampling = Sampling(
            samples_per_prompt=options.best_of,
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
            seed=args.seed,
        )
        self.plan = _policy_plan(options, args)
        arguments, rows = options.template_arguments, chain(*parts.values())
        model, tokenizer = load_policy(options.policy_name_or_path, trust_remote_code=args.trust_remote_code)
        self.policy = prepared_policy(model, tokenizer, rows, arguments)
        self.policy.model.cpu()
        self.scores: dict[str, np.ndarray] = {}
        self.judge = None if judge is None else as_reward(judge).with_dataset(parts["test"], self.policy.tokenizer)
        if self.judge:
            self.judge.verify()
            # A function that lacks a column should fail now too.
            score_answers(self.judge, [self.policy.format_prompt(distinct_prompts(parts["test"], 1)[0])], ["It is."])

    @cached_property
    def pool(self) -> SamplePool:
        return self.sample("test", "samples.json")

    def sample(self, part: str, file: str) -> SamplePool:
        self.policy.model.to(default_device())
        prompts = distinct_prompts(self.parts[part], self.options.num_prompts)
        pool = sample_pool(self.policy.across_processes(), prompts, self.sampling, self.folder / file)
        self.policy.model.cpu()
        warn_if_unfinished(pool.answers, "--max_new_tokens")
        return pool

    def score(self, name: str, reward: Reward) -> None:
        if self.plan is None:
            reward = reward.with_template_columns(self.parts["test"])
            self.scores[name] = score_answers(reward, self.pool.prompts, self.pool.answers)

    def train(self, plan: PolicyPlan, repairs: RepairContext, compared: Comparison) -> dict[str, TrainingResult]:
        rewards: dict[str, Reward] = {"raw": repairs.baseline, "shaped": compared.shaped}
        if compared.repairs.recommended not in (BASELINE, "shaping"):
            rewards["recommended"] = compared.recommended
        rewards = {name: reward.without_cache().on_one_process() for name, reward in rewards.items()}
        written = [
            self.policy.format_prompt(prompt)
            for prompt in distinct_prompts(self.parts["test"], self.options.num_prompts)
        ]
        proxy = rewards["raw"] if plan.algorithm == "dpo" else None
        watcher = partial(DriftCallback, written, reward=proxy, judge=self.judge, **self.answering)
        shortcuts = list(dict.fromkeys(name.partition("=")[0] for name in repairs.shortcuts)) or ["length"]
        train = self.parts["train"]
        return train_policies(plan, self.policy, train, rewards, watcher, self.folder, shortcuts)


def _checked(
    pairs: Dataset, loaded: LoadReport, parts: Mapping[str, Dataset], model: ModelConfig, args: RobustRewardConfig
) -> CheckResult:
    checked = check(
        pairs,
        loaded,
        metadata=args.watch_columns or (),
        model=model.model_name_or_path,
        max_length=args.max_length,
        chat_template_path=args.chat_template_path,
        reasoning=args.reasoning,
        text_pair=args.text_pair,
        revision=model.model_revision,
        trust_remote_code=args.trust_remote_code,
    )
    # Leaks are looked for between our own parts.
    leaks = check_leaks(parts["train"], parts["test"])
    checked = replace(checked, findings=[leaks if found.name == leaks.name else found for found in checked.findings])
    if errors := [found for found in checked.findings if found.status == "error"]:
        raise ModelError(" ".join(f"{found.name}: {found.detail}" for found in errors))
    return checked


def _policy_plan(options: RunOptions, args: RobustRewardConfig) -> PolicyPlan | None:
    if options.end_in == "best_of_n":
        return None
    shared = {"model_name_or_path": options.policy_name_or_path, "seed": args.seed, "report_to": args.report_to}
    if length := {"ppo": "response_length", "grpo": "max_completion_length"}.get(options.end_in):
        shared |= {length: options.max_new_tokens, "temperature": options.temperature}
        shared |= {"chat_template_kwargs": options.template_arguments} if options.chat_template_kwargs else {}
    plan = PolicyPlan(options.end_in, shared | json_flags(options.policy_args, "policy_args"))
    plan.configs(Path(args.output_dir))
    return plan
