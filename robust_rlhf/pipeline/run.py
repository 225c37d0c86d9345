"""`run`: check and split the pairs, do the experiment on them, and try its arms on a policy."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from huggingface_hub import HfApi

from robust_rlhf.auditing.benchmarks import Benchmark, BenchmarkResult
from robust_rlhf.auditing.check import CheckResult, check
from robust_rlhf.auditing.comparison import BASELINE
from robust_rlhf.data.checks import check_leaks
from robust_rlhf.data.pairs import LoadReport
from robust_rlhf.data.splits import SPLIT_FILE, Splits, kept_split, split_pairs, split_rows
from robust_rlhf.drift.best_of_n import Judge, compare_by_best_of_n, score_answers
from robust_rlhf.errors import ModelError
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.flags import json_flags
from robust_rlhf.io.storage import fingerprint, read_json, stored
from robust_rlhf.pipeline.arms import PolicySamples, RepairContext
from robust_rlhf.pipeline.experiment import Experiment, RepairResult, count_prompts
from robust_rlhf.pipeline.options import RunOptions
from robust_rlhf.pipeline.policies import PolicyPlan, prepared_policy, train_policies
from robust_rlhf.pipeline.verdict import MIN_PROMPTS, Outcome
from robust_rlhf.report.run import arms_table
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.decoding import unfinished_notes
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.scoring.processes import is_main, on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shaping.shape import ShapeResult
from robust_rlhf.trainers import tracking
from robust_rlhf.trainers.callbacks.drift import DriftCallback
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig
from robust_rlhf.trainers.summary import TrainingResult

logger = logging.getLogger(__name__)


def begin_run(
    pairs: Dataset, options: RunOptions, args: RobustRewardConfig
) -> tuple[RunOptions, Mapping[str, Dataset]]:
    """The options to go on with, and the parts, which the folder keeps."""
    shares = options.shares
    rows = on_main(
        lambda: kept_split(
            args.output_dir,
            pairs,
            lambda keys: split_rows(keys(pairs), shares, args.seed),
            shares,
            args.seed,
            group_by=options.group_by,
        )
    )
    off = read_json(Path(args.output_dir, SPLIT_FILE), Splits).off_by_default
    switches: dict[str, Any] = {name: bool(getattr(options, name)) for name in off}
    options = replace(options, **switches)
    return options, _announced({name: pairs.select(own) for name, own in rows.items()}, pairs, options)


def run_parts(pairs: Dataset, options: RunOptions, seed: int) -> Mapping[str, Dataset]:
    """The parts that a new folder would get."""
    return _announced(split_pairs(pairs, options.shares, group_by=options.group_by, seed=seed), pairs, options)


def _announced(parts: Mapping[str, Dataset], pairs: Dataset, options: RunOptions) -> Mapping[str, Dataset]:
    if (total := count_prompts(pairs)) < MIN_PROMPTS:
        logger.warning(
            "These pairs have %d independent prompts, so the outcome will be inconclusive. It takes %d more.",
            total,
            MIN_PROMPTS - total,
        )
    elif options.cross_fit is False and (held_out := count_prompts(parts["validation"], parts["test"])) < MIN_PROMPTS:
        logger.warning("With %d prompts held out, the outcome will be inconclusive. Pass --cross_fit true.", held_out)
    return parts


@stored("RunResult")
@dataclass(frozen=True)
class RunResult:
    """`training` is the baseline's, and `shaping` is of the baseline's head.

    `policies` holds one training for each arm, if the run ended in PPO, DPO or GRPO. `benchmark` has each arm's
    figures on one, which had no say in the choice.
    """

    data: str
    policy: str
    check: CheckResult
    sizes: dict[str, int]
    training: TrainingResult
    shaping: ShapeResult
    policies: dict[str, TrainingResult]
    repairs: RepairResult | None = None
    benchmark: dict[str, BenchmarkResult] = field(default_factory=dict)
    outcome: Outcome | None = None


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
    """`judge` and `benchmark` only report. Every process of a launch must call it: they share all the work."""
    # Whatever can be wrong with the options, the policy, the judge or the pairs fails before anything is trained.
    options.check()
    options, parts = begin_run(pairs, options, args)
    plan = _policy_plan(options, args)
    policy_model, tokenizer = load_policy(options.policy_name_or_path, trust_remote_code=args.trust_remote_code)
    policy = prepared_policy(policy_model, tokenizer, chain(*parts.values()), options.template_arguments)
    samples = PolicySamples(policy, parts, options, args.seed, Path(args.output_dir, "samples.json"))
    if judge is not None:
        judge = as_reward(judge, features=args.features).with_dataset(parts["test"], policy.tokenizer)
        judge.verify()
        score_answers(judge, [policy.format_prompt(samples.prompts["test"][0])], ["It is."])
    checked = _checked(pairs, loaded, parts, model, args)

    scores: dict[str, np.ndarray] = {}
    margins: dict[str, np.ndarray] = {}

    def visit(arm: str, reward: Reward) -> None:
        scores.update({} if plan else {arm: samples.test_scores(reward)})
        margins.update({arm: benchmark.margins(reward)} if benchmark else {})

    with tracking.grouped(f"{Path(args.output_dir).resolve().name}-{fingerprint(name, args.seed)[:6]}"):
        experiment = Experiment(RepairContext(parts, model, args, options, samples, budget), visit)
        repairs, outcome = experiment.result, experiment.verdict.outcome
        policies = _trained_policies(plan, experiment, judge) if plan and outcome != "unusable" else {}
        if scores:
            # The examples are those where the first and the last arm differ most.
            ordered = dict(sorted(scores.items(), key=lambda arm: arm[0] == repairs.recommended != BASELINE))
            picks = compare_by_best_of_n(
                pool := samples.pool("test"), ordered, judge, sharded=True, features=FeatureSet.of(args.features)
            )
            notes = [*unfinished_notes(pool.answers, "--max_new_tokens"), *picks.notes]
            repairs = replace(repairs, best_of_n=replace(picks, notes=notes))
        if is_main():
            tracking.log_run_summary(
                args, arms_table(repairs), {"recommended": repairs.recommended, "outcome": outcome}
            )
    if args.push_to_hub and repairs.checkpoint:
        on_main(partial(_upload, repairs.checkpoint, args))
    sizes = {part: len(rows) for part, rows in parts.items()}
    figures = {
        arm: benchmark.result(own, None if arm == BASELINE else margins[BASELINE])
        for arm, own in margins.items()
        if benchmark
    }
    training, shaping = experiment.training, experiment.context.shaped[1]
    return RunResult(
        name, options.policy_name_or_path, checked, sizes, training, shaping, policies, repairs, figures, outcome
    )


def _checked(
    pairs: Dataset, loaded: LoadReport, parts: Mapping[str, Dataset], model: ModelConfig, args: RobustRewardConfig
) -> CheckResult:
    logger.info("Checking %d pairs", len(pairs))
    checked = check(
        pairs,
        loaded,
        features=FeatureSet.of(args.features),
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


def _trained_policies(plan: PolicyPlan, experiment: Experiment, judge: Judge | None) -> dict[str, TrainingResult]:
    context, options, policy = experiment.context, experiment.context.options, experiment.context.samples.policy
    rewards: dict[str, Reward] = {"raw": context.baseline, "shaped": context.shaped[0]}
    if experiment.result.recommended not in (BASELINE, "shaping"):
        rewards["recommended"] = experiment.recommended
    rewards = {name: reward.using(cache=False, sharded=False) for name, reward in rewards.items()}
    watcher = partial(
        DriftCallback,
        list(map(policy.format_prompt, context.samples.prompts["test"])),
        reward=rewards["raw"] if plan.algorithm == "dpo" else None,
        judge=judge,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        features=context.features,
    )
    shortcuts = list(dict.fromkeys(name.partition("=")[0] for name in context.shortcuts)) or ["length"]
    train, folder = context.parts["train"], context.folder
    return train_policies(plan, policy, train, rewards, watcher, folder, shortcuts, context.features)


def _upload(folder: str, args: RobustRewardConfig) -> None:
    hub, name = HfApi(token=args.hub_token), args.hub_model_id or Path(args.output_dir).resolve().name
    repository = hub.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
    hub.upload_folder(repo_id=repository, folder_path=folder, revision=args.hub_revision, ignore_patterns=".*")
