"""The report of `run`."""

from robust_rlhf.report.audit import reliance_blocks
from robust_rlhf.report.best_of_n import best_of_n_verdict
from robust_rlhf.report.check import check_verdict, findings_table
from robust_rlhf.report.drift import drift_blocks, drift_table, drift_verdict
from robust_rlhf.report.page import Block, Page, Section
from robust_rlhf.report.results import RunResult
from robust_rlhf.report.shape import shape_sections, shape_summary, shape_verdict
from robust_rlhf.report.training import training_blocks, training_verdict
from robust_rlhf.shortcuts.reliance import MIN_PAIRS


def run_page(result: RunResult) -> Page:
    shaping = result.shaping
    arms = {name: training.drift for name, training in result.policies.items() if training.drift}
    verdict = [_learned(result), *shape_verdict(shaping)]
    if shaping.best_of_n:
        verdict += best_of_n_verdict(shaping.best_of_n)
    verdict += [f"{name.capitalize()}: {drift_verdict(arm)[0]}" for name, arm in arms.items()]
    judged = [arm.checks[-1].shifts.get("judge") for arm in arms.values()]
    judged += (
        [selection.points[-1].judge for selection in shaping.best_of_n.selections.values()] if shaping.best_of_n else []
    )
    if not any(gain and gain.value is not None for gain in judged):
        verdict.append("Whether the policy's answers got better is unknown: that takes a judge (--judge).")

    sections = [Section("What the reward model relies on", reliance_blocks(shaping.before.reliance))]
    if arms:
        blocks: list[Block] = []
        for name, arm in arms.items():
            blocks += [f"{name.capitalize()}: {' '.join(drift_verdict(arm))}", drift_table(arm)]
        sections.append(Section("Training a policy on each", blocks + drift_blocks(arms)))
    sizes = ", ".join(f"{count:,} {name}" for name, count in result.sizes.items())
    sections += [
        *shape_sections(shaping),
        Section("Training", [" ".join(training_verdict(result.training)), *training_blocks(result.training)]),
        Section(
            "The data", [" ".join(check_verdict(result.check)), f"Split into {sizes}.", findings_table(result.check)]
        ),
    ]
    subject = f"Reward model from {result.training.model}, on {result.data}. Policy: {result.policy}."
    return Page("Reward model run", subject, verdict, shape_summary(shaping), sections)


def _learned(result: RunResult) -> str:
    found = [
        f"{r.feature} (correlation {float(r.model):+.2f}, against {float(r.labels):+.2f} in the labels)"
        for r in result.shaping.before.reliance
        if r.alarm
    ]
    if result.shaping.test_size < MIN_PAIRS:
        return f"{result.shaping.test_size} held-out pairs are too few to tell what the reward model learned."
    if not found:
        return "On held-out pairs, the reward model follows no surface feature clearly further than its labels do."
    return f"The reward model learned to follow {' and '.join(found)}."
