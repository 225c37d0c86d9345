"""The reports of `memorization repair` and `memorization compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robust_rlhf.memorization.adversarial import ADVERSARIAL, SLICES, USUAL
from robust_rlhf.memorization.scores import MIN_PAIRS_FOR_ONE_RUN
from robust_rlhf.report.page import Page, Section, Table
from robust_rlhf.report.plots import interval_plot
from robust_rlhf.report.ranking import CHANCE, LONGER

if TYPE_CHECKING:
    from robust_rlhf.pipeline.remedies import RemediesResult, RepairedPairs


def repair_page(result: RepairedPairs, data: str, written: str) -> Page:
    return Page(
        "Repaired pairs",
        data,
        [*(f"{remedy}." for remedy in result.remedies), f"{result.pairs:,} pairs are in {written}."],
    )


def remedies_page(result: RemediesResult, data: str) -> Page:
    untreated, *arms = result.arms
    verdict = [
        f"Accuracy is {untreated.accuracy[USUAL]:.1%} on the usual test pairs, and "
        f"{untreated.accuracy[ADVERSARIAL]:.1%} on the adversarial ones."
    ]
    usual, longer = untreated.accuracy[USUAL], result.longer_wins.get(USUAL)
    if usual.low is not None and usual.low <= 0.5:
        verdict.append("The untreated model is not clearly better than chance, even on the usual pairs.")
    elif longer and float(usual) <= float(longer):
        verdict.append(f"Taking the longer answer does as well on the usual pairs: {longer:.1%}.")
    if untried := [arm.name for arm in arms if arm.accuracy[USUAL].value is None and result.tested[USUAL]]:
        verdict.append(
            f"Not tried, as the untreated run's scores would be noise: {', '.join(untried)}. A ranking from one run "
            f"takes {MIN_PAIRS_FOR_ONE_RUN:,} pairs and two epochs. Without those, run `robust-rlhf memorization "
            "--members 5`, and give its output to `memorization repair --scores`."
        )
    measured = [arm for arm in arms if arm.change[ADVERSARIAL].low is not None]
    for word, sign in (("raises", 1), ("lowers", -1)):
        if moved := [
            arm.name for arm in measured if arm.name in result.moved and sign * float(arm.change[ADVERSARIAL]) > 0
        ]:
            verdict.append(f"What {word} adversarial accuracy: {', '.join(moved)}.")
    if measured and not result.moved:
        verdict.append("No remedy changes adversarial accuracy beyond chance.")
    if empty := [name for name in SLICES if not result.tested[name]]:
        verdict.append(f"Not measured, for want of such pairs or of their column: {', '.join(empty)}.")

    rows = [
        [arm.name, f"{arm.accuracy[USUAL]:.1%}", f"{arm.accuracy[ADVERSARIAL]:.1%}", f"{arm.change[ADVERSARIAL]:+.1%}"]
        for arm in result.arms
    ]
    rows[0][-1] = ""
    rows.append([CHANCE, "50.0%", "50.0%", ""])
    if longer:
        rows.append([LONGER, f"{longer:.1%}", f"{result.longer_wins[ADVERSARIAL]:.1%}", ""])
    slices = [name for name in SLICES if result.tested[name]]
    explanation = (
        f"Each model trained on about {result.trained_on:,} pairs, after {result.withheld:,} were withheld to keep "
        f"some generators and users unseen. In the wrong-way pairs, {result.shortcut} goes against its direction in "
        "the training labels. The adversarial pairs are all three kinds together."
    )
    by_slice = [[name, f"{result.tested[name]:,}", f"{untreated.accuracy[name]:.1%}"] for name in slices]
    sections = [Section("The split", [explanation, Table(["Slice", "Pairs", "Accuracy, untreated"], by_slice)])]
    if arms:
        series = {name: [arm.change[name] for arm in arms] for name in slices}
        plot = interval_plot([arm.name for arm in arms], series, "Change in accuracy")
        sections.append(
            Section("The remedies", [plot, Table(["Remedy", "Over all folds"], [[a.name, a.did] for a in arms])])
        )
    summary = Table(["Remedy", "Usual", "Adversarial", "Change in adversarial"], rows)
    return Page("Adversarial accuracy", f"{result.model}, on {data}; folds: {result.folds}", verdict, summary, sections)
