"""The whole loop: check, split, train under watch, shape, and compare on held-out pairs and on a policy."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from datasets import Dataset

from robust_rlhf.data.checks import check_leaks
from robust_rlhf.data.pairs import LoadReport
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.data.splits import split_pairs
from robust_rlhf.drift.best_of_n import compare_by_best_of_n
from robust_rlhf.drift.judges import Judge
from robust_rlhf.drift.meter import Sampling
from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.pipeline.check import check
from robust_rlhf.pipeline.policies import PolicyPlan, json_flags, train_policies
from robust_rlhf.pipeline.sampling import sample_pool
from robust_rlhf.pipeline.shape import check_shaping_options, shape
from robust_rlhf.report.results import RunResult
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.drift_callback import DriftCallback
from robust_rlhf.trainers.flags import option

logger = logging.getLogger(__name__)

_ENOUGH_TEST_PAIRS = 100


@dataclass(kw_only=True)
class RunOptions:
    policy_name_or_path: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "The language model to compare the reward models on."
    )
    end_in: Literal["best_of_n", "ppo", "dpo", "grpo"] = option("best_of_n", "How the policy is optimised.")
    policy_args: dict[str, Any] | str | None = option(
        None, 'Flags of the ppo, dpo or grpo command, as JSON: {"learning_rate": 1e-5}.'
    )
    group_by: str | None = option(None, "Split by this column, such as a user id. The default is by conversation.")
    validation_share: float = option(0.15, "The share of pairs on which the shaping's strength is chosen.")
    test_share: float = option(0.15, "The share of pairs on which results are reported.")
    shaping_method: Literal["leace", "projection", "penalty", "auto"] = option("leace", "How length is shaped out.")
    accuracy_budget: float = option(0.01, "The balanced accuracy that shaping may cost; 0.01 is one point.")
    num_prompts: int = option(32, "How many test prompts the policy answers.")
    best_of: int = option(16, "How many answers to each.")
    max_new_tokens: int = option(96, "The longest answer.")
    temperature: float = option(0.8, "The policy's sampling temperature.")


def run(
    pairs: Dataset,
    loaded: LoadReport,
    name: str,
    model: Any,
    args: Any,
    options: RunOptions,
    judge: Judge | None = None,
) -> RunResult:
    """`model` and `args` are the reward model's `ModelConfig` and `RobustRewardConfig`."""
    folder = Path(args.output_dir)
    if args.world_size > 1:
        raise ConfigError("`run` uses one process. On several GPUs, launch `reward`, and then run `shape` and `drift`.")
    check_shaping_options(["length"], options.shaping_method, None, "auto", options.accuracy_budget)
    sampling = Sampling(
        samples_per_prompt=options.best_of,
        max_new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        seed=args.seed,
    )
    if options.num_prompts < 1 or options.best_of < 2:
        raise ConfigError("--num_prompts must be 1 or more, and --best_of 2 or more.")
    plan = _policy_plan(options, args)
    # Loaded now, so that a wrong name fails before training and not after.
    policy = LanguageModel(*load_policy(options.policy_name_or_path, trust_remote_code=args.trust_remote_code))
    policy.model.cpu()

    logger.info("[1/4] Checking %d pairs", len(pairs))
    held = {"validation": options.validation_share, "test": options.test_share}
    parts = split_pairs(pairs, {"train": 1 - sum(held.values()), **held}, group_by=options.group_by, seed=args.seed)
    if len(parts["test"]) < _ENOUGH_TEST_PAIRS:
        logger.warning("Only %d pairs are left to test on, so the intervals will be wide.", len(parts["test"]))
    checked = check(
        pairs,
        loaded,
        metadata=args.watch_columns or (),
        model=model.model_name_or_path,
        max_length=args.max_length,
        chat_template_path=args.chat_template_path,
        revision=model.model_revision,
        trust_remote_code=args.trust_remote_code,
    )
    # Leaks are looked for between our own parts, and a head that is missing is about to be trained.
    leaks = check_leaks(parts["train"], parts["test"])
    kept = (found for found in checked.findings if found.name != "head" or found.status == "error")
    checked = replace(checked, findings=[leaks if found.name == leaks.name else found for found in kept])
    if errors := [found for found in checked.findings if found.status == "error"]:
        raise ModelError(" ".join(f"{found.name}: {found.detail}" for found in errors))

    logger.info("[2/4] Training the reward model on %d pairs", len(parts["train"]))
    args.output_dir = str(folder / "raw")
    training = launch.train_and_save(launch.reward_trainer(model, args, parts["train"], parts["validation"]))

    logger.info("[3/4] Shaping length out of it, and auditing both")
    raw = RewardModel.from_pretrained(
        folder / "raw", max_length=args.max_length, trust_remote_code=args.trust_remote_code
    )
    shaped, shaping = shape(
        raw, parts, method=options.shaping_method, accuracy_budget=options.accuracy_budget, seed=args.seed
    )
    shaped.save_pretrained(folder / "shaped")
    rewards = {"raw": raw, "shaped": shaped}

    logger.info("[4/4] Comparing them on %s", options.policy_name_or_path)
    prompts = distinct_prompts(parts["test"], options.num_prompts)
    policies = {}
    if plan is None:
        policy.model.to(raw.model.device)
        pool = sample_pool(policy, prompts, sampling, folder / "samples.json")
        texts = TextStates.of_completions(raw, pool.prompts, pool.answers)
        shaping = replace(
            shaping, best_of_n=compare_by_best_of_n(pool, {n: texts.rewards(r) for n, r in rewards.items()}, judge)
        )
    else:
        written = [policy.written(prompt) for prompt in prompts]
        proxy = raw if plan.algorithm == "dpo" else None
        watcher = partial(
            DriftCallback,
            written,
            reward=proxy,
            judge=judge,
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
        )
        policies = train_policies(plan, policy, parts["train"], rewards, watcher, folder)
    sizes = {part: len(rows) for part, rows in parts.items()}
    return RunResult(name, options.policy_name_or_path, checked, sizes, training, shaping, policies)


def _policy_plan(options: RunOptions, args: Any) -> PolicyPlan | None:
    if options.end_in == "best_of_n":
        return None
    given = json_flags(options.policy_args, "policy_args")
    shared = {"model_name_or_path": options.policy_name_or_path, "seed": args.seed, "report_to": args.report_to}
    if length := {"ppo": "response_length", "grpo": "max_completion_length"}.get(options.end_in):
        shared |= {length: options.max_new_tokens, "temperature": options.temperature}
    plan = PolicyPlan(options.end_in, shared | given)
    plan.configs(Path(args.output_dir))
    return plan
