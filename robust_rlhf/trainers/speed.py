"""Runs a step's batches packed, or grouped by length, or several as one, with the same loss and gradients."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pyarrow.compute as pc
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.modeling_outputs import SequenceClassifierOutput

from robust_rlhf.scoring.attention import BatchPlan, to_device
from robust_rlhf.scoring.batching import backbone_of, is_encoder, length_groups, longrope_thresholds, looks_ahead
from robust_rlhf.scoring.packing import Packing, say_once, why_packing_unsupported
from robust_rlhf.scoring.processes import all_gather
from robust_rlhf.trainers.augmenting import AugmentingCollator
from robust_rlhf.trainers.collator import PAIRS_KEY, PairCollator
from robust_rlhf.trainers.trl_private import DPOForward, TrlHooks, patch_attributes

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

        return patch_attributes(backbone, forward=in_groups)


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


def padded_pair_size(pairs: Any, max_length: int | None) -> int | None:
    """The tokens of the longest pair, padded, which stock TRL must find room for. None for a stream."""
    if not isinstance(pairs, Dataset) or not {"chosen_ids", "rejected_ids"} <= set(pairs.column_names):
        return None
    names = [name for name in ("prompt_ids", "chosen_ids", "rejected_ids") if name in pairs.column_names]
    lengths = {name: pc.list_value_length(pairs.with_format("arrow")[name][:]) for name in names}
    answers = pc.max_element_wise(lengths["chosen_ids"], lengths["rejected_ids"])
    longest = pc.max(pc.add(answers, lengths.get("prompt_ids", 0))).as_py()
    return 2 * min(longest, max_length or longest)


def groups_within(budget: int, plans: Sequence[BatchPlan | None], share: bool, answers: bool) -> list[range]:
    """Runs of neighbouring batches. Every process must call it, and gets the same: TRL gathers after each pass.

    Args:
        plans: None for a batch that must run alone.
        answers: the completions are padded again for the output layer, as in DPO.
    """

    def fits(group: Sequence[BatchPlan | None]) -> bool:
        known = [plan for plan in group if plan]
        # A pair's weight in the step depends on the size of its batch.
        if len(known) < len(group) or len({len(plan.lengths) for plan in known}) > 1:
            return False
        padded = sum(len(plan.lengths) for plan in known) * max(plan.answer_width for plan in known)
        return max(sum(len(plan.layout(share).sources) for plan in known), padded * answers) <= budget

    def furthest(start: int) -> int:
        return next((end for end in range(start + 1, len(plans)) if not fits(plans[start : end + 1])), len(plans))

    ends = [min(each) for each in zip(*all_gather([furthest(start) for start in range(len(plans))]), strict=True)]
    cuts = [0]
    while cuts[-1] < len(plans):
        cuts.append(ends[cuts[-1]])
    return [range(start, end) for start, end in pairwise(cuts)]


# The batches that run in this one's turn. The Trainer counts its turns, so each batch keeps one.
_GROUP_KEY = "robust_rlhf_group"


class PlannedSteps(TrlHooks):
    reads_answers_apart: ClassVar[bool] = False
    injector: AugmentingCollator | None

    @property
    def loss_is_a_mean_over_pairs(self) -> bool:
        """Only then does a batch of twice the size, counted twice, give the gradient of its two halves."""
        raise NotImplementedError

    def get_train_dataloader(self) -> Any:
        if isinstance(self.data_collator, PairCollator) and self.options.skip_padding:
            self.data_collator.shares = shares_prompts(self.model)
        return super().get_train_dataloader()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        # Whatever stands around our collator may have changed the batch since it was planned.
        if isinstance(self.data_collator, PairCollator) and all(PAIRS_KEY in batch for batch in batches):
            batches = list(map(_with_plan_noted, batches))
            for group in self._groups(batches):
                members = [batches[place] for place in group]
                for place in group if len(group) > 1 else ():
                    batches[place] = batches[place] | {_GROUP_KEY: members if place == group[-1] else []}
        return batches, items

    def training_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if (group := inputs.get(_GROUP_KEY)) == []:
            return torch.zeros((), device=self.args.device)
        if group:
            inputs = self.data_collator([row for batch in group for row in batch[PAIRS_KEY].tokenised])
            inputs = self._on_device(inputs | {PAIRS_KEY: replace(inputs[PAIRS_KEY], batches=len(group))})
        elif self.injector:
            inputs = self._on_device(self.injector.injected(self, inputs))
        return super().training_step(model, inputs, *args, **kwargs)

    @cached_property
    def _token_budget(self) -> int:
        asked = self.options.token_budget
        return (padded_pair_size(self.train_dataset, self.args.max_length) or 0) if asked is None else asked

    def _groups(self, batches: list[Batch]) -> list[range]:
        loader, shares = self.accelerator.gradient_state, self.data_collator.shares
        # accelerate fills the last batch with repeats, which are known by their place in it.
        uneven = self.accelerator.num_processes > 1 and loader.end_of_dataloader and loader.remainder > 0
        plain = self.loss_is_a_mean_over_pairs and type(self).training_step is PlannedSteps.training_step
        if len(batches) < 2 or shares is None or self.injector or uneven or not plain or not self._token_budget:
            return []
        # These models read a short batch with other frequencies once it has joined a long one.
        if longrope_thresholds(self.model.config):
            return []
        plans = [batch[PAIRS_KEY].plan if can_pack(self, batch) else None for batch in batches]
        return groups_within(self._token_budget, plans, shares, self.reads_answers_apart)

    def _on_device(self, batch: Batch) -> Batch:
        moved = send_to_device(batch, self.args.device, non_blocking=self.args.device.type == "cuda")
        return _with_plan_noted(moved) if isinstance(self.data_collator, PairCollator) else moved


def _with_plan_noted(batch: Batch) -> Batch:
    if (plan := batch[PAIRS_KEY].plan) and plan.ids.shape == batch["input_ids"].shape:
        plan.stand_for(batch)
    return batch
