"""What PPO needs beside the policy: safe padding, prompts as ids, a critic, and a way to resume."""

import copy
import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel, inject_adapter_in_model, load_peft_weights, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from robust_rlhf.errors import ConfigError, DataError, ModelError
from robust_rlhf.io.storage import Format
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.encoding import template_arguments
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.sharding import never_sharded
from robust_rlhf.trainers.trl_private import load_optimizer, load_random_state

logger = logging.getLogger(__name__)

ROW = "row_number"
# The byte 0xFF, which valid text never contains, as byte-level and byte-fallback vocabularies write it.
_IMPOSSIBLE_BYTES = ("<0xFF>", "\N{LATIN SMALL LETTER Y WITH DIAERESIS}")


class PromptBook:
    """PPO keeps only token ids. So each prompt travels with the number of its row, which the reward is given."""

    def __init__(self, policy: LanguageModel, response_length: int) -> None:
        self.policy, self.response_length = policy, response_length
        self.used_ids: set[int] = set()
        self.rows: list[dict[str, Any]] = []

    def tokenized(self, dataset: Dataset) -> Dataset:
        """Only `input_ids`, from that column or from `prompt`, and each row's place in `rows`."""
        if not {"prompt", "input_ids"} & set(dataset.column_names):
            raise DataError(f"PPO needs a column `prompt` or `input_ids`, and the columns are {dataset.column_names}.")
        if "prompt" not in dataset.column_names and self.policy.tokenizer.chat_template:
            logger.warning(
                "With only input_ids, the reward model reads each prompt as decoded text. Add a `prompt` column."
            )
        first, prompts = len(self.rows), []
        for row in dataset:
            policy = replace(self.policy, template_arguments=template_arguments(row))
            ids = row.pop("input_ids") if "input_ids" in row else policy.prompt_ids(row["prompt"], self.response_length)
            prompts.append([int(token) for token in ids])
            self.used_ids.update(prompts[-1])
            prompt = row.get("prompt") or self.policy.tokenizer.decode(ids, skip_special_tokens=True)
            self.rows.append(row | {"prompt": prompt})
        return Dataset.from_dict({"input_ids": prompts, ROW: range(first, len(self.rows))})


def collate_with_rows(collate: Any, examples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = collate([{"input_ids": example["input_ids"]} for example in examples])
    return {**batch, ROW: torch.tensor([example[ROW] for example in examples])}


def padding_safely(tokenizer: PreTrainedTokenizerBase, used_ids: set[int | None]) -> Any:
    """A copy that pads on the left, and not with EOS: PPO ignores pad tokens, so it would never learn to stop."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.padding_side = "left"
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        return tokenizer
    vocabulary, taken = tokenizer.get_vocab(), {tokenizer.eos_token_id, tokenizer.bos_token_id, *used_ids}
    special = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    spare = next((t for t in (*_IMPOSSIBLE_BYTES, *special) if t in vocabulary and vocabulary[t] not in taken), None)
    if spare is None:
        raise ModelError("PPO needs a pad token other than EOS. Add one to the tokenizer, and resize the embeddings.")
    tokenizer.pad_token = spare
    return tokenizer


def critic_from(policy: Any, peft_config: Any) -> Any:
    """The policy's backbone under a value head that starts at zero. With `peft_config`, it trains an adapter too."""
    source = copy.deepcopy(policy).merge_and_unload() if isinstance(policy, PeftModel) else policy
    config = copy.deepcopy(source.config)
    config.num_labels = 1
    with never_sharded():
        critic = AutoModelForSequenceClassification.from_config(config, dtype=source.dtype)
    setattr(critic, critic.base_model_prefix, copy.deepcopy(source.base_model))
    if peft_config is None:
        for weight in critic.parameters():
            weight.requires_grad_(weight.is_floating_point())
    else:
        adapter = copy.deepcopy(peft_config)
        adapter.task_type, adapter.modules_to_save = None, None
        if isinstance(adapter.target_modules, str) and adapter.target_modules != "all-linear":
            # A pattern is written for the policy, whose layers' names start with the backbone's.
            layers = [name for name, _ in critic.base_model.named_modules()]
            pattern, prefix = adapter.target_modules, source.base_model_prefix
            adapter.target_modules = {name for name in layers if re.fullmatch(pattern, f"{prefix}.{name}")} or pattern
        inject_adapter_in_model(adapter, critic.base_model)
    nn.init.zeros_(critic.score.weight)
    return critic


def as_reward_model(reward: Any, policy_tokenizer: Any) -> Reward:
    """From anything that `as_reward` takes, or the plain classifier that stock PPO takes."""
    if not isinstance(reward, nn.Module) or str(reward.name_or_path):
        return as_reward(reward)
    logger.warning(
        "The reward model is taken to share the policy's tokenizer. If not, pass RewardModel(model, tokenizer)."
    )
    return RewardModel(reward, policy_tokenizer)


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
