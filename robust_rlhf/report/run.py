"""The report of `run`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from robust_rlhf.report.arms import arms_blocks, arms_table, on_the_policy
from robust_rlhf.report.audit import audit_verdict, reliance_blocks, worst_examples
from robust_rlhf.report.benchmarks import benchmark_sections, benchmark_verdict
from robust_rlhf.report.best_of_n import best_of_n_blocks
from robust_rlhf.report.check import check_verdict, findings_table
from robust_rlhf.report.discovery import discovery_section
from robust_rlhf.report.drift import drift_blocks, drift_table, drift_verdict
from robust_rlhf.report.evidence import evidence_sections
from robust_rlhf.report.page import Block, Page, Section
from robust_rlhf.report.shape import shape_sections, shape_summary, shape_verdict
from robust_rlhf.report.training import training_blocks, training_verdict
from robust_rlhf.report.verdict import verdict_lines
from robust_rlhf.shortcuts.evaluation import BASELINE

if TYPE_CHECKING:
    from robust_rlhf.pipeline.run import RunResult


def run_page(result: RunResult) -> Page:
    shaping, repairs = result.shaping, result.repairs
    assert repairs and repairs.verdict, "Only a result of this release is shown."
    verdict, sections = verdict_lines(result, repairs, repairs.verdict), evidence_sections(repairs, repairs.verdict)
    arms = {name: training.drift for name, training in result.policies.items() if training.drift}
    # A repair that was not recommended is shown too, since the user may take it all the same.
    tested = repairs.verdict.candidate or BASELINE
    figures = {name: result.benchmark[name] for name in (BASELINE, tested) if result.benchmark}
    # What the user asked for beside the verdict is shown under its table.
    notes = benchmark_verdict(*figures.values()) if figures else []
    notes[:1] = [f"With {tested}: {note}" for note in notes[:1]] if tested != BASELINE else notes[:1]
    notes += [f"{name.capitalize()}: {drift_verdict(arm)[0]}" for name, arm in arms.items()]
    notes += repairs.best_of_n.notes if repairs.best_of_n else []

    sections += [Section("The repairs", arms_blocks(repairs)), *benchmark_sections(figures)]
    if picks := repairs.best_of_n:
        shown = {name: picks.selections[name] for name in (BASELINE, repairs.recommended)}
        said = on_the_policy(picks, repairs.recommended)
        sections.append(Section("On the policy", [said, *best_of_n_blocks(replace(picks, selections=shown))]))
    sections += discovery_section(repairs.diagnosis.discovery)
    sections.append(Section("What the baseline relies on", reliance_blocks(shaping.before.reliance)))
    if examples := worst_examples(shaping.before.effects, 4):
        sections.append(Section("The baseline's audit", [" ".join(audit_verdict(shaping.before)), *examples]))
    if arms:
        blocks: list[Block] = []
        for name, arm in arms.items():
            blocks += [f"{name.capitalize()}: {' '.join(drift_verdict(arm))}", drift_table(arm)]
        sections.append(Section("Training a policy on each", blocks + drift_blocks(arms)))
    sizes = ", ".join(f"{count:,} {name}" for name, count in result.sizes.items())
    sections += [
        Section("Shaping the baseline's head", [" ".join(shape_verdict(shaping)), shape_summary(shaping)]),
        *shape_sections(shaping),
        Section("Training", [" ".join(training_verdict(result.training)), *training_blocks(result.training)]),
        Section(
            "The data", [" ".join(check_verdict(result.check)), f"Split into {sizes}.", findings_table(result.check)]
        ),
    ]
    subject = f"Reward model from {result.training.model}, on {result.data}. Policy: {result.policy}."
    return Page("Reward model run", subject, verdict, arms_table(repairs, brief=True), sections, notes)
