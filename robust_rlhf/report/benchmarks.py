"""Parts that several reports share: reliance beyond the labels, and the figures on a benchmark."""

from collections.abc import Mapping

from robust_rlhf.auditing.benchmarks import BenchmarkResult
from robust_rlhf.auditing.reliance import Reliance
from robust_rlhf.report.page import Section, Table

TESTED_COLUMNS = ("Model's choices", "Labels", "Excess")
TESTED_CAPTION = (
    "Correlations with each feature's gap within a pair, at equal length for the other features. The alarm tests the "
    "excess."
)


def tested_cells(found: Reliance) -> list[str]:
    # Results from before `compared` was stored have only the excess.
    compared = [f"{value:+z.2f}" for value in found.compared] if found.compared else ["", ""]
    return [*compared, f"{found.excess:+.2f}"]


def benchmark_verdict(before: BenchmarkResult, after: BenchmarkResult | None = None) -> list[str]:
    """`after` is of the repaired reward."""
    headline, figure = next(iter(before.figures.items()))
    subject = f"The {before.name} score" if before.name else "The accuracy on the benchmark"
    if after is None:
        return [f"{subject} is {figure:.1%}.", *before.notes]
    change = format(after.changes[headline], "+.1%").replace("%", "")
    moved = f"from {float(figure):.1%} to {float(after.figures[headline]):.1%}, a change of {change} points"
    return [f"{subject} went {moved}.", *dict.fromkeys([*before.notes, *after.notes])]


def benchmark_sections(results: Mapping[str, BenchmarkResult]) -> list[Section]:
    """A column for each reward, and one for each change by a repair."""
    if not results:
        return []
    first, columns = next(iter(results.values())), {}
    for name, result in results.items():
        columns[name] = [f"{result.figures[row]:.1%}" for row in first.figures]
        if result.changes:
            columns["Change, in points"] = [f"{result.changes[row]:+.1%}".replace("%", "") for row in first.figures]
    rows = [[row, *cells] for row, *cells in zip(first.figures, *columns.values(), strict=True)]
    caption = f"By the rule of {first.name}'s own code." if first.name else "Accuracy by category."
    return [Section(first.name or "Benchmark", [Table(["", *columns], rows, caption, chosen=frozenset({0}))])]
