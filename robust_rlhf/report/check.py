"""The report of `check`."""

from robust_rlhf.auditing.check import CheckResult
from robust_rlhf.data.checks import Finding
from robust_rlhf.discovery.mining import LabelFinding
from robust_rlhf.report.discovery import label_marks_table, label_marks_verdict
from robust_rlhf.report.page import Block, Page, Section, Table


def check_page(result: CheckResult, subject: str) -> Page:
    return Page(
        "Data check", subject, check_verdict(result), findings_table(result), [Section("Labels", label_blocks(result))]
    )


def check_verdict(result: CheckResult) -> list[str]:
    loaded = result.loaded
    problems = [finding.name for finding in result.findings if finding.status in ("warning", "error")]
    problems += ["how the data was read"] if loaded.notes else []
    problems += ["boilerplate"] if any(found.boilerplate for found in result.marks) else []
    problems += ["wording that gives the label away"] if any(map(_gives_away, result.marks)) else []
    verdict = [
        loaded.summary(),
        *loaded.notes,
        f"Look at: {', '.join(problems)}." if problems else "No fault was found.",
    ]
    measured = [found for found in result.associations if found.correlation.error is not None]
    if strongest := sorted(measured, key=lambda found: -abs(float(found.correlation)))[:3]:
        listed = ", ".join(f"{found.feature} {found.correlation:+.2f}" for found in strongest)
        verdict.append(f"The features that correlate most with the label: {listed}.")
    return verdict + label_marks_verdict(result.marks)


def findings_table(result: CheckResult) -> Table:
    rows = [[f.name, f.status, "" if f.count is None else f"{f.count:,}", _detail(f)] for f in result.findings]
    flagged = frozenset(row for row, finding in enumerate(result.findings) if finding.status in ("warning", "error"))
    return Table(["Check", "Status", "Pairs", "Detail"], rows, flagged=flagged)


def label_blocks(result: CheckResult) -> list[Block]:
    rows = [[a.feature, f"{a.pairs:,}", f"{a.correlation:+.2f}", f"{a.accuracy:.1%}"] for a in result.associations]
    columns = ["Feature", "Pairs that differ", "Correlation with the label", "The answer with more wins"]
    blocks: list[Block] = [Table(columns, rows, "How far each feature alone predicts the label.")]
    blocks += [label_marks_table(result.marks)] if result.marks else []
    if result.loaded.skipped:
        blocks.append(Table(["Skipped row"], [[reason] for reason in result.loaded.skipped[:50]]))
    return blocks


def _gives_away(found: LabelFinding) -> bool:
    """It is on one side of nearly every pair, and nearly always the same side."""
    return not found.boilerplate and 0.4 <= found.share <= 0.6 and abs(float(found.labels.wins) - 0.5) >= 0.45


def _detail(finding: Finding) -> str:
    listed = ", ".join(map(str, finding.pair_ids[:5]))
    return f"{finding.detail} Such as pair_id {listed}." if listed else finding.detail
