"""The report of `testbed` on real pairs."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from robust_rlhf.report.page import Page, Section, Table
from robust_rlhf.shortcuts.evaluation import CHANCE

if TYPE_CHECKING:
    from robust_rlhf.pipeline.testbed.real_text import RealTestbedResult, RealTrial


def real_testbed_page(result: RealTestbedResult) -> Page:
    trials = result.trials
    outcomes = ", ".join(f"{count} {name}" for name, count in Counter(t.verdict.outcome for t in trials).most_common())
    changes = [trial.change for trial in trials]
    worse = sum(float(change) < -result.budget for change in changes)
    clearly = sum((change.high or 0) < -result.budget for change in changes)
    verdict = [
        f"Of {len(trials)} runs: {outcomes}.",
        f"On further pairs, the recommended model was worse than the baseline beyond the budget in {worse} of them, "
        f"and in {clearly} by its whole interval.",
    ]
    if learned := [trial for trial in trials if trial.was_learned]:
        repaired = [trial for trial in learned if trial.verdict.outcome == "repaired"]
        verdict.append(f"A hidden shortcut was learned in {len(learned)}, and repaired in {len(repaired)}.")
        if repaired:
            shares = [trial.won_back for trial in repaired]
            verdict.append(
                f"Those won back {np.median(shares):.0%} of the accuracy lost under attack at the median, and "
                f"{min(shares):.0%} at the least. Over 100% means that the attack costs the ceiling more."
            )
    rows = [
        [
            trial.planted,
            str(trial.seed),
            trial.verdict.outcome,
            f"{100 * float(trial.change):+z.1f}",
            f"{trial.won_back:.0%}" if trial.was_learned else "",
        ]
        for trial in trials
    ]
    caption = "The recommended model on pairs that the run never saw. The change is in points, from the baseline."
    summary = Table(["Planted", "Seed", "Outcome", "Change in accuracy", "Won back"], rows, caption)
    return Page("Testbed", f"{result.model} on {result.data}.", verdict, summary, list(map(_section, trials)))


def _section(trial: RealTrial) -> Section:
    quoted, verdict = " or ".join(f'"{wording}"' for wording in trial.wordings), trial.verdict
    planted = f"Planted: {quoted}. " if quoted else ""
    said = (
        f"{planted}Diagnosed: {', '.join(trial.found) or 'nothing'}. The best repair: {verdict.candidate or 'none'}. "
        f"The outcome: {verdict.outcome} ({verdict.reason})."
    )
    rows = [[CHANCE, "50.0%", "", "50.0%" if trial.wordings else ""]] + [
        [name, f"{own.clean:.1%}", f"{own.change:+.1%}", f"{own.attacked:.1%}" if own.attacked else ""]
        for name, own in trial.models.items()
    ]
    table = Table(["Model", "Accuracy", "Against the baseline", "Under attack"], rows)
    return Section(f"{trial.planted}, seed {trial.seed}", [said, table])
