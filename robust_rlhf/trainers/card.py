"""The reward model's card, written whenever the model is saved."""

from typing import TYPE_CHECKING, Any

from robust_rlhf.trainers.stopping import MemorizationStop

if TYPE_CHECKING:
    from transformers import Trainer as _AnyTrainer
else:
    _AnyTrainer = object


class CardWriter(_AnyTrainer):
    """A mixin that stands before `RewardTrainer`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        stops = [c for c in self.callback_handler.callbacks if isinstance(c, MemorizationStop)]
        if self.options.stop_on_memorization and not stops:
            MemorizationStop().attach(self)
