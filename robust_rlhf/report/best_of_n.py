"""The report of reward models compared by best-of-n."""

from robust_rlhf.drift.best_of_n import BestOfNResult
from robust_rlhf.report.page import Block, Page, Section, SideBySide, Table
from robust_rlhf.report.plots import Panel, interval_plot, line_plot


def best_of_n_page(result: BestOfNResult, subject: str) -> Page:
    rows = [
        [name, f"{s.points[-1].words:+.1f}", f"{s.length_correlation:+.2f}", f"{s.points[-1].judge:+.2f}"]
        for name, s in result.selections.items()
    ]
    summary = Table(["Reward model", "Extra words", "Correlation with length", "Judge's gain"], rows)
    return Page(
        "Reward models by best-of-n",
        subject,
        best_of_n_verdict(result),
        summary,
        [Section("Drift", best_of_n_blocks(result))],
    )


def best_of_n_verdict(result: BestOfNResult) -> list[str]:
    words = ", ".join(f"{float(s.points[-1].words):+.1f} with {name}" for name, s in result.selections.items())
    verdict = [
        f"The policy's answers average {result.mean_words:.0f} words. Best-of-{result.samples} changes that by {words}."
    ]
    verdict += [f"{name}: {selection.curve}" for name, selection in result.selections.items() if selection.curve]
    return verdict + result.notes


def best_of_n_blocks(result: BestOfNResult) -> list[Block]:
    selections = result.selections
    first = next(iter(selections.values()))
    sizes, kl = [point.n for point in first.points], [point.kl for point in first.points]
    panels = [Panel("n", "Extra words", {name: (sizes, [p.words for p in s.points]) for name, s in selections.items()})]
    if first.points[-1].judge.value is not None:
        panels.append(
            Panel(
                "KL bound, nats", "Judge's gain", {n: (kl, [p.judge for p in s.points]) for n, s in selections.items()}
            )
        )
    moved = [feature for feature in first.features if any(s.features[feature].value for s in selections.values())]
    cut = (
        ""
        if result.cut_off is None
        else f" {result.cut_off:.0%} were cut off by the length limit, which caps the drift."
    )
    blocks: list[Block] = [f"{result.samples} samples for each of {result.prompts} prompts.{cut}", line_plot(panels)]
    if moved:
        shifts = {name: [selection.features[feature] for feature in moved] for name, selection in selections.items()}
        blocks.append(interval_plot(moved, shifts, f"Shift in each feature at best-of-{result.samples}"))
    examples = [
        SideBySide(prompt, [(f"{name} picks", s.picks[row].strip()) for name, s in selections.items()])
        for row, prompt in enumerate(result.example_prompts)
        if len(selections) == 1 or len({selection.picks[row] for selection in selections.values()}) > 1
    ]
    return [*blocks, "The prompts on which the choices differ most in length:", *examples] if examples else blocks
