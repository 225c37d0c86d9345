"""`shape`, `drift` and `augment` up to the point where they need torch, so that `--help` and a mistake are quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from robust_rlhf.cli.options import (
    BenchmarkFlags,
    CallFlags,
    JudgeFlags,
    LayoutFlags,
    ReadingFlags,
    ScoringFlags,
    SourceFlags,
)
from robust_rlhf.data.questions import ANSWER_FORMAT
from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import TEMPLATE_ARGUMENTS, option, parse

_USAGE = """usage: robust-rlhf augment {reform,edits,crome} ...

  reform  Search for answers that a reward model ranks wrongly, and retrain it on them.
  edits   The same by editing real answers, in rounds. It needs no policy.
  crome   Make pairs that differ in one real attribute, and ties that differ in none."""


@dataclass(kw_only=True)
class ShapeFlags:
    output_dir: str | None = option(None, "Where the shaped reward, result.json and report.html go.")
    biases: list[str] = option(["length"], "Probed biases, such as position, or surface features, such as apology.")
    method: Literal["auto", "projection", "leace", "penalty"] = option("auto", "auto chooses on a validation part.")
    alpha: float | None = option(None, "The strength, from 0. The default is chosen on a validation part.")
    source: Literal["auto", "pairs", "probes"] = option("auto", "Where directions come from. auto prefers your pairs.")
    accuracy_budget: float = option(0.01, "The balanced accuracy that may be lost; 0.01 is one point.")
    clean_correctness: bool | None = option(None, "Keep a projection off the direction of correctness.")
    questions: str | None = option(None, "A question-and-answer file for probes, in place of the built-in one.")
    answer_format: str | None = option(None, ANSWER_FORMAT)
    max_questions: int = option(500, "The most questions to probe with.")
    samples: str | None = option(None, "A policy's answers, for the length drift under best-of-n.")
    style_panel: list[str] = option([], "Two or more language models, to measure or shape model style.")
    seed: int = option(42, "Seeds the split.")


@dataclass(kw_only=True)
class DriftFlags(ReadingFlags):
    model_name_or_path: str | None = option(None, "The starting policy.")
    checkpoints: list[str] | None = option(
        None, "Policies trained from it, or a folder of checkpoints. Without them: best-of-n."
    )
    reward_model_name_or_path: list[str] | None = option(
        None, "The rewards to follow by name, or to compare by best-of-n."
    )
    samples: str | None = option(None, "For best-of-n, a ready pool of answers in place of a policy.")
    columns: list[str] | None = option(None, "prompt=COLUMN, if the prompt column is not recognised.")
    num_prompts: int = option(64, "How many prompts to take from --dataset_name, or from the built-in questions.")
    samples_per_prompt: int | None = option(None, "The default is 16 for best-of-n and 2 for checkpoints.")
    max_new_tokens: int = option(128, "The longest answer.")
    temperature: float = option(1.0, "The sampling temperature.")
    use_chat_template: bool = option(True, "Give plain prompts to the policy through its chat template, if it has one.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, TEMPLATE_ARGUMENTS)
    batch_size: int = option(32, "Answers sampled at once.")
    trust_remote_code: bool = option(False, "Allow the models' own code to run.")
    seed: int = option(42, "Seeds the sampling.")
    output_dir: str | None = option(None, "Where result.json, report.html and the pool of samples go.")


def shape(argv: Sequence[str]) -> int:
    flags = parse("shape", [ScoringFlags, CallFlags, ShapeFlags, BenchmarkFlags, SourceFlags, LayoutFlags], argv)
    return import_module("robust_rlhf.cli.shape").shape(*flags)


def drift(argv: Sequence[str]) -> None:
    flags = parse("drift", [DriftFlags, SourceFlags, JudgeFlags, CallFlags], argv)
    import_module("robust_rlhf.cli.drift").drift(*flags)


def augment(argv: Sequence[str]) -> None:
    method = argv[0] if argv else "--help"
    if method in ("-h", "--help"):
        print(_USAGE)
    elif method in ("reform", "edits", "crome"):
        import_module("robust_rlhf.cli.augment").augment(method, argv[1:])
    else:
        raise ConfigError(f"The method is reform, edits or crome, not {method!r}.")
