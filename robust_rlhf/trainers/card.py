"""The reward model's card, written whenever the model is saved."""


class CardWriter:
    """A mixin that stands before `RewardTrainer`."""
