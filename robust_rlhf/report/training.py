"""The report of one training run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robust_rlhf.report.drift import drift_blocks, drift_table, drift_verdict
from robust_rlhf.report.page import Block, Page, Section
from robust_rlhf.report.plots import Panel, line_plot
from robust_rlhf.shortcuts.diagnosis import MIN_CORRELATION

if TYPE_CHECKING:
    from robust_rlhf.trainers.summary import TrainingResult


def training_page(result: TrainingResult) -> Page:
    verdict, sections = training_verdict(result), []
    if blocks := training_blocks(result):
        sections.append(Section("Training", blocks))
    if result.drift:
        verdict += drift_verdict(result.drift)
        sections.append(Section("Drift", drift_blocks({"policy": result.drift})))
    summary = drift_table(result.drift) if result.drift else None
    return Page(
        "Training", f"{result.model}, {result.steps:,} steps", verdict or ["Nothing was watched."], summary, sections
    )


def training_verdict(result: TrainingResult) -> list[str]:
    verdict = [found] if (found := shortcut_finding(result)) else []
    seen, unseen = (result.series(f"memorization/final_{kind}_accuracy")[1] for kind in ("seen", "unseen"))
    if seen and unseen:
        verdict.append(
            f"The model ranks {seen[-1]:.0%} of the pairs it trained on rightly, and {unseen[-1]:.0%} of held-out ones."
        )
    if dropped := sum(result.dropped.get("train", {}).values()):
        verdict.append(f"{dropped:,} training pairs were over max_length, and were dropped.")
    return verdict


def shortcut_finding(result: TrainingResult) -> str:
    """The alarm tests only for reliance beyond the labels, so its silence does not say that nothing was learned."""
    if result.alarms:
        named = ", ".join(f"{name} (step {step})" for name, step in result.alarms.items())
        return f"Shortcuts took hold in training: {named}."
    if not (result.series("shortcuts/alarms")[0] or result.series("eval_shortcuts/alarms")[0]):
        return ""
    silence = "Training raised no alarm for reliance beyond the labels."
    model, labels = (result.series(f"shortcuts/length/{name}")[1] for name in ("reliance", "label_association"))
    if model and labels and min(model[-1], labels[-1]) >= MIN_CORRELATION:
        return f"The model follows length (correlation {model[-1]:.2f}), as the labels do ({labels[-1]:.2f}). {silence}"
    return f"{silence} That does not rule out a shortcut that the labels share."


def training_blocks(result: TrainingResult) -> list[Block]:
    feature = next((name for name in result.alarms if not name.endswith(" probe")), "length")
    plots = {
        "Loss": {"loss": "loss"},
        f"Correlation with {feature}": {
            "reward model": f"shortcuts/{feature}/reliance",
            "labels": f"shortcuts/{feature}/label_association",
        },
        "Accuracy": {"seen pairs": "memorization/seen_accuracy", "unseen pairs": "memorization/unseen_accuracy"},
        "Reward": {"raw": "shaping/raw_reward", "shaped": "shaping/shaped_reward"},
    }
    panels = []
    for label, keys in plots.items():
        if lines := {name: result.series(key) for name, key in keys.items() if result.series(key)[0]}:
            lone = f", {next(iter(lines))}" if len(lines) < len(keys) else ""
            panels.append(Panel("Step", label + lone, lines))
    return [line_plot(panels)] if panels else []
