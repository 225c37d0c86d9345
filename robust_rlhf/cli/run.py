"""`robust-rlhf run`, `demo` and `testbed`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments

from robust_rlhf.cli import outputs
from robust_rlhf.cli.benchmark_flags import BenchmarkFlags
from robust_rlhf.cli.data_flags import LayoutFlags, SourceFlags
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.cli.reward_flags import CapFlags, JudgeFlags
from robust_rlhf.cli.shared import gate, parse_command, present, required
from robust_rlhf.columns import plain_name
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import option
from robust_rlhf.importing import import_named
from robust_rlhf.pipeline import run as pipeline
from robust_rlhf.pipeline.arm_selection import named_repairs
from robust_rlhf.pipeline.demo import demo_pairs
from robust_rlhf.pipeline.run_cost import run_cost
from robust_rlhf.pipeline.testbed import summary, world
from robust_rlhf.pipeline.testbed.hidden import KINDS
from robust_rlhf.pipeline.testbed.policy import LONGEST_ANSWER, trained_policy
from robust_rlhf.pipeline.testbed.real_text import real_testbed
from robust_rlhf.pipeline.testbed.trial import TestbedOptions
from robust_rlhf.report.real_testbed import real_testbed_page
from robust_rlhf.report.repair_results import OUTCOMES
from robust_rlhf.report.run import run_page
from robust_rlhf.report.testbed import NOTHING, testbed_page
from robust_rlhf.rewards.estimate import count_calls
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.reward import RobustRewardConfig

RUN_DEFAULTS = {
    "output_dir": "out/run",
    "num_train_epochs": 1,
    "eval_strategy": "epoch",
    "save_total_limit": 1,
    "warmup_steps": 0.05,
}
_SMALL = RUN_DEFAULTS | {
    "model_name_or_path": "google/bert_uncased_L-2_H-128_A-2",
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 64,
    "logging_steps": 25,
    "save_strategy": "no",
}
_DEMO = _SMALL | {
    "output_dir": "out/demo",
    "policy_name_or_path": "",
    "validation_share": 0.2,
    "num_prompts": 64,
    "max_new_tokens": LONGEST_ANSWER,
    "temperature": 1.0,
}
# The small model's rate would ruin another, and it is too weak for real text.
_OWN_DEMO = RUN_DEFAULTS | {
    "output_dir": "out/demo",
    "model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
    "policy_name_or_path": "distilbert/distilgpt2",
    "validation_share": 0.2,
    "test_share": 0.2,
    "num_prompts": 24,
    "max_new_tokens": 40,
}
_TESTBED = _SMALL | {"output_dir": "out/testbed", "eval_strategy": "no", "audit_questions": 12}
_TESTBED |= {"watch_memorization": False, "watch_shortcuts": False}
_REAL_TESTBED = _TESTBED | {"shortcuts": [*KINDS, NOTHING], "learning_rate": 5e-4, "num_prompts": 16, "best_of": 8}


@dataclass(kw_only=True)
class GateFlags:
    fail_on: list[str] | None = option(
        None, f"Exit 1 on these outcomes, and then on inconclusive too: {', '.join(OUTCOMES)}."
    )

    @property
    def outcomes(self) -> list[str]:
        names = list(map(plain_name, self.fail_on or []))
        if unknown := [name for name in names if name not in OUTCOMES]:
            raise ConfigError(f"Cannot fail on {unknown}. Choose from: {', '.join(OUTCOMES)}.")
        # Too little data may hide any other outcome.
        return [*names, "inconclusive"] if names else []


@dataclass(kw_only=True)
class DryFlags(CapFlags):
    dry_run: bool = option(False, "Show the stages and their cost, and run none.")


@dataclass(kw_only=True)
class MethodFlags:
    methods: list[str] | None = option(
        None, "Your own repairs, each module:function(baseline, pairs, folder), which returns a reward."
    )


def run(argv: Sequence[str]) -> int:
    return _run("run", argv, RUN_DEFAULTS)


def demo(argv: Sequence[str]) -> int:
    return _run("demo", argv, _DEMO)


def testbed(argv: Sequence[str]) -> None:
    kinds = [SourceFlags, LayoutFlags, TestbedOptions, MethodFlags, RobustRewardConfig, launch.ModelConfig]

    def parsed(defaults: dict[str, Any]) -> Any:
        return parse_command("testbed", kinds, argv, launch.defaults_for("reward") | defaults)

    source, layout, options, own, args, model = parsed(_TESTBED)
    if source.dataset_name:
        source, layout, options, own, args, model = parsed(_REAL_TESTBED)
        if options.confirm_with or options.unseen_wordings:
            raise ConfigError("--confirm_with and --unseen_wordings need the built-in world. Leave out --dataset_name.")
    _require_one_process("testbed", args)
    if bad := [name for name in own.methods or [] if ":" not in name]:
        raise ConfigError(f"--methods takes module:function, not {bad[0]!r}.")
    methods = {name: import_named(name) for name in own.methods or []}
    with writing_to(args.output_dir, outputs.TESTBED, source, options, args, model):
        if source.dataset_name:
            real = real_testbed(layout.read_source(source)[0], source.dataset_name, model, args, options, methods)
            present(real_testbed_page(real), real, args.output_dir)
        else:
            result = summary.testbed(model, args, options, methods)
            present(testbed_page(result), result, args.output_dir)


def _run(command: str, argv: Sequence[str], defaults: dict[str, Any]) -> int:
    kinds = [
        SourceFlags,
        LayoutFlags,
        DryFlags,
        GateFlags,
        pipeline.RunOptions,
        BenchmarkFlags,
        JudgeFlags,
        RobustRewardConfig,
        launch.ModelConfig,
    ]
    source, layout, dry, gated, options, public, judging, args, model = parse_command(
        command, kinds, argv, launch.defaults_for("reward") | defaults
    )
    required(model, "model_name_or_path")
    failing = gated.outcomes
    if defaults is _DEMO and (source.dataset_name or model.model_name_or_path != _SMALL["model_name_or_path"]):
        return _run(command, argv, _OWN_DEMO)
    built_in = command == "demo" and not source.dataset_name
    if built_in:
        _require_one_process(command, args)
    read = partial(layout.read, demo_pairs()) if built_in else partial(layout.read_source, source)
    if dry.dry_run:
        run_cost(pairs := read()[0], model, args, options).show()
        _count_calls(pairs, judging.load(dry, args.trust_remote_code), options, dry, args.seed)
        dry.report()
        return 0
    written = outputs.DEMO if built_in and not options.policy_name_or_path else outputs.RUN
    with writing_to(args.output_dir, written, source, options, public, judging, args, model):
        (pairs, loaded), benchmark = read(), public.load()
        judge = judging.load(dry, args.trust_remote_code)
        dry.budget.approve(partial(_count_calls, pairs, judge, options, dry, args.seed))
        if built_in and not options.policy_name_or_path:
            options.policy_name_or_path, judge = trained_policy(Path(args.output_dir, "policy")), judge or world.judge
        name = "the testbed's model-labelled pairs, with a signature planted" if built_in else source.dataset_name
        result = pipeline.run(pairs, loaded, name, model, args, options, judge, benchmark, dry.budget)
        present(run_page(result), result, args.output_dir)
        dry.report()
    return gate([f"the outcome is {result.outcome}"] if result.outcome in failing else [])


def _require_one_process(command: str, args: TrainingArguments) -> None:
    if args.world_size > 1:
        raise ConfigError(f"`{command}` uses one process. Start it without accelerate launch.")


def _count_calls(
    pairs: Dataset, judge: Reward | None, options: pipeline.RunOptions, calls: DryFlags, seed: int
) -> None:
    """Of a policy's training, only one check is counted."""
    if "crome" in named_repairs(options):
        options.count_oracle_calls(pairs, calls.budget, seed)
    if judge:
        prompts = distinct_prompts(pairs, options.num_prompts)
        answers = len(prompts) * (options.best_of if options.end_in == "best_of_n" else 2)
        count_calls(judge.with_dataset(pairs), calls.budget, prompts, answers, options.max_new_tokens)
