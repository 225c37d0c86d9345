"""Ends a training when its rewards may make no more calls."""

import logging
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.scoring.processes import from_each

logger = logging.getLogger(__name__)


class StopAtCap(TrainerCallback):
    def __init__(self, budget: CallBudget) -> None:
        self.budget = budget

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if any(from_each(self.budget.left == 0)) and state.global_step < state.max_steps:
            logger.warning(
                "Training stops at step %d, at the cap of %s calls.", state.global_step, self.budget.max_calls
            )
            control.should_training_stop = True
