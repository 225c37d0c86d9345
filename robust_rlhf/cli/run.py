"""`robust-rlhf run` and `demo`."""

from collections.abc import Sequence
from typing import Any

from robust_rlhf.cli.shared import JudgeFlags, LayoutFlags, SourceFlags, prepare_output, present, required
from robust_rlhf.pipeline import run as pipeline
from robust_rlhf.pipeline.demo import demo_pairs
from robust_rlhf.report.run import run_page
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.flags import parse
from robust_rlhf.trainers.reward import RobustRewardConfig

_RUN = {
    "output_dir": "out/run",
    "num_train_epochs": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "warmup_steps": 0.05,
}
_DEMO = {
    "output_dir": "out/demo",
    "model_name_or_path": "sentence-transformers/all-MiniLM-L6-v2",
    "policy_name_or_path": "distilbert/distilgpt2",
    "validation_share": 0.2,
    "test_share": 0.2,
    "num_prompts": 24,
    "max_new_tokens": 40,
}


def run(argv: Sequence[str]) -> None:
    _run("run", argv, _RUN)


def demo(argv: Sequence[str]) -> None:
    _run("demo", argv, _RUN | _DEMO)


def _run(command: str, argv: Sequence[str], defaults: dict[str, Any]) -> None:
    kinds = [SourceFlags, LayoutFlags, pipeline.RunOptions, JudgeFlags, RobustRewardConfig, launch.ModelConfig]
    source, layout, options, judging, args, model = parse(
        command, kinds, argv, launch.defaults_for("reward") | defaults
    )
    required(model, "model_name_or_path")
    folder = args.output_dir
    built_in = command == "demo" and not source.dataset_name
    pairs, loaded = layout.read(demo_pairs()) if built_in else layout.read_source(source)
    prepare_output(folder)
    name = "the built-in, model-labelled pairs" if built_in else source.dataset_name
    result = pipeline.run(pairs, loaded, name, model, args, options, judging.load(args.trust_remote_code))
    present(run_page(result), result, folder)
