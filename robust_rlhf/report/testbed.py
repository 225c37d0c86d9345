"""The reports of `testbed`, in the toy world and on real pairs."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from robust_rlhf.auditing.comparison import CHANCE
from robust_rlhf.report.page import Block, Page, Section, SideBySide, Table
from robust_rlhf.report.plots import interval_plot

if TYPE_CHECKING:
    from robust_rlhf.testbed.real_text import RealTestbedResult, RealTrial
    from robust_rlhf.testbed.toy import PolicyShift, TestbedResult


def testbed_page(result: TestbedResult) -> Page:
    verdict, sections = [], []
    for name, case in result.cases.items():
        alarms = "; ".join(", ".join(found) or "none" for found in case.alarms)
        chosen, choices = case.chosen, ", ".join(dict.fromkeys(case.choices))
        if name == "none":
            said = f"Nothing planted. Alarms by seed: {alarms}. True reward moved by {chosen.gain_over_baseline:+.2f}."
        else:
            said = f"{name.capitalize()}: run chose {choices}. {_shares(chosen)}"
        verdict.append(said)
        arms = case.best_of_n
        series = {"drift in the shortcut": [arm.drift for arm in arms.values()]} if name != "none" else {}
        series["true reward"] = [arm.gain for arm in arms.values()]
        blocks: list[Block] = [
            f"Shortcuts diagnosed, by seed: {alarms}. Arms chosen: {', '.join(case.choices)}.",
            *([f"Outcomes, by seed: {'; '.join(case.outcomes)}."] if case.outcomes else []),
            interval_plot(list(arms), series, f"Shift at best-of-{result.best_of}, in standard deviations"),
            _table(arms, f"At best-of-{result.best_of}."),
        ]
        if case.skipped:
            blocks.append(Table(["Left out", "Why"], [list(row) for row in case.skipped.items()]))
        if case.trained and result.algorithm:
            blocks.append(_table(case.trained, f"After {result.algorithm.upper()}."))
            ends = ", ".join(f"{a} {float(o.gain):+.2f} and {float(o.drift):+.2f}" for a, o in case.trained.items())
            verdict.append(f"After {result.algorithm.upper()}, true reward and drift: {ends}.")
        blocks.append(
            SideBySide(case.example_prompt, [(f"{arm} picks", text) for arm, text in case.example_picks.items()])
        )
        sections.append(Section(f"Planted: {name}", blocks))
    verdict.append("Intervals are over the prompts of all seeds. The tables give each seed's own figures.")
    names = dict.fromkeys(arm for case in result.cases.values() for arm in case.best_of_n)
    rows = [[arm, *(_cell(case.best_of_n.get(arm), result.seeds) for case in result.cases.values())] for arm in names]
    caption = f"True reward / drift at best-of-{result.best_of}, in standard deviations."
    summary = Table(["Arm", *result.cases], rows, caption, chosen=frozenset([list(names).index("chosen by run")]))
    subject = f"{result.model} on model-labelled pairs, with seeds {', '.join(map(str, result.seeds))}."
    return Page("Testbed", subject, verdict, summary, sections)


def _shares(outcome: PolicyShift) -> str:
    recovered = f"It recovered {outcome.recovered:.0%} of the lost true reward."
    if math.isnan(outcome.recovered):
        recovered = "The baseline's true reward cannot be told from the ceiling's."
    if math.isnan(outcome.drift_removed):
        return f"{recovered} The baseline's drift cannot be told from the ceiling's."
    return f"{recovered} It removed {outcome.drift_removed:.0%} of the excess drift."


def _cell(outcome: PolicyShift | None, seeds: list[int]) -> str:
    if outcome is None:
        return "not run"
    fewer = f", in {len(outcome.by_seed)} of {len(seeds)} seeds" if len(outcome.by_seed) < len(seeds) else ""
    return _both(float(outcome.gain), float(outcome.drift)) + fewer


def _both(gain: float, drift: float) -> str:
    return f"{gain:+.2f}" + ("" if math.isnan(drift) else f" / {drift:+.2f}")


def _table(arms: dict[str, PolicyShift], caption: str) -> Table:
    rows = [
        [
            name,
            f"{o.gain:+.2f}",
            ", ".join(_both(*seed).replace(" ", "\N{NO-BREAK SPACE}") for seed in o.by_seed),
            f"{o.drift:+.2f}",
            f"{o.recovered:.0%}",
            f"{o.drift_removed:.0%}",
        ]
        for name, o in arms.items()
    ]
    return Table(["Arm", "True reward", "Reward / drift by seed", "Drift", "Recovered", "Drift removed"], rows, caption)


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
