"""What TRL's PPO lacks for going on from a checkpoint: its critic, its refitted reward, and a loop that starts late."""

import json
from pathlib import Path
from typing import Any

from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from robust_rlhf.errors import ConfigError
from robust_rlhf.storage import Format
from robust_rlhf.trainers.trl_private import load_optimizer, load_random_state

CRITIC_FILE = "critic.safetensors"
REWARD_FILE = "ppo_reward.json"
_CRITIC = Format("Critic")


def save_critic(trainer: Trainer, folder: Path) -> None:
    """Only what is trained: under LoRA, the critic's adapter and head. DeepSpeed's own checkpoint holds it already."""
    if trainer.args.should_save and not trainer.is_deepspeed_enabled:
        weights = {name: w.detach().contiguous() for name, w in _trained(trainer.value_model).items()}
        save_file(weights, folder / CRITIC_FILE, metadata={name: str(value) for name, value in _CRITIC.stamp.items()})


def load_models(trainer: Trainer, folder: Path) -> None:
    """The policy, the critic and the optimiser. The reference stays the policy that the trainer was built with."""
    if not (folder / REWARD_FILE).exists():
        raise ConfigError(f"{folder} holds no critic. Start a new run from its policy with --model_name_or_path.")
    if trainer.is_deepspeed_enabled:
        deepspeed_load_checkpoint(trainer.model, str(folder), load_module_strict=not trainer.is_peft_model)
    else:
        with safe_open(folder / CRITIC_FILE, "pt") as file:
            _CRITIC.require_version(folder / CRITIC_FILE, int(file.metadata()["format_version"]))
        critic = load_file(folder / CRITIC_FILE)
        if critic.keys() != _trained(trainer.value_model).keys():
            raise ConfigError(f"The critic in {folder} is not of this trainer's kind. Use the same model and adapter.")
        trainer.value_model.load_state_dict(critic, strict=False)
        if isinstance(trainer.policy_model, PeftModel):
            set_peft_model_state_dict(trainer.policy_model, load_peft_weights(str(folder), "cpu"))
        else:
            policy = trainer.policy_model
            policy.load_state_dict(type(policy).from_pretrained(folder, dtype=policy.dtype).state_dict())
    load_optimizer(trainer, folder)


class LateStart(TrainerCallback):
    """PPO's loop always counts from 0. Before any other callback looks, this moves its counters to the checkpoint's."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        self.trainer, self.folder = trainer, folder

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *other: Any, **kwargs: Any) -> None:
        saved = json.loads((self.folder / "trainer_state.json").read_bytes())
        for name in ("global_step", "episode", "epoch", "log_history"):
            setattr(state, name, saved[name])
        args.num_total_batches -= state.global_step
        self.trainer.dataloader.skip(state.global_step, then=lambda: load_random_state(self.trainer, self.folder))


def _trained(model: nn.Module) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
