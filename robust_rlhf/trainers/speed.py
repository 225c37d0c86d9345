"""Runs a trainer's padded batches packed, or else in groups of similar length, with the same loss and gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.modeling_outputs import SequenceClassifierOutput

from robust_rlhf.scoring.architectures import backbone_of, is_encoder, looks_ahead
from robust_rlhf.scoring.batching import length_groups, longrope_thresholds
from robust_rlhf.scoring.layout import BatchPlan, to_device
from robust_rlhf.scoring.packability import say_once, why_packing_unsupported
from robust_rlhf.scoring.packing import Packing
from robust_rlhf.trainers.collator import PAIRS_KEY
from robust_rlhf.trainers.trl_private import DPOForward, standing_in

Batch = dict[str, Any]
_PLAIN = {"input_ids", "attention_mask", "use_cache", "completion_mask", "ref_chosen_logps", "ref_rejected_logps"}


def classify(trainer: Trainer, model: PreTrainedModel, inputs: Batch) -> Any:
    """`model(**inputs)` for a reward model: packed, or else in groups of similar length, or else as it is."""
    way = _way(trainer, trainer.model, inputs)
    if isinstance(way, Packing):
        with way.applied(trainer.model):
            return model(**inputs)
    if way is None:
        return model(**inputs)
    logits = [model(**part, use_cache=False).logits for _, part in way.parts()]
    return SequenceClassifierOutput(logits=way.in_order(logits))


@contextmanager
def completions_only(trainer: Trainer, model: PreTrainedModel, inputs: Batch) -> Iterator[tuple[DPOForward, Batch]]:
    """For DPO. Yields a stand-in for `model`, and the batch with its prompts cut off, which `model` still reads.

    The output layer and TRL's loss then work on the completions alone.
    """
    bare = trainer.accelerator.unwrap_model(model)
    if (way := _way(trainer, bare, inputs)) is None:
        yield DPOForward(model), inputs
        return
    plan, device = BatchPlan.of(inputs), inputs["input_ids"].device
    wanted = plan.answer_starts[:, None] + np.arange(plan.answer_width)
    positions = wanted.clip(max=plan.ids.shape[1] - 1)
    index = to_device(positions, device)
    cut = {
        "input_ids": inputs["input_ids"].gather(1, index),
        "completion_mask": inputs["completion_mask"].gather(1, index) * to_device(wanted == positions, device),
    }
    with way.applied(bare, positions=positions):
        yield DPOForward(model, backbone_of(bare)), inputs | cut


def can_pack(trainer: Trainer, batch: Batch) -> bool:
    inputs = {name: value for name, value in batch.items() if name not in (PAIRS_KEY, "margin")}
    return not _why_padded(trainer, inputs) and not why_packing_unsupported(trainer.model, inputs["input_ids"].shape[1])


def shares_prompts(model: PreTrainedModel) -> bool:
    """In training. With dropout, each side of a pair is due its own noise, so the prompt is not shared."""
    rates = (m.p if isinstance(m, nn.Dropout) else vars(m).get("dropout") for m in model.modules())
    drops = getattr(model.config.get_text_config(), "attention_dropout", 0) or any(
        isinstance(rate, float) and rate for rate in rates
    )
    return not (drops or is_encoder(model))


class _LengthGroups:
    """A batch as several passes, each with little padding."""

    def __init__(self, inputs: Batch) -> None:
        self._inputs, self._lengths = inputs, BatchPlan.of(inputs).lengths
        self._device = inputs["input_ids"].device
        self._groups = length_groups(self._lengths, on_gpu=self._device.type != "cpu")

    def parts(self) -> Iterator[tuple[list[int], Batch]]:
        for rows in self._groups:
            index, width = to_device(np.array(rows), self._device), self._lengths[rows[0]]
            yield rows, {name: self._inputs[name][index, :width] for name in ("input_ids", "attention_mask")}

    def in_order(self, results: list[Tensor]) -> Tensor:
        return torch.cat(results)[to_device(np.concatenate(self._groups).argsort(), results[0].device)]

    def applied(self, model: PreTrainedModel, *, positions: np.ndarray) -> AbstractContextManager[None]:
        """In the block, `model`'s head gets the states at `positions` of each row."""
        backbone = backbone_of(model)
        forward = backbone.forward

        def in_groups(*args: Any, **kwargs: Any) -> Any:
            found = []
            for rows, part in self.parts():
                outputs = forward(**kwargs | part)
                states = outputs.last_hidden_state
                index = to_device(positions[rows].clip(max=states.shape[1] - 1), states.device)
                found.append(states.take_along_dim(index[..., None], dim=1))
            outputs.last_hidden_state = self.in_order(found)
            return outputs

        return standing_in(backbone, forward=in_groups)


def _way(trainer: Trainer, model: PreTrainedModel, inputs: Batch) -> Packing | _LengthGroups | None:
    if not trainer.options.skip_padding:
        return None
    if not (reason := _why_padded(trainer, inputs)):
        if not (reason := why_packing_unsupported(model, inputs["input_ids"].shape[1])):
            return Packing(inputs, decoder=not is_encoder(model), share=not model.training or shares_prompts(model))
        if _can_group(trainer, model, inputs):
            say_once(f"Training on groups of similar length: {reason}.")
            return _LengthGroups(inputs)
    say_once(f"Training on padded batches: {reason}.")
    return None


def _can_group(trainer: Trainer, model: PreTrainedModel, inputs: Batch) -> bool:
    """Sharded weights need the same passes on every process, and DDP one pass of the whole model for each gradient."""
    is_dpo, accelerator = "completion_mask" in inputs, trainer.accelerator
    is_whole = accelerator.num_processes == 1 or (is_dpo and accelerator.distributed_type.startswith("MULTI_"))
    adds_tokens = any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())
    routes = getattr(model.config.get_text_config(), "output_router_logits", False)
    return is_whole and not (
        longrope_thresholds(model.config) or (is_dpo and (adds_tokens or routes or looks_ahead(model)))
    )


def _why_padded(trainer: Trainer, inputs: Batch) -> str | None:
    args, parallelism = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    if not inputs.keys() <= _PLAIN:
        return "the batch holds more than token ids"
    obstacles = {
        "torch_compile would compile each packed batch anew": args.torch_compile,
        "NEFTune's noise depends on the padded length": args.neftune_noise_alpha,
        "the router's auxiliary loss counts each copy of a token": getattr(trainer, "aux_loss_enabled", False),
        "one process drives several GPUs (use accelerate launch)": args.n_gpu > 1,
        "tensors or sequences are split over processes": parallelism and parallelism.non_data_parallel_size > 1,
        "the collator pads on the left": not BatchPlan.of(inputs).right_padded,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
