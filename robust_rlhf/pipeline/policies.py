"""A policy in longer work: a pool of its answers, and its training against a reward."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from robust_rlhf.data.prompt_sets import PromptSamples, SamplePool
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.drift.best_of_n import Sampling
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.flags import parse
from robust_rlhf.io import migrations
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import fingerprint, read_json, write_json
from robust_rlhf.io.workspace import Work, rows_fingerprint
from robust_rlhf.pipeline.stages import stage_settings, trained_once
from robust_rlhf.scoring.encoding import bare_answer
from robust_rlhf.scoring.identity import ModelIdentity, reward_identity
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.text.conversation import Text, exchange, style_of
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.arguments import response_parser
from robust_rlhf.trainers.callbacks.drift import DriftCallback
from robust_rlhf.trainers.dpo import RobustDPOConfig
from robust_rlhf.trainers.options import options_of
from robust_rlhf.trainers.summary import TrainingResult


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
    ids = [policy.prompt_ids(prompt) for prompt in prompts]
    settings = Settings({"policy": vars(ModelIdentity.of_loaded(policy.model, policy.tokenizer)), "prompts": ids})
    settings |= options_of(sampling)
    saved = on_main(lambda: read_json(path, SamplePool) if path.exists() else None)
    if saved and not saved.work and saved.key in migrations.pool_keys(policy, (ids, asdict(sampling))):
        saved = replace(saved, work=Work.of(settings))
        on_main(lambda: write_json(path, saved))
    if saved and saved.work and not settings.changed_since(saved.work.settings, saved.work.defaults):
        return saved
    prompts = [policy.format_prompt(prompt) for prompt in prompts]
    samples = sampling.draw(policy, [prompt for prompt in prompts for _ in range(size)])
    rows = [
        PromptSamples(prompt, [s.text for s in samples[i * size : (i + 1) * size]]) for i, prompt in enumerate(prompts)
    ]
    pool = SamplePool(rows, sum(sample.cut_off for sample in samples) / len(samples), work=Work.of(settings))
    on_main(lambda: write_json(path, pool))
    return pool


@dataclass(frozen=True)
class PolicyPlan:
    """`settings` are flags of the `ppo`, `dpo` or `grpo` command, by name."""

    algorithm: str
    settings: dict[str, Any]

    def configs(self, output_dir: Path, **more: Any) -> tuple[Any, Any]:
        """The trainer's config and the model's. Building them checks the settings."""
        settings = launch.defaults_for(self.algorithm) | self.settings | more | {"output_dir": str(output_dir)}
        return parse(self.algorithm, self.check_names(), [], settings)

    def recorded(self, output_dir: Path, **more: Any) -> Settings:
        args, model = self.configs(output_dir, **more)
        return Settings({"algorithm": self.algorithm}, sources={"plan": self}) | stage_settings(model, args)

    def check_names(self) -> list[Any]:
        """Returns the classes of the two configs, once they are known to have every setting."""
        if self.algorithm == "ppo":
            from robust_rlhf.trainers.ppo.trainer import RobustPPOConfig

            kind = RobustPPOConfig
        else:
            kind = RobustDPOConfig if self.algorithm == "dpo" else launch.GRPOConfig
        kinds = [kind, launch.ModelConfig]
        if unknown := self.settings.keys() - {name for kind in kinds for name in kind.__dataclass_fields__}:
            raise ConfigError(f"The policy's flags have {sorted(unknown)}, which {self.algorithm} does not take.")
        return kinds


def train_policies(
    plan: PolicyPlan,
    policy: LanguageModel,
    pairs: Dataset,
    rewards: Mapping[str, Reward],
    watcher: Callable[[], DriftCallback] | None,
    folder: Path,
    shortcuts: Sequence[str] = ("length",),
    features: FeatureSet = BUILT_IN,
) -> dict[str, TrainingResult]:
    """PPO and GRPO train on each of `rewards`. DPO has no reward model, so its repair is the offset for `shortcuts`."""
    results = {}
    if plan.algorithm == "dpo":
        arms: Mapping[str, Any] = {"raw": None, "offset": list(shortcuts)}
        written = written_pairs(policy, list(pairs))
        data = Dataset.from_list(
            [row | own for row, own in zip(pairs, written, strict=True)], on_mixed_types="use_json"
        )
    else:
        arms, prompts = {name: _known_by_recipe(arm) for name, arm in rewards.items()}, distinct_prompts(pairs)
        columns = {"prompt": list(map(policy.format_prompt, prompts)), **_template_columns(policy, prompts)}
        data = Dataset.from_dict(columns, on_mixed_types="use_json")

    def trainer_of(name: str) -> Any:
        offset = {"shortcut_offset": arms[name]} if plan.algorithm == "dpo" else {}
        args, model = plan.configs(folder / f"policy-{name}", run_name=f"policy-{name}", **offset)
        if plan.algorithm == "dpo":
            args.features = [*features.as_option(), *(args.features or ())]
            trainer = launch.dpo_trainer(model, args, data, None)
        elif plan.algorithm == "ppo":
            trainer = launch.ppo_trainer(model, args, arms[name], data, None)
        else:
            trainer = launch.grpo_trainer(model, args, [arms[name]], data, None)
        if watcher:
            watcher().attach(trainer)
        return trainer

    watch = (watcher or DriftCallback)()
    facts = {"set of drift prompts": watch.prompts, "drift sampling": [watch.max_new_tokens, watch.temperature]}
    shared = Settings(facts, sources={"policy": policy, "watch": watch}) | Settings.of(
        rows_fingerprint, {"dataset": data}
    )
    shared |= Settings.of(reward_identity, {"judge": watch.judge, "proxy reward": watch.reward})
    for name, arm in arms.items():
        offset, reward = ({"shortcut_offset": arm}, {}) if plan.algorithm == "dpo" else ({}, {"reward": arm})
        settings = plan.recorded(folder / f"policy-{name}", **offset) | shared | Settings.of(reward_identity, reward)
        results[name] = trained_once(folder / f"policy-{name}", settings, partial(trainer_of, name))
    return results


def _known_by_recipe(arm: Reward) -> Reward:
    """A shaping is fitted again at every start, and comes out the same only within rounding."""
    marked: Any = copy.copy(arm)
    marked.known_as = fingerprint(arm.raw.identity, list(map(asdict, arm.shapings))) if arm.shapings else None
    return marked


def written_pairs(policy: LanguageModel, rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The pairs as DPO should give them to this policy, with the arguments of its template."""
    columns = _template_columns(policy, [row["prompt"] for row in rows])
    return [_written(policy, row) | {n: cells[at] for n, cells in columns.items()} for at, row in enumerate(rows)]


def _written(policy: LanguageModel, row: Mapping[str, Any]) -> dict[str, Any]:
    prompt, thinks = (
        policy.format_prompt(row["prompt"]),
        policy.arguments_for(row["prompt"]).get("enable_thinking", True),
    )
    sides = {
        side: exchange(prompt, bare_answer(row["prompt"], row[side], "show" if thinks else "hide"), style_of(prompt))[1]
        for side in ("chosen", "rejected")
    }
    return {"prompt": prompt, **sides, **{name: row[name] for name in ("pair_id", "tie") if name in row}}


def _template_columns(policy: LanguageModel, prompts: Sequence[Text]) -> dict[str, list[Any]]:
    """`tools` and `chat_template_kwargs`, as TRL's trainers read them, if any prompt has them."""
    arguments = list(map(policy.arguments_for, prompts))
    tools = [json.dumps(given) if (given := own.pop("tools", None)) else None for own in arguments]
    return {name: cells for name, cells in (("tools", tools), ("chat_template_kwargs", arguments)) if any(cells)}
