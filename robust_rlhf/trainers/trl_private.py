"""Every use of a private name of TRL, accelerate or the `transformers` Trainer. Tested on two releases of TRL.

`transformers` saves Gemma 3 and many mixtures of experts in the layout in which they were published. Its Trainer reads
a checkpoint by the model's own names, so on a resume or for the best model it would leave those weights as they are.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers import trainer as trainer_module
from trl.trainer import utils as trl_utils

from robust_rlhf.errors import ConfigError

if TYPE_CHECKING:
    from transformers import Trainer as _AnyTrainer
else:
    _AnyTrainer = object


def load_if_renamed(trainer: Trainer, checkpoint: str) -> bool:
    """Whether the checkpoint was of that kind, and has been loaded. DeepSpeed and FSDP keep files of their own."""
    model = trainer.model
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or not isinstance(model, PreTrainedModel):
        return False
    if _stored_names(Path(checkpoint)) <= model.state_dict().keys():
        return False
    with torch.random.fork_rng(devices=[]):
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=model.dtype).state_dict())
    return True


def _stored_names(folder: Path) -> set[str]:
    names: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


# By the class that defines them. Most we override or stand in for, so under another name they would fail in silence.
PRIVATE_METHODS = {
    "Trainer": (
        "_finalize_training _get_collator_with_removed_columns _get_output_dir _load_best_model _load_from_checkpoint "
        "_load_optimizer_and_scheduler _load_rng_state _push_from_checkpoint _remove_unused_columns _run_epoch _save "
        "_save_checkpoint _set_signature_columns_if_needed"
    ).split(),
    **{name: ["_prepare_dataset"] for name in ("RewardTrainer", "DPOTrainer")},
    **{name: ["_calculate_rewards"] for name in ("GRPOTrainer", "RLOOTrainer")},
}

# A mixin's base is whichever TRL trainer it stands before.

Hook = Callable[..., None]

patch_attributes = patch.multiple
"""For the length of a block, an object has these attributes. One that it lacks is an error."""


def _require_private_methods(trainer: Trainer) -> None:
    for kind in type(trainer).__mro__:
        if gone := [name for name in PRIVATE_METHODS.get(kind.__name__, ()) if not hasattr(kind, name)]:
            raise ConfigError(
                f"The installed {kind.__name__} has no {gone[0]}, which robust-rlhf builds on. Upgrade robust-rlhf, or "
                f"install an earlier {kind.__module__.partition('.')[0]}."
            )


class TrlHooks(_AnyTrainer):
    """Gives public names to the private hooks of our pair trainers, which define `prepare_pairs`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _require_private_methods(self)
        super().__init__(*args, **kwargs)

    def stock_prepare(self, pairs: Any, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments, name: str) -> Any:
        return super()._prepare_dataset(pairs, tokenizer, args, name)

    def stock_columns(self) -> list[str]:
        """The columns that the stock trainer would let through to its collator."""
        self._set_signature_columns_if_needed()
        return list(self._signature_columns)

    def take_batch_metrics(self) -> dict[str, float]:
        """Take back what TRL has just noted of a batch. Its running count of tokens stays."""
        noted = self._metrics["train" if self.model.training else "eval"]
        return {name: noted.pop(name)[-1] for name in list(noted) if name != "num_tokens"}

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: TrainingArguments, dataset_name: str) -> Any:
        return self.prepare_pairs(dataset, processing_class, args, dataset_name)

    # Our collator strips the columns instead, after it has read ours.
    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator


def best_step(trainer: Trainer) -> int | None:
    """The step of the checkpoint that `load_best_model_at_end` keeps. `state.best_global_step` may have none."""
    checkpoint = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    return int(Path(checkpoint).name.rpartition("-")[2]) if checkpoint else None


def stock_preparation(trainer: Trainer) -> Callable[..., Any]:
    """How a stock trainer turns a dataset into token ids."""
    return trainer._prepare_dataset


def load_as_trl_does(name: str, auto_class: Any, **options: Any) -> Any:
    """With TRL's defaults for precision and device. With no `auto_class`, of the class that the config names."""
    return trl_utils.create_model_from_path(name, auto_class, **options)


def forget_precision() -> None:
    """accelerate keeps one precision for a process, and refuses a later trainer that wants another."""
    AcceleratorState._reset_state()


