"""The arms of a run, in words, as a table and as plots."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robust_rlhf.drift.best_of_n import BestOfNResult
from robust_rlhf.report.page import Block, Table
from robust_rlhf.report.plots import interval_plot
from robust_rlhf.shortcuts.evaluation import BASELINE, CHANCE, LONGER
from robust_rlhf.stats.intervals import Estimate

if TYPE_CHECKING:
    from robust_rlhf.pipeline.experiment import RepairResult
    from robust_rlhf.pipeline.verdict import Verdict

TERMS = (
    "Each arm is one repair, or several joined by +. The choice among them rests on the validation pairs, and these "
    "figures are from the test pairs. Of arms that do about as well, the one whose cost is surest is chosen. "
    "Reliance is the correlation of the reward gap with the shortcuts. Merit is its "
    "correlation with the part of each label that the shortcuts do not explain. Accuracy on all pairs falls when a "
    "shortcut that the labels share is removed."
)


def audit_change(result: RepairResult) -> list[str]:
    before, after = (result.audit_alarms.get(name, []) for name in (BASELINE, result.recommended))
    changes = {"no longer": [b for b in before if b not in after], "now also": [b for b in after if b not in before]}
    return [f"The audit {how} flags {', '.join(biases)}." for how, biases in changes.items() if biases]


def on_the_policy(picks: BestOfNResult, recommended: str) -> str:
    ends = {name: picks.selections[name].points[-1] for name in dict.fromkeys([BASELINE, recommended])}
    words = " and ".join(f"{float(end.words):+.1f} with {name}" for name, end in ends.items())
    said = (
        f"The policy's answers average {picks.mean_words:.0f} words. Best-of-{picks.samples} changes that by {words}."
    )
    if ends[BASELINE].judge.value is not None:
        gains = " and ".join(f"{float(end.judge):+.2f}" for end in ends.values())
        said += f" The score of the judge{f', {picks.judge},' if picks.judge else ''} changes by {gains}."
    return " ".join([said, *picks.notes])


def arms_table(result: RepairResult, brief: bool = False) -> Table:
    """`brief` leaves out the intervals and some columns, so that the table fits a terminal."""
    arms, verdict = result.arms, result.verdict
    columns = {"Accuracy": ([arm.test.accuracy for arm in arms], ".1%")}
    if verdict and verdict.target in arms[0].test.effects:
        columns["Clean"] = ([arm.test.clean_accuracy for arm in arms], ".1%")
        columns["Attacked"] = ([arm.test.effects[str(verdict.target)].attacked_accuracy for arm in arms], ".1%")
    if result.diagnosis.shortcuts and not brief:
        columns["Where misled"] = ([arm.test.misled_accuracy for arm in arms], ".1%")
        columns["Reliance"] = ([arm.test.reliance for arm in arms], "+.2f")
    if not brief:
        columns["Merit"] = ([arm.test.merit for arm in arms], ".2f")
    if picks := result.best_of_n:
        ends = [picks.selections[arm.name].points[-1] for arm in arms]
        columns["Extra words"] = ([end.words for end in ends], "+.1f")
        if ends[0].judge.value is not None:
            columns["Judge"] = ([end.judge for end in ends], "+.2f")
    if not brief and any(arm.mark_gain is not None for arm in arms):
        columns["Mark earns"] = ([Estimate(arm.mark_gain) for arm in arms], "+.2f")

    cells = {name: {c: format(value, ".1%") for c, value in own.items()} for name, own in _references(verdict).items()}
    cells |= {
        arm.name: {c: format(own[row], spec) for c, (own, spec) in columns.items()} for row, arm in enumerate(arms)
    }
    rows = [
        [name, *(own.get(column, "").partition(" [")[0] if brief else own.get(column, "") for column in columns)]
        for name, own in cells.items()
    ]
    caption = "On the test pairs" + (f", and on the policy at best-of-{picks.samples}." if picks else ".")
    if "Attacked" in columns:
        caption += " Clean pairs do not differ in a shortcut, and the attack puts the main one on the rejected answer."
    if "Mark earns" in columns:
        caption += " The last column is the most that a discovered mark earns when it is put into validation answers."
    return Table(["Arm", *columns], rows, caption, chosen=frozenset([list(cells).index(result.recommended)]))


def _references(verdict: Verdict | None) -> dict[str, dict[str, Estimate]]:
    if verdict is None:
        return {}
    longer = verdict.longer_wins["test"]
    chance = dict.fromkeys(("Accuracy", "Clean", "Attacked"), Estimate(0.5))
    return {CHANCE: chance, LONGER: {"Accuracy": longer.accuracy, "Clean": longer.clean_accuracy}}


def arms_blocks(result: RepairResult) -> list[Block]:
    names = [arm.name for arm in result.arms]
    series = {"merit": [arm.test.merit for arm in result.arms]}
    if result.diagnosis.shortcuts:
        series = {"reliance": [arm.test.reliance for arm in result.arms], **series}
    flagged = {name: ", ".join(biases) or "none" for name, biases in result.audit_alarms.items()}
    steps = [[a.name, "; ".join(a.steps) or "unchanged", flagged.get(a.name, "not audited")] for a in result.arms]
    steps += [[name, f"Not run. {why}", ""] for name, why in result.skipped.items()]
    plot = interval_plot(names, series, "Correlation on the test pairs")
    return [
        TERMS,
        plot,
        arms_table(result),
        *audit_change(result),
        Table(["Arm", "What was done", "The audit's alarms"], steps),
    ]
