"""Trainers from TRL's own flag classes, as `trl reward` and its siblings build them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import wandb
from datasets import Dataset
from peft import PeftModel
from transformers import Trainer, TrainingArguments, set_seed
from trl import (
    DatasetMixtureConfig,
    GRPOConfig,
    GRPOTrainer,
    ModelConfig,
    ScriptArguments,
    get_dataset,
    get_peft_config,
    get_quantization_config,
)

from robust_rlhf.errors import ConfigError, TrainingError
from robust_rlhf.scoring.loading import load_config, load_policy
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.trainers.arguments import completed, say_adapter_goes_on
from robust_rlhf.trainers.augmenting import AugmentingCollator, parse_sources
from robust_rlhf.trainers.dpo import RobustDPOTrainer
from robust_rlhf.trainers.hooks import hooks_of
from robust_rlhf.trainers.ppo.setup import critic_from
from robust_rlhf.trainers.reward import RobustRewardTrainer
from robust_rlhf.trainers.summary import TrainingResult, training_result
from robust_rlhf.trainers.trl_private import forget_precision, ignore_bias_buffers

__all__ = [
    "DatasetMixtureConfig",
    "GRPOConfig",
    "ModelConfig",
    "ScriptArguments",
    "get_dataset",
    "get_quantization_config",
    "ignore_bias_buffers",
]


def defaults_for(command: str) -> dict[str, Any]:
    """Where our commands' defaults differ from TRL's."""
    # Without a stop token, PPO scores and trains on whatever follows the end of the answer.
    defaults: dict[str, Any] = {"stop_token": "eos"} if command == "ppo" else {}
    if not torch.accelerator.is_available():
        # bf16 and recomputed activations are for GPUs. On a CPU they fail, or only cost time.
        defaults |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "activation_checkpointing": False}
    return defaults


def start_new_tracker_run() -> None:
    """Each trainer counts its steps from 0, so it needs a W&B run of its own."""
    if wandb.run is not None:
        wandb.finish()


def reward_trainer(
    model: ModelConfig, args: TrainingArguments, train: Dataset, held_out: Dataset | None, unseen: Any = None
) -> RobustRewardTrainer:
    """`unseen` are test pairs, whose conversations `args.augment` must not bring in."""
    # The flag's default is for language models, and would leave the reward head out of the adapter.
    model = copy.copy(model)
    model.lora_task_type = "SEQ_CLS"
    collator = None
    if unseen is not None and args.augment:
        collator, args = AugmentingCollator(*parse_sources(args.augment), held_out=unseen), copy.copy(args)
        args.augment = None
    return RobustRewardTrainer(
        **_by_name(model, args), data_collator=collator, train_dataset=train, eval_dataset=held_out
    )


def dpo_trainer(
    model: ModelConfig, args: TrainingArguments, train: Dataset, held_out: Dataset | None
) -> RobustDPOTrainer:
    return RobustDPOTrainer(**_by_name(model, args), train_dataset=train, eval_dataset=held_out)


def grpo_trainer(
    model: ModelConfig, args: TrainingArguments, rewards: Sequence[Any], train: Dataset, held_out: Dataset | None
) -> Any:
    given = completed(_by_name(model, args), GRPOConfig, padding_side="left", truncation_side="left")
    return GRPOTrainer(**given, reward_funcs=list(rewards), train_dataset=train, eval_dataset=held_out)


def ppo_trainer(
    model: ModelConfig, args: TrainingArguments, reward: Reward, train: Dataset, held_out: Dataset | None
) -> Any:
    from robust_rlhf.trainers.ppo.trainer import RobustPPOTrainer

    set_seed(args.seed)
    options = _loading_options(model, args) | {"quantization_config": get_quantization_config(model)}
    policy, tokenizer = load_policy(
        _name(model), **{name: value for name, value in options.items() if value is not None}
    )
    if args.stop_token_id is not None:
        # It takes the place of our default, and TRL refuses to have both.
        args = copy.copy(args)
        args.stop_token = None
    peft_config, reference, critic = get_peft_config(model), None, None
    if isinstance(policy, PeftModel) and peft_config is None:
        policy = policy.merge_and_unload().requires_grad_(True)
    elif isinstance(policy, PeftModel):
        # A new adapter over merged weights would be saved without them. PPO's own reference would be the bare base.
        say_adapter_goes_on(_name(model), with_peft_config=True)
        reference, peft_config = copy.deepcopy(policy).merge_and_unload().requires_grad_(False), None
        policy.active_peft_config.inference_mode = False
        policy.set_adapter(policy.active_adapter)
        critic = critic_from(policy, policy.active_peft_config)
    return RobustPPOTrainer(
        args, tokenizer, policy, reference, reward, train, critic, eval_dataset=held_out, peft_config=peft_config
    )


def train_and_save(trainer: Trainer) -> TrainingResult:
    """It prints no summary, which is the caller's to show once the model is saved."""
    args, checkpoints, trainer.prints_summary = trainer.args, hooks_of(trainer).checkpoints, False
    trainer.train(args.resume_from_checkpoint)
    if checkpoint := checkpoints.interrupted_at:
        raise TrainingError(f"SIGTERM stopped training, at {checkpoint}. Go on with --resume_from_checkpoint last.")
    trainer.save_model(args.output_dir)
    return training_result(trainer)


def _name(model: ModelConfig) -> str:
    if not model.model_name_or_path:
        raise ConfigError("Name a model with --model_name_or_path.")
    return model.model_name_or_path


def _loading_options(model: ModelConfig, args: TrainingArguments) -> dict[str, Any]:
    trusted = getattr(args, "trust_remote_code", False) or getattr(model, "trust_remote_code", False)
    return {
        "revision": model.model_revision,
        "trust_remote_code": trusted,
        "attn_implementation": model.attn_implementation,
        "dtype": model.dtype,
    }


def _by_name(model: ModelConfig, args: TrainingArguments) -> dict[str, Any]:
    args = copy.copy(args)
    args.model_init_kwargs = _loading_options(model, args) | (args.model_init_kwargs or {})
    # A wrong name fails here, with a short message.
    load_config(_name(model), model.model_revision, args.model_init_kwargs["trust_remote_code"])
    forget_precision()
    set_seed(args.seed)
    return {
        "model": _name(model),
        "args": args,
        "quantization_config": get_quantization_config(model),
        "peft_config": get_peft_config(model),
    }
