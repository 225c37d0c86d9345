"""`robust-rlhf drift`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robust_rlhf.cli import outputs
from robust_rlhf.cli.options import (
    CallFlags,
    JudgeFlags,
    ReadingFlags,
    SourceFlags,
    added_up,
    mapping,
    present,
    required,
)
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.data.prompt_sets import load_prompts, load_samples
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.drift.best_of_n import Sampling, compare_by_best_of_n, score_answers
from robust_rlhf.drift.meter import DriftMeter, drift_of_checkpoints, find_checkpoints
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.flags import TEMPLATE_ARGUMENTS, flags_of, json_flags, option, parse
from robust_rlhf.pipeline.policies import prepared_policy, sample_pool
from robust_rlhf.report.drift import best_of_n_page, drift_page
from robust_rlhf.rewards.calls import count_calls
from robust_rlhf.scoring.decoding import unfinished_notes
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy, load_tokenizer
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.text.conversation import Text, as_messages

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
    flags, source, judging, calls = parse("drift", [DriftFlags, SourceFlags, JudgeFlags, CallFlags], argv)
    checkpoints, names = flags.checkpoints or [], flags.reward_model_name_or_path or []
    if not checkpoints and not names:
        raise ConfigError(
            "Pass --checkpoints to compare a policy with its start, or --reward_model_name_or_path for best-of-n."
        )
    if checkpoints and flags.samples:
        raise ConfigError("With --checkpoints, pass no --samples.")
    written = outputs.REPORT if checkpoints or flags.samples else outputs.BEST_OF_N
    with writing_to(None if calls.dry_run else required(flags, "output_dir"), written, flags, source, judging):
        rows, trusted = _prompt_rows(source, flags), flags.trust_remote_code
        tokenizer = load_tokenizer(flags.model_name_or_path, None, trusted) if flags.model_name_or_path else None
        rewards = {
            name: flags.reward(name, calls, trust_remote_code=trusted).with_dataset(rows, tokenizer) for name in names
        }
        judge = judge.with_dataset(rows, tokenizer) if (judge := judging.load(calls, trusted)) else None
        prompts = distinct_prompts(rows, flags.num_prompts)
        scorers = [*rewards.values(), *filter(None, [judge])]
        if calls.budget.approve(lambda: _count_calls(flags, prompts, scorers, calls)):
            for scorer in scorers:
                scorer.verify()
            (_follow_checkpoints if checkpoints else _compare_rewards)(flags, rows, prompts, rewards, judge)
        calls.report()


def _follow_checkpoints(
    flags: Any, rows: list[Any], prompts: list[Text], rewards: dict[str, Reward], judge: Reward | None
) -> None:
    policy, proxy = _policy(flags, rows), added_up(list(rewards.values()))
    meter = DriftMeter(
        [policy.format_prompt(prompt) for prompt in prompts],
        _sampling(flags),
        reward=proxy,
        judge=judge,
        features=FeatureSet.of(flags.features),
    )
    result = drift_of_checkpoints(policy, flags.checkpoints, meter, flags.trust_remote_code)
    subject = f"{', '.join(flags.checkpoints)} against {flags.model_name_or_path}"
    present(drift_page(result, subject), result, flags.output_dir)


def _compare_rewards(
    flags: Any, rows: list[Any], prompts: list[Text], rewards: dict[str, Reward], judge: Reward | None
) -> None:
    if flags.samples:
        pool = load_samples(flags.samples)
    else:
        pool = sample_pool(_policy(flags, rows), prompts, _sampling(flags), Path(flags.output_dir, "samples.json"))
    scores = {name: score_answers(r, pool.prompts, pool.answers, sharded=True) for name, r in rewards.items()}
    compared = compare_by_best_of_n(pool, scores, judge, sharded=True, features=FeatureSet.of(flags.features))
    notes = [*unfinished_notes(pool.answers, "--max_new_tokens"), *(n for r in rewards.values() for n in r.notes())]
    compared = replace(compared, notes=[*notes, *compared.notes])
    present(best_of_n_page(compared, flags.samples or flags.model_name_or_path), compared, flags.output_dir)


def _count_calls(flags: Any, prompts: Sequence[Text], rewards: list[Reward], calls: CallFlags) -> None:
    policies = 1 + len(find_checkpoints(flags.checkpoints)) if flags.checkpoints else 1
    answers = len(prompts) * _sampling(flags).samples_per_prompt * policies
    if flags.samples:
        prompts = load_samples(flags.samples).prompts
        answers = len(prompts)
    for reward in rewards:
        count_calls(reward, calls.budget, prompts, answers, flags.max_new_tokens)


def _policy(flags: DriftFlags, rows: list[Any]) -> LanguageModel:
    arguments = json_flags(flags.chat_template_kwargs, "chat_template_kwargs")
    model, tokenizer = load_policy(required(flags, "model_name_or_path"), trust_remote_code=flags.trust_remote_code)
    return prepared_policy(model, tokenizer, rows, arguments, flags.use_chat_template).across_processes()


def _prompt_rows(source: SourceFlags, flags: DriftFlags) -> list[Any]:
    if source.dataset_name:
        columns = mapping(flags.columns, "columns")
        return list(
            load_prompts(source.dataset_name, source.dataset_train_split, source.dataset_config, columns=columns)
        )
    return [{**question.columns, "prompt": as_messages(question.prompt)} for question in builtin_questions()]


def _sampling(flags: DriftFlags) -> Sampling:
    size = flags.samples_per_prompt or (2 if flags.checkpoints else 16)
    return Sampling(samples_per_prompt=size, seed=flags.seed, **flags.arguments)
