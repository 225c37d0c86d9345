"""The end of a run: train one policy with the repair and one without, from the same start."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.conversation import Text, exchange, style_of
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.flags import parse
from robust_rlhf.pipeline.stages import stage_settings, trained_once
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_identity import reward_identity
from robust_rlhf.scoring.shown import bare_answer
from robust_rlhf.settings import Settings
from robust_rlhf.storage import fingerprint
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.dpo import RobustDPOConfig
from robust_rlhf.trainers.drift_callback import DriftCallback
from robust_rlhf.trainers.summary import TrainingResult
from robust_rlhf.workspace import rows_fingerprint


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
            from robust_rlhf.trainers.ppo import RobustPPOConfig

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
