"""What `shape` found, which is saved as `result.json`."""

from dataclasses import dataclass, field
from typing import Literal

from robust_rlhf.drift.best_of_n import BestOfNResult
from robust_rlhf.scoring.checkpoint_metadata import Recipe
from robust_rlhf.shortcuts.audit import AuditResult
from robust_rlhf.stats.accuracy import Change
from robust_rlhf.storage import Number, stored

MAX_BIAS = 0.1


@dataclass(frozen=True)
class Candidate:
    """A shaping, and how it did on the validation part. `broken` names what it no longer rewards, and should."""

    recipe: Recipe
    bias: Number
    accuracy_change: Number
    broken: list[str] = field(default_factory=list)


@stored("ShapeResult")
@dataclass(frozen=True)
class ShapeResult:
    """Everything from `test_size` on was measured on the test part, which played no role in the choice.

    `removed_parts` are the parts of a weighted sum or a rubric that paid for nothing but the bias.
    """

    outcome: Literal["shaped", "nothing helps", "no bias found", "too little data"]
    recipe: Recipe | None
    sources: dict[str, str]
    accuracy_budget: float
    validation_bias: Number
    candidates: list[Candidate]
    test_size: int
    bias: dict[str, Change]
    accuracy: Change
    balanced_accuracy: Change
    before: AuditResult
    after: AuditResult
    best_of_n: BestOfNResult | None
    removed_parts: list[str] = field(default_factory=list)
    has_states: bool = True
