"""`Repair`: one way to mend a reward model, which `run` tries as an arm."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from datasets import Dataset

from robust_rlhf.memorization.remedies import Remedy
from robust_rlhf.scoring.reward import Reward

if TYPE_CHECKING:
    from robust_rlhf.pipeline.repairs.context import RepairContext


@dataclass(frozen=True)
class Candidate:
    """An arm as it is being built.

    Attributes:
        pairs: the pairs to train on.
        config: options of `RobustRewardConfig` that differ from the baseline's.
        reward: the trained reward. It is None for a repair that needs "training", which comes before it.
        steps: what has been done, in words, for the report.
        remedies: what has been done to the pairs, for the model card.
        from_baseline: training starts from the baseline's weights, and not from the base model's.
    """

    pairs: Dataset
    config: Mapping[str, Any] = field(default_factory=dict)
    reward: Reward | None = None
    steps: tuple[str, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    from_baseline: bool = False

    def after(self, step: str, **changes: Any) -> "Candidate":
        """This candidate with new `pairs` or a new `reward`, or with more `config`. `step` says what was done."""
        config = {**self.config, **changes.pop("config", {})}
        return replace(self, steps=(*self.steps, step), config=config, **changes)


@dataclass(frozen=True)
class Plan:
    """What is known of a run before anything is trained. `text_tokens` is the mean length of a text."""

    pairs: Dataset
    options: Any
    text_tokens: float
    seed: int
    batch_size: int = 8


@dataclass(frozen=True)
class Cost:
    """What a repair takes beyond training an arm, for `--dry_run`. `added_pairs` is a share of the training pairs."""

    added_pairs: float = 0.0
    tokens_read: float = 0.0
    note: str = ""


class Repair:
    """A way to change a reward model's training or its scores, which `run` tries as one arm.

    Subclass it and define `apply`, and then name it in `--repairs module:Name`.

    Attributes:
        name: the arm's name. The default is the name of the class.
        needs: "training" if it changes the pairs or the config. Otherwise it changes the trained reward, and needs its
            "scores" alone, or its hidden "states" too.
        order: a combined arm applies the repairs that need training, and then the others, each by this number.
        is_audited: whether an arm that has it is always audited, and not only when it is recommended.
        yields_to: a repair that, if it is named, leaves it nothing to do in a combined arm.
        trains_alone: it replaces the whole training, so it cannot share an arm with another repair that trains.

    Examples:
        ```python
        class SmallerSteps(Repair):
            def apply(self, candidate, context):
                return candidate.after("lowered the learning rate", config={"learning_rate": 1e-5})
        ```
    """

    name = "repair"
    needs: Literal["training", "scores", "states"] = "training"
    order = 15
    is_audited = False
    yields_to: str | None = None
    trains_alone = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def apply(self, candidate: Candidate, context: "RepairContext") -> Candidate:
        """Return `candidate.after(...)`. A `DataError` says why the repair cannot be run here, and skips the arm."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, candidate, context).")

    def cost(self, plan: Plan) -> Cost:
        return Cost()
