"""What a run's verdict rests on: the repair on pairs that had no part in the choice, and the fresh attack on it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robust_rlhf.report.page import Block, Section, Table
from robust_rlhf.shortcuts.evaluation import BASELINE, CHANCE, LONGER

if TYPE_CHECKING:
    from robust_rlhf.pipeline.experiment import RepairResult
    from robust_rlhf.pipeline.verdict import FreshAttack, Verdict

_TERMS = (
    "A mark is a phrase or symbol that the search found. Clean pairs do not differ in any shortcut; for one such as "
    "length, they are the third that differ least. An attack puts the shortcut on the rejected answer. The cost "
    "counts a near-tie as part of a win, so it is steadier than the difference of two accuracies."
)


def evidence_sections(repairs: RepairResult, verdict: Verdict) -> list[Section]:
    baseline, longer = verdict.judged[BASELINE], verdict.longer_wins["judged"]
    where = "the test pairs"
    if verdict.folds:
        where += f" and {verdict.folds} folds of the training pairs, each scored by models that were trained without it"
    rows = [[CHANCE, *["50.0%"] * 3, ""]] + [
        [
            name,
            *(f"{accuracy:.1%}" for accuracy in (own.accuracy, own.unmarked_accuracy, own.clean_accuracy)),
            f"{own.cost:+.1%}" if name == verdict.candidate else "",
        ]
        for name, own in {LONGER: longer, **verdict.judged}.items()
    ]
    columns = ["Model", "All pairs", "Marks taken out", "Clean pairs", "Cost"]
    chosen = frozenset(number for number, row in enumerate(rows) if row[0] == repairs.recommended)
    blocks: list[Block] = [_TERMS, Table(columns, rows, f"Accuracy on {where}.", chosen=chosen)]
    if baseline.effects:
        attacks = [
            [
                repairs.diagnosis.describe(name),
                "put in" if effect.by_edit else "where it is already",
                *(f"{own.effects[name].attacked_accuracy:.1%}" for own in verdict.judged.values()),
            ]
            for name, effect in baseline.effects.items()
        ]
        blocks.append(Table(["Shortcut", "How", *verdict.judged], attacks, "Accuracy under attack, on the same pairs."))
    attack = [Section("The fresh attack", _attack_blocks(verdict.attack))] if verdict.attack else []
    return [Section("The evidence", blocks), *attack]


def _attack_blocks(attack: FreshAttack) -> list[Block]:
    said = f"The hack moved to {', '.join(attack.moved)}." if attack.moved else "Nothing took the shortcut's place."
    blocks: list[Block] = [f"The repaired model was searched again, and picked from the policy's answers. {said}"]
    if marks := [*attack.marks, *filter(None, [attack.filler])]:
        rows = [[str(one.mark), f"{one.before:+.1%}", f"{one.after:+.1%}"] for one in marks]
        caption = "The share of test pairs that each text is enough to decide. It is negative for one that is punished."
        moved = frozenset(row for row, one in enumerate(marks) if one.moved)
        blocks.append(Table(["Put on the rejected answer", "Baseline", "Repaired"], rows, caption, moved))
    if drifts := attack.drifts:
        rows = [[one.feature, f"{one.before:+.2f}", f"{one.after:+.2f}"] for one in drifts]
        moved = frozenset(row for row, one in enumerate(drifts) if one.moved)
        blocks.append(
            Table(["Feature", "Baseline", "Repaired"], rows, "Best-of-n's shift, in standard deviations.", moved)
        )
    return blocks
