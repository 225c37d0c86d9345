"""The part of our pair trainers that plans an optimizer step's batches on the host."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from accelerate.utils import send_to_device
from torch import nn

from robust_rlhf.scoring.batching import longrope_thresholds
from robust_rlhf.trainers.augmenting import AugmentingCollator
from robust_rlhf.trainers.collator import PAIRS_KEY, PairCollator
from robust_rlhf.trainers.regrouping import groups_within, padded_pair_size
from robust_rlhf.trainers.speed import Batch, can_pack, shares_prompts
from robust_rlhf.trainers.trl_private import TrlHooks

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