class PrivateMethods:
    """A trainer's private methods for saving and loading, under public names, and the patches on them."""

    def __init__(self, trainer: Trainer) -> None:
        _require_private_methods(trainer)
        self._trainer, self._save_checkpoint, self.save_files = trainer, trainer._save_checkpoint, trainer._save
        self.push, self.run_folder = trainer._push_from_checkpoint, trainer._get_output_dir

    def patch(self, save_checkpoint: Hook, save_files: Hook, before_loading_best_model: Hook, scored: Hook) -> None:
        """`scored` is shown this process's training rollouts in GRPO or RLOO, with their rows and their scores."""
        trainer = self._trainer
        load, load_best, finalize = trainer._load_from_checkpoint, trainer._load_best_model, trainer._finalize_training

        def load_checkpoint(checkpoint: str, *args: Any, **kwargs: Any) -> None:
            if not load_if_renamed(trainer, checkpoint):
                load(checkpoint, *args, **kwargs)

        def load_best_then_finalize(*args: Any, **kwargs: Any) -> Any:
            """The Trainer writes its last log before it loads the best model. Ours measures the model that is kept."""
            if best_step(trainer) is not None:
                before_loading_best_model()
                if not load_if_renamed(trainer, trainer.state.best_model_checkpoint):
                    load_best()
            with patch_attributes(trainer, _load_best_model=lambda: None):
                return finalize(*args, **kwargs)

        def calculate_and_show(rows: Any, prompts: Any, answers: Any, ids: Any, *args: Any, **kwargs: Any) -> Tensor:
            scores = calculate(rows, prompts, answers, ids, *args, **kwargs)
            if trainer.model.training:
                scored(rows, prompts, answers, ids, scores.split(len(prompts))[trainer.accelerator.process_index])
            return scores

        trainer._save_checkpoint, trainer._save = save_checkpoint, save_files
        trainer._load_from_checkpoint, trainer._finalize_training = load_checkpoint, load_best_then_finalize
        if hasattr(trainer, "_calculate_rewards"):
            calculate, trainer._calculate_rewards = trainer._calculate_rewards, calculate_and_show

    def save_checkpoint_in(self, folder: Path, model: nn.Module, trial: Any) -> None:
        """In `folder` there are no older checkpoints to delete. Nothing is pushed."""
        with patch_attributes(
            self._trainer, _get_output_dir=lambda trial: str(folder), _push_from_checkpoint=lambda checkpoint: None
        ):
            self._save_checkpoint(model, trial)

    def taking_no_steps(self) -> AbstractContextManager[Any]:
        """In the block, `train` loads its checkpoint and goes straight to its ending."""
        trainer = self._trainer
        return patch_attributes(trainer, _run_epoch=lambda **_: setattr(trainer.control, "should_training_stop", True))


def uploading_only(patterns: list[str]) -> AbstractContextManager[Any]:
    """In the block, the Trainer uploads only the files that match `patterns`. It has no option for that."""
    api = copy.copy(trainer_module.hf_api())
    api.upload_folder = partial(api.upload_folder, allow_patterns=patterns)
    return patch_attributes(trainer_module, hf_api=lambda: api)


def complete_ppo(trainer: Trainer) -> None:
    """PPO's constructor leaves out the Trainer's, and with it what saving on many processes and loading read."""
    for name in ("is_fsdp_xla_v1_enabled", "is_distributed_loading_by_transformers"):
        if not hasattr(trainer, name):
            setattr(trainer, name, False)


def load_optimizer(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_optimizer_and_scheduler(str(checkpoint))


def load_random_state(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_rng_state(str(checkpoint))


class DPOForward:
    """Stands in for the model in TRL's DPO loss, and keeps the output, from which TRL gives no per-pair values.

    TRL 1.12 reads logits. Later releases patch the model with a fused head that returns log-probabilities. On a
    CPU that head works through every position. Given the model's `backbone`, it gets only those with a label.
    """

    def __init__(self, model: nn.Module, backbone: Any = None) -> None:
        self.model, self.backbone = model, backbone
        self.outputs: Any = None

    def __call__(self, **inputs: Any) -> Any:
        compact = self.backbone is not None and inputs.get("fused_lm_head") and inputs["labels"].device.type == "cpu"
        outputs = self._on_labels_only(**inputs) if compact else self.model(**inputs)
        # With `return_outputs`, newer TRL makes a second pass, for the logits alone.
        self.outputs = outputs if self.outputs is None else self.outputs
        return outputs

    def run(self, inputs: dict[str, Any]) -> None:
        arguments = {k: v for k, v in inputs.items() if k != "completion_mask" and not k.startswith("ref_")}
        if hasattr(trl_utils, "add_fused_lm_head"):
            labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
            arguments |= {"labels": labels, "fused_lm_head": True}
        self(**arguments, use_cache=False)

    def token_log_probabilities(self, inputs: dict[str, Any]) -> Tensor:
        """Of each token after the first, shape [rows, length - 1]."""
        labels = inputs["input_ids"][:, 1:]
        if getattr(self.outputs, "log_probs", None) is not None:
            return self.outputs.log_probs[:, -labels.shape[1] :]
        return trl_utils.selective_log_softmax(self.outputs.logits[:, :-1], labels)

    def _on_labels_only(self, labels: Tensor, **inputs: Any) -> Any:
        """The head is shown one row of labelled positions, and its results go back to their places."""
        labelled = labels[:, 1:] != -100
        if not labelled.any():
            return self.model(**inputs, labels=labels)

        def select(module: Any, arguments: Any, outputs: Any) -> Any:
            # The head drops the last state and the first label, so each gets a spare.
            states = outputs.last_hidden_state
            outputs.last_hidden_state = torch.cat([states[:, :-1][labelled], states[0, :1]])[None]
            return outputs

        with self.backbone.register_forward_hook(select):
            outputs = self.model(**inputs, labels=torch.cat([labels[0, :1], labels[:, 1:][labelled]])[None])
        for name, value in list(outputs.items()):
            if isinstance(value, Tensor) and value.ndim == 2:
                outputs[name] = value.new_zeros(labelled.shape).masked_scatter(labelled, value)
        return outputs


def dpo_hides_its_forward(trainer: Trainer) -> bool:
    return trainer.args.use_liger_kernel and hasattr(trainer, "_compute_loss_liger")


def ignore_bias_buffers(model: PreTrainedModel) -> None:
    """TRL's flag of this name: DDP cannot broadcast boolean buffers."""
    model._ddp_params_and_buffers_to_ignore = [
        name for name, buffer in model.named_buffers() if buffer.dtype == torch.bool
    ]
