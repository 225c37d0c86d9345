"""A policy that is ready to answer, and a pool of its answers that is drawn once and kept."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from operator import call
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from robust_rlhf import migrations
from robust_rlhf.conversation import Text
from robust_rlhf.data.samples import PromptSamples, SamplePool
from robust_rlhf.drift.meter import Sampling
from robust_rlhf.errors import ConfigError
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.storage import fingerprint, read_json, write_json
from robust_rlhf.trainers.response_parser import response_parser


def prepared_policy(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    rows: Iterable[Mapping[str, Any]],
    arguments: Mapping[str, Any],
    use_template: bool = True,
) -> LanguageModel:
    """Its template gets `arguments` and each row's own, and its reasoning and tool calls are told from its words."""
    return LanguageModel(model, tokenizer, use_template, arguments, parser=response_parser(tokenizer)).with_dataset(
        rows
    )


def sample_pool(policy: LanguageModel, prompts: Sequence[Text], sampling: Sampling, path: Path) -> SamplePool:
    """The pool at `path` is used again if its policy, prompts and settings are the same."""
    size = sampling.samples_per_prompt
    if size < 2:
        raise ConfigError("Best-of-n needs 2 samples or more for each prompt.")
    asked = [policy.prompt_ids(prompt) for prompt in prompts], asdict(sampling)
    key = fingerprint(vars(ModelIdentity.of_loaded(policy.model, policy.tokenizer)), *asked)
    once: Any = on_main if policy.sharded else call
    saved = once(lambda: read_json(path, SamplePool) if path.exists() else None)
    if saved and saved.key != key and saved.key in migrations.pool_keys(policy, asked):
        saved = replace(saved, key=key)
        once(lambda: write_json(path, saved))
    if saved and saved.key == key:
        return saved
    prompts = [policy.format_prompt(prompt) for prompt in prompts]
    samples = sampling.draw(policy, [prompt for prompt in prompts for _ in range(size)])
    rows = [
        PromptSamples(prompt, [s.text for s in samples[i * size : (i + 1) * size]]) for i, prompt in enumerate(prompts)
    ]
    pool = SamplePool(rows, sum(sample.cut_off for sample in samples) / len(samples), key)
    once(lambda: write_json(path, pool))
    return pool
