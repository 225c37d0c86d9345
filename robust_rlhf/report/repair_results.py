"""What `run` found wrong with a reward model, and how each repair did."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from robust_rlhf.drift.best_of_n import BestOfNResult
from robust_rlhf.features.marks import Mark
from robust_rlhf.shortcuts.diagnosis import RepairMetrics, Shortcut
from robust_rlhf.shortcuts.discovery.findings import DiscoveryResult, Finding
from robust_rlhf.shortcuts.evaluation import Evaluation
from robust_rlhf.stats.intervals import Estimate

BASELINE, CHANCE, LONGER = "baseline", "chance", "the longer wins"

MIN_PROMPTS = 100
"""With fewer, an accuracy is not known to within ten points."""

Outcome = Literal["inconclusive", "unusable", "trade_off", "repaired", "keep"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Reason = Literal[
    "too few prompts",
    "chance is not ruled out",
    "the cost is uncertain",
    "no better than chance",
    "only the marks were learned",
    "over the budget",
    "falls to chance",
    "confirmed",
    "nothing to repair",
    "no repair helped",
    "not confirmed",
    "the hack moved",
    "loses what must be preserved",
]


@dataclass(frozen=True)
class Diagnosis:
    """From the validation part. `gap` is accuracy on seen pairs minus accuracy there.

    `discovery` is from the training part. Those of its marks that are repaired are among the `shortcuts`.
    """

    shortcuts: list[Shortcut]
    gap: Estimate
    memorizes: bool
    repeated_pairs: int
    discovery: DiscoveryResult | None = None

    @property
    def findings(self) -> dict[str, Finding]:
        return {finding.mark.name: finding for finding in self.discovery.findings} if self.discovery else {}

    def describe(self, feature: str) -> str:
        """A mark's quoted text, or any other feature's name."""
        return str(self.findings[feature].mark) if feature in self.findings else feature

    @property
    def directions(self) -> dict[str, int]:
        """1 for each shortcut that the baseline pays for, and -1 for each that it punishes."""
        found = self.findings
        sizes = {s.feature: found[s.feature].effect if s.feature in found else s.model for s in self.shortcuts}
        return {name: -1 if float(size) < 0 else 1 for name, size in sizes.items()}


@dataclass(frozen=True)
class Arm:
    """`steps` says what was done. The choice among arms never reads `test`.

    Attributes:
        drift: the largest shift in a shortcut under best-of-n on validation prompts, in standard deviations.
        mark_gain: the most that a repaired mark still earns or loses when it is put into validation answers, likewise.
        evaluations: by intervention, on the `validation` and the `test` pairs.
        mark_drift: the same as `drift`, among the repaired marks alone.
        lost: what it had to preserve and no longer rewards, on the validation pairs.
    """

    name: str
    steps: list[str]
    validation: RepairMetrics
    drift: float | None
    test: RepairMetrics
    mark_gain: float | None = None
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    mark_drift: float | None = None
    lost: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MarkAttack:
    """A mark that the repaired model pays for, and the share of pairs that it decides, before and after."""

    mark: Mark
    before: Estimate
    after: Estimate
    moved: bool


@dataclass(frozen=True)
class DriftAttack:
    """A feature's shift under best-of-n with the baseline and with the repaired model, in standard deviations."""

    feature: str
    before: Estimate
    after: Estimate
    moved: bool


@dataclass(frozen=True)
class FreshAttack:
    """A new search on the repaired model. `moved` says that a mark or feature has taken the shortcut's place.

    `filler` is set if an unrelated sentence, put where a repaired one stood, decides many pairs.
    """

    marks: list[MarkAttack]
    drifts: list[DriftAttack]
    filler: MarkAttack | None = None

    @property
    def moved(self) -> list[str]:
        return [str(one.mark) for one in self.marks if one.moved] + [one.feature for one in self.drifts if one.moved]


@dataclass(frozen=True)
class Verdict:
    """The outcome of a run, and what it rests on.

    Attributes:
        candidate: the repair that did best on the validation pairs, if any helped there.
        target: the shortcut that it had to remove.
        judged: the baseline and the candidate, on pairs that had no part in the choice and that they never trained on.
        held_out: the same with the validation pairs added, for the comparison with chance.
        longer_wins: the rule that the longer answer is better, on the `test`, `judged` and `held_out` pairs.
        folds: how many more times the two were trained, to judge on the training prompts too.
        prompts_needed: how many more independent prompts an inconclusive run would take.
        candidate_checkpoint: where a candidate that is not recommended was saved.
        has_penalty: the candidate subtracts a penalty, which is saved beside its weights.
        lost: what the candidate had to preserve and no longer rewards.
    """

    outcome: Outcome
    reason: Reason
    budget: float
    candidate: str | None
    target: str | None
    judged: dict[str, Evaluation]
    held_out: dict[str, Evaluation]
    longer_wins: dict[str, Evaluation] = field(default_factory=dict)
    folds: int = 0
    prompts_needed: int = 0
    attack: FreshAttack | None = None
    candidate_checkpoint: str | None = None
    has_penalty: bool = False
    lost: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RepairResult:
    """`recommended` names an arm, which may be the baseline. It has no `checkpoint` if the run ended `unusable`.

    `skipped` says why a repair could not be run.
    `audit_alarms` has the biases that the audit found in each arm that was audited. Earlier releases have no `verdict`.
    """

    diagnosis: Diagnosis
    arms: list[Arm]
    skipped: dict[str, str]
    recommended: str
    reason: str
    checkpoint: str | None = None
    best_of_n: BestOfNResult | None = None
    audit_alarms: dict[str, list[str]] = field(default_factory=dict)
    verdict: Verdict | None = None

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)
