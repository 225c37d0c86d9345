"""The end of a run: train one policy with the repair and one without, from the same start."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.conversation import exchange, spoken_text, style_of
from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.errors import ConfigError
from robust_rlhf.report.results import TrainingResult
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.dpo import RobustDPOConfig
from robust_rlhf.trainers.drift_callback import DriftCallback
from robust_rlhf.trainers.flags import parse


@dataclass(frozen=True)
class PolicyPlan:
    """`settings` are flags of the `ppo`, `dpo` or `grpo` command, by name."""

    algorithm: str
    settings: dict[str, Any]

    def configs(self, output_dir: Path, **more: Any) -> tuple[Any, Any]:
        """The trainer's config and the model's. Building them checks the settings."""
        if self.algorithm == "ppo":
            from robust_rlhf.trainers.ppo import RobustPPOConfig

            kind = RobustPPOConfig
        else:
            kind = RobustDPOConfig if self.algorithm == "dpo" else launch.GRPOConfig
        kinds = [kind, launch.ModelConfig]
        if unknown := self.settings.keys() - {name for kind in kinds for name in kind.__dataclass_fields__}:
            raise ConfigError(f"The policy's flags have {sorted(unknown)}, which {self.algorithm} does not take.")
        return parse(
            self.algorithm,
            kinds,
            [],
            launch.defaults_for(self.algorithm) | self.settings | more | {"output_dir": str(output_dir)},
        )


def json_flags(given: dict[str, Any] | str | None, name: str) -> dict[str, Any]:
    try:
        flags = json.loads(given) if isinstance(given, str) else given or {}
    except json.JSONDecodeError as error:
        raise ConfigError(f"--{name} is not valid JSON: {error}") from error
    if not isinstance(flags, dict):
        raise ConfigError(f'--{name} takes a JSON object, such as {{"learning_rate": 1e-5}}.')
    return flags


def train_policies(
    plan: PolicyPlan,
    policy: LanguageModel,
    pairs: Dataset,
    rewards: Mapping[str, RewardModel],
    watcher: Callable[[], DriftCallback],
    folder: Path,
) -> dict[str, TrainingResult]:
    """PPO and GRPO train on each of `rewards`. DPO has no reward model, so its repair is the shortcut offset."""
    results = {}
    if plan.algorithm == "dpo":
        arms: Mapping[str, Any] = {"raw": None, "offset": ["length"]}
        data = Dataset.from_list([written_pair(policy, row) for row in pairs], on_mixed_types="use_json")
    else:
        arms = rewards
        data = Dataset.from_dict(
            {"prompt": [policy.written(p) for p in distinct_prompts(pairs)]}, on_mixed_types="use_json"
        )
    for name, arm in arms.items():
        args, model = plan.configs(
            folder / f"policy-{name}", **({"shortcut_offset": arm} if plan.algorithm == "dpo" else {})
        )
        if plan.algorithm == "dpo":
            trainer = launch.dpo_trainer(model, args, data, None)
        elif plan.algorithm == "ppo":
            trainer = launch.ppo_trainer(model, args, arm, data, None)
        else:
            trainer = launch.grpo_trainer(model, args, [arm], data, None)
        watcher().attach(trainer)
        launch.start_new_tracker_run()
        results[name] = launch.train_and_save(trainer)
    return results


def written_pair(policy: LanguageModel, row: Mapping[str, Any]) -> dict[str, Any]:
    prompt = policy.written(row["prompt"])
    sides = {
        side: exchange(prompt, spoken_text(row["prompt"], row[side])[0], style_of(prompt))[1]
        for side in ("chosen", "rejected")
    }
    return {"prompt": prompt, **sides, **{name: row[name] for name in ("pair_id", "tie") if name in row}}
