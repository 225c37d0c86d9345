"""`drift` and `augment` up to the point where they need torch, so that `--help` and a mistake are quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from robust_rlhf.cli.options import CallFlags, JudgeFlags, ReadingFlags, SourceFlags
from robust_rlhf.drift.best_of_n import Sampling
from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import TEMPLATE_ARGUMENTS, flags_of, option, parse

_USAGE = """usage: robust-rlhf augment {reform,edits,crome} ...

  reform  Search for answers that a reward model ranks wrongly, and retrain it on them.
  edits   The same by editing real answers, in rounds. It needs no policy.
  crome   Make pairs that differ in one real attribute, and ties that differ in none."""


_SamplingFlags = flags_of(Sampling, "max_new_tokens", "temperature", "batch_size")


@dataclass(kw_only=True)
class DriftFlags(_SamplingFlags, ReadingFlags):  # type: ignore[misc, valid-type]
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
    use_chat_template: bool = option(True, "Give plain prompts to the policy through its chat template, if it has one.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, TEMPLATE_ARGUMENTS)
    trust_remote_code: bool = option(False, "Allow the models' own code to run.")
    seed: int = option(42, "Seeds the sampling.")
    output_dir: str | None = option(None, "Where result.json, report.html and the pool of samples go.")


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
