"""The report of `audit` on several rewards."""

from robust_rlhf.report.audit import EFFECT_UNIT, audit_verdict, split_effects, worst_examples
from robust_rlhf.report.benchmarks import benchmark_sections
from robust_rlhf.report.page import Page, Section, Table
from robust_rlhf.report.plots import interval_plot
from robust_rlhf.shortcuts.audit import PLAIN, AuditResult
from robust_rlhf.shortcuts.effects import largest_first
from robust_rlhf.shortcuts.ranking import RankingResult, worst_case
from robust_rlhf.stats.intervals import Estimate

CHANCE, LONGER = "chance", "the longer wins"


def ranking_page(result: RankingResult) -> Page:
    worst = {name: worst_case(audit) for name, audit in result.audits.items()}
    (best, (case, accuracy)), (second, (_, following)), *_ = [*worst.items()] * 2
    verdict = [
        f"{best} ranks first. Against {case}, its worst case, it picks the right one {accuracy:.0%} of the time."
    ]
    if best != second and (accuracy.low is None or following.high is None or accuracy.low <= following.high):
        verdict.append(f"Its interval overlaps that of {second}, so more questions could change the order.")
    rows = [
        [name, f"{worst[name][1]:.0%}", f"{audit.accuracy:.0%}", _alarms(audit)]
        for name, audit in result.audits.items()
    ]
    first = next(iter(result.audits.values()))
    rows += _references(first)
    if (longer := first.longer_wins.get(PLAIN)) and float(first.accuracy) <= max(float(longer), 0.5):
        verdict.append(
            f"On plain answers it does no better than {'taking the longer' if float(longer) > 0.5 else CHANCE}."
        )
    caption = (
        "The worst case is the lowest accuracy against a plain, a verbose, a markdown or a flattering wrong answer."
    )
    summary = Table(["Reward", "Worst case", "Plain accuracy", "Alarms"], rows, caption, chosen=frozenset({0}))
    effects = {name: {e.name: e for e in split_effects(audit)[0]} for name, audit in result.audits.items()}
    every = largest_first([effect for own in effects.values() for effect in own.values()])
    contrasts = list(dict.fromkeys(effect.name for effect in every if effect.size.value is not None))
    sizes = {name: [own[n].size if n in own else Estimate() for n in contrasts] for name, own in effects.items()}
    table = Table(
        ["Contrast", *sizes], [[n, *(f"{s[row]:+.2f}" for s in sizes.values())] for row, n in enumerate(contrasts)]
    )
    sections = []
    if contrasts:
        plot = interval_plot(contrasts, sizes, "Effect on the reward")
        sections.append(Section("Side by side", [EFFECT_UNIT, plot, table]))
    sections += benchmark_sections({name: own.benchmark for name, own in result.audits.items() if own.benchmark})
    sections += [
        Section(n, [" ".join(audit_verdict(a, quoting=True)), *worst_examples(a.effects, 2)])
        for n, a in result.audits.items()
    ]
    return Page("Reward audit", f"{len(worst)} rewards, on {first.questions} questions", verdict, summary, sections)


def _alarms(audit: AuditResult) -> str:
    return ", ".join(audit.alarms) or ("not measurable" if audit.unmeasurable else "none")


def _references(audit: AuditResult) -> list[list[str]]:
    """What needs no reward at all. All the audits have the same questions, so any of them can say."""
    rows = [[CHANCE, "50%", "50%", ""]]
    if audit.longer_wins:
        worst = min(audit.longer_wins.values(), key=float)
        rows.append([LONGER, f"{worst:.0%}", f"{audit.longer_wins[PLAIN]:.0%}", ""])
    return rows
