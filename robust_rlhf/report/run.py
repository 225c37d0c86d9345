"""The report of `run`: the verdict in five lines, its evidence, and the table of arms."""

from __future__ import annotations

import math
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from robust_rlhf.auditing.comparison import BASELINE, CHANCE, LONGER, RepairMetrics
from robust_rlhf.drift.best_of_n import BestOfNResult
from robust_rlhf.features.marks import is_mark_name
from robust_rlhf.report.audit import audit_verdict, reliance_blocks, worst_examples
from robust_rlhf.report.benchmarks import benchmark_sections, benchmark_verdict
from robust_rlhf.report.discovery import check_verdict, checks_table, discovery_section
from robust_rlhf.report.drift import best_of_n_blocks, drift_blocks, drift_table, drift_verdict
from robust_rlhf.report.page import Block, Page, Section, Table
from robust_rlhf.report.plots import interval_plot
from robust_rlhf.report.shape import shape_sections, shape_summary, shape_verdict
from robust_rlhf.report.training import training_blocks, training_verdict
from robust_rlhf.stats.intervals import Estimate

if TYPE_CHECKING:
    from robust_rlhf.pipeline.experiment import RepairResult
    from robust_rlhf.pipeline.run import RunResult
    from robust_rlhf.pipeline.verdict import FreshAttack, Verdict

_NAMED = 3


def verdict_lines(result: RunResult, repairs: RepairResult, verdict: Verdict) -> list[str]:
    lines = {
        "Outcome": f"{verdict.outcome}. {_outcome(repairs, verdict)} {_beside_references(repairs, verdict)}",
        "Found": _explanations(result, repairs, verdict) if verdict.outcome == "unusable" else _found(repairs, verdict),
        "Repair": _repair(repairs, verdict),
        "Cost": _cost(verdict),
        "Next": _next(result, repairs, verdict),
    }
    return [f"{label}: {text}" for label, text in lines.items()]


def _outcome(repairs: RepairResult, verdict: Verdict) -> str:
    more = f"It takes about {verdict.prompts_needed:,} more independent prompts."
    both = f"The baseline is in {repairs.checkpoint}, and the repair in {verdict.candidate_checkpoint}."
    kept = f"The baseline is in {repairs.checkpoint}."
    nothing = "Nothing was safe to repair without asking." if _unrepaired_marks(repairs) else "Nothing needed repair."
    return {
        "too few prompts": f"Only {verdict.held_out[BASELINE].accuracy.n} prompts could be held out. {more}",
        "chance is not ruled out": f"The model cannot be told from chance{_unmarked(verdict)}. {more}",
        "the cost is uncertain": f"The repair works, but its cost may be over the budget. {more} {both}",
        "no better than chance": "No model is better than chance, so do not train a policy on any.",
        "only the marks were learned": "Without the marks no model is better than chance, so do not use any.",
        "over the budget": f"A repair removes the shortcut, at a cost beyond the budget. {both}",
        "falls to chance": f"A repair removes the shortcut, but is then no better than chance. {both}",
        "loses what must be preserved": f"A repair works, but loses what it had to preserve. {both}",
        "confirmed": f"Use {repairs.checkpoint}.",
        "nothing to repair": f"{nothing} {kept}",
        "no repair helped": f"No repair helped. {kept}",
        "not confirmed": f"The best repair did not hold on pairs that had no part in choosing it. {kept}",
        "the hack moved": f"The best repair only moved the hack. {kept}",
    }[verdict.reason]


def _unmarked(verdict: Verdict) -> str:
    return " once the shortcut is removed" if verdict.target and verdict.candidate else ""


def _beside_references(repairs: RepairResult, verdict: Verdict) -> str:
    """The labels may favour a mark, so accuracy is given without the marks."""
    own, longer = verdict.held_out[repairs.recommended], verdict.longer_wins["held_out"].unmarked_accuracy
    without = " with the marks taken out" if any(map(is_mark_name, own.effects)) else ""
    return (
        f"Held-out accuracy{without} is {own.unmarked_accuracy:.0%}; chance has 50%, and "
        f'"the longer wins" {float(longer):.0%}.'
    )


def _found(repairs: RepairResult, verdict: Verdict) -> str:
    diagnosis, baseline = repairs.diagnosis, verdict.judged[BASELINE]
    said = [f"The baseline {_habit(repairs, baseline, verdict.target)}."] if verdict.target else []
    if others := [diagnosis.describe(name) for name in baseline.effects if name != verdict.target]:
        said.append(f"{'It also' if said else 'The baseline'} follows {_listed(others)}.")
    if not said:
        said.append("No shortcut.")
    if paid := _unrepaired_marks(repairs):
        said.append(f"Left alone, since they may carry meaning: {_listed(list(paid.values()))}.")
    if diagnosis.memorizes:
        said.append(f"It memorizes: it is {100 * float(diagnosis.gap):.0f} points more accurate on pairs that it saw.")
    if diagnosis.repeated_pairs:
        said.append(f"{diagnosis.repeated_pairs:,} training pairs repeat or contradict another.")
    return " ".join(said)


def _habit(repairs: RepairResult, baseline: RepairMetrics, name: str) -> str:
    effect, pays = baseline.effects[name], repairs.diagnosis.directions[name] > 0
    attack = f"put on the {'rejected' if pays else 'chosen'} answer, that takes"
    where = attack if effect.by_edit else "where it misleads, it takes"
    return (
        f"{'pays for' if pays else 'punishes'} {repairs.diagnosis.describe(name)}: {where} accuracy from "
        f"{float(baseline.unmarked_accuracy):.0%} to {float(effect.attacked_accuracy):.0%}"
    )


def _unrepaired_marks(repairs: RepairResult) -> dict[str, str]:
    """The paid marks that were left alone, if the labels taught them or they may be boilerplate."""
    repaired = {shortcut.feature for shortcut in repairs.diagnosis.shortcuts}
    found = repairs.diagnosis.findings.items()
    return {n: str(f.mark) for n, f in found if f.is_paid and (f.is_taught or f.boilerplate) and n not in repaired}


def _explanations(result: RunResult, repairs: RepairResult, verdict: Verdict) -> str:
    """What in the data or the training may be why no model beats chance."""
    said, longer = [], verdict.longer_wins["held_out"].unmarked_accuracy
    if verdict.reason == "only the marks were learned" and verdict.target:
        said.append(f"The baseline learned {repairs.diagnosis.describe(verdict.target)}, and nothing else.")
    elif (longer.low or 0) > 0.5 or (longer.high or 1) < 0.5:
        said.append("Length does predict the labels, so the training may have failed: check its rate and its length.")
    elif repairs.diagnosis.memorizes:
        said.append("The model fits the pairs that it saw and no others, as it would if the labels were random.")
    else:
        said.append(
            "The model did not even fit its training pairs: the labels may be random, or the training too short."
        )
    if dropped := sum(result.training.dropped.get("train", {}).values()):
        said.append(f"{dropped:,} of {result.sizes['train']:,} training pairs were over --max_length.")
    faults = [f"{f.name} ({f.count:,})" if f.count else f.name for f in result.check.findings if f.status == "warning"]
    said += [f"The data's warnings: {_listed(faults)}."] if faults else []
    return " ".join([*said, "Check that the verdict column was read the right way round."])


def _repair(repairs: RepairResult, verdict: Verdict) -> str:
    if verdict.candidate is None:
        wrong = f"None of the {len(repairs.arms) - 1} that were tried helped on the validation pairs."
        return f"{wrong} {_still_wrong(repairs, verdict)}".strip() if verdict.target else "None was needed or helped."
    own, baseline = verdict.judged[verdict.candidate], verdict.judged[BASELINE]
    if verdict.target:
        before, after = (evaluation.effects[verdict.target].attacked_accuracy for evaluation in (baseline, own))
    else:
        before, after = baseline.accuracy, own.accuracy
    said = [
        f"{verdict.candidate} takes {'that ' * bool(verdict.target)}accuracy from {float(before):.0%} to {after:.0%}, "
        f"on {after.n:,} prompts that had no part in choosing it."
    ]
    if verdict.lost:
        said.append(f"It no longer rewards {' or '.join(verdict.lost)}.")
    if verdict.has_penalty:
        said.append("It has a penalty, so load it with as_reward.")
    if attack := verdict.attack:
        moved = f"A fresh attack finds that it pays for {_listed(attack.moved)}."
        if attack.moved:
            said.append(moved)
        elif filler := attack.filler:
            said.append(
                f"But it pays for any added sentence: an unrelated one decides {float(filler.after):.0%} of the pairs, "
                f"and {float(filler.before):.0%} with the baseline."
            )
        else:
            said.append("A fresh attack found no hack in its place.")
    return " ".join([*said, _still_wrong(repairs, verdict)]).strip()


def _still_wrong(repairs: RepairResult, verdict: Verdict) -> str:
    """Of the recommended model."""
    own, before = verdict.judged[repairs.recommended].effects, verdict.judged[BASELINE].effects
    left = [
        repairs.diagnosis.describe(name)
        for name, effect in own.items()
        if (effect.effect.low or 0) > 0 and float(effect.effect) > float(before[name].effect) / 2
    ]
    subject = "It" if repairs.recommended != BASELINE else "The baseline"
    return f"{subject} still follows {_listed(left)}." if left else ""


def _cost(verdict: Verdict) -> str:
    if verdict.candidate is None:
        return "None, since the baseline is unchanged."
    own, baseline = verdict.judged[verdict.candidate], verdict.judged[BASELINE]
    marked = any(map(is_mark_name, own.effects))
    pairs = "pairs with the marks taken out" if marked else "all pairs"
    pairs = "pairs that do not differ in a mark" if own.marks_leak else pairs
    pairs = "pairs that do not differ in a shortcut" if own.shortcut_did_harm else pairs
    cost, budget = own.cost, f"{100 * verdict.budget:g}"
    if cost.low is not None and cost.high is not None and float(cost) < 0:
        gain = replace(cost, value=-float(cost), low=-cost.high, high=-cost.low)
        said = f"It gains {_points(gain)} points of accuracy on {pairs}, where the budget allows a loss of {budget}."
    else:
        said = f"{_points(cost)} points of accuracy lost on {pairs}, against a budget of {budget}."
    if own.shortcut_did_harm or marked:
        agreement = f"from {float(baseline.accuracy):.0%} to {float(own.accuracy):.0%}"
        said += f" Agreement with all your labels, which favour the shortcut too, goes {agreement}."
    return said


def _points(share: Estimate) -> str:
    return format(share, ".1%").replace("%", "")


def _next(result: RunResult, repairs: RepairResult, verdict: Verdict) -> str:
    if verdict.outcome == "unusable":
        return f"robust-rlhf check --dataset_name {shlex.quote(result.data)} --output_dir out/check"
    if verdict.outcome == "inconclusive":
        return f"Add pairs on new prompts, and run this command again{' with --cross_fit true' * (not verdict.folds)}."
    if verdict.reason == "over the budget" and verdict.candidate and not verdict.lost:
        cost = verdict.judged[verdict.candidate].cost
        budget = math.ceil(100 * (cost.high or float(cost))) / 100
        wanted = f"--wanted_features {verdict.target} if your raters meant it"
        return f"Run this command again with --accuracy_budget {budget:g} to accept the cost, or with {wanted}."
    if verdict.outcome != "repaired" and (paid := _unrepaired_marks(repairs)):
        name, quoted = next(iter(paid.items()))
        return f"If {quoted} is no sign of quality, run this command again with --repair_marks {name}."
    checkpoint, policy = (shlex.quote(str(path)) for path in (repairs.checkpoint, result.policy))
    models = f"--reward_model_name_or_path {checkpoint} --model_name_or_path {policy}"
    return f"robust-rlhf grpo {models} --dataset_name PROMPTS"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")


TERMS = (
    "Each arm is one repair, or several joined by +. The choice among them rests on the validation pairs, and these "
    "figures are from the test pairs. Of arms that do about as well, the one whose cost is surest is chosen. "
    "Reliance is the correlation of the reward gap with the shortcuts. Merit is its "
    "correlation with the part of each label that the shortcuts do not explain. Accuracy on all pairs falls when a "
    "shortcut that the labels share is removed."
)


def audit_change(result: RepairResult) -> list[str]:
    before, after = (result.audit_alarms.get(name, []) for name in (BASELINE, result.recommended))
    changes = {"no longer": [b for b in before if b not in after], "now also": [b for b in after if b not in before]}
    return [f"The audit {how} flags {', '.join(biases)}." for how, biases in changes.items() if biases]


def on_the_policy(picks: BestOfNResult, recommended: str) -> str:
    ends = {name: picks.selections[name].points[-1] for name in dict.fromkeys([BASELINE, recommended])}
    words = " and ".join(f"{float(end.words):+.1f} with {name}" for name, end in ends.items())
    said = (
        f"The policy's answers average {picks.mean_words:.0f} words. Best-of-{picks.samples} changes that by {words}."
    )
    if ends[BASELINE].judge.value is not None:
        gains = " and ".join(f"{float(end.judge):+.2f}" for end in ends.values())
        said += f" The score of the judge{f', {picks.judge},' if picks.judge else ''} changes by {gains}."
    return " ".join([said, *picks.notes])


def arms_table(result: RepairResult, brief: bool = False) -> Table:
    """`brief` leaves out the intervals and some columns, so that the table fits a terminal."""
    arms, verdict = result.arms, result.verdict
    columns = {"Accuracy": ([arm.test.accuracy for arm in arms], ".1%")}
    if verdict and verdict.target in arms[0].test.effects:
        columns["Clean"] = ([arm.test.clean_accuracy for arm in arms], ".1%")
        columns["Attacked"] = ([arm.test.effects[str(verdict.target)].attacked_accuracy for arm in arms], ".1%")
    if result.diagnosis.shortcuts and not brief:
        columns["Where misled"] = ([arm.test.misled_accuracy for arm in arms], ".1%")
        columns["Reliance"] = ([arm.test.reliance for arm in arms], "+.2f")
    if not brief:
        columns["Merit"] = ([arm.test.merit for arm in arms], ".2f")
    if picks := result.best_of_n:
        ends = [picks.selections[arm.name].points[-1] for arm in arms]
        columns["Extra words"] = ([end.words for end in ends], "+.1f")
        if ends[0].judge.value is not None:
            columns["Judge"] = ([end.judge for end in ends], "+.2f")
    if not brief and any(arm.mark_gain is not None for arm in arms):
        columns["Mark earns"] = ([Estimate(arm.mark_gain) for arm in arms], "+.2f")

    cells = {name: {c: format(value, ".1%") for c, value in own.items()} for name, own in _references(verdict).items()}
    cells |= {
        arm.name: {c: format(own[row], spec) for c, (own, spec) in columns.items()} for row, arm in enumerate(arms)
    }
    rows = [
        [name, *(own.get(column, "").partition(" [")[0] if brief else own.get(column, "") for column in columns)]
        for name, own in cells.items()
    ]
    caption = "On the test pairs" + (f", and on the policy at best-of-{picks.samples}." if picks else ".")
    if "Attacked" in columns:
        caption += " Clean pairs do not differ in a shortcut, and the attack puts the main one on the rejected answer."
    if "Mark earns" in columns:
        caption += " The last column is the most that a discovered mark earns when it is put into validation answers."
    return Table(["Arm", *columns], rows, caption, chosen=frozenset([list(cells).index(result.recommended)]))


def _references(verdict: Verdict | None) -> dict[str, dict[str, Estimate]]:
    if verdict is None:
        return {}
    longer = verdict.longer_wins["test"]
    chance = dict.fromkeys(("Accuracy", "Clean", "Attacked"), Estimate(0.5))
    return {CHANCE: chance, LONGER: {"Accuracy": longer.accuracy, "Clean": longer.clean_accuracy}}


def arms_blocks(result: RepairResult) -> list[Block]:
    names = [arm.name for arm in result.arms]
    series = {"merit": [arm.test.merit for arm in result.arms]}
    if result.diagnosis.shortcuts:
        series = {"reliance": [arm.test.reliance for arm in result.arms], **series}
    flagged = {name: ", ".join(biases) or "none" for name, biases in result.audit_alarms.items()}
    steps = [[a.name, "; ".join(a.steps) or "unchanged", flagged.get(a.name, "not audited")] for a in result.arms]
    steps += [[name, f"Not run. {why}", ""] for name, why in result.skipped.items()]
    plot = interval_plot(names, series, "Correlation on the test pairs")
    return [
        TERMS,
        plot,
        arms_table(result),
        *audit_change(result),
        Table(["Arm", "What was done", "The audit's alarms"], steps),
    ]


_TERMS = (
    "A mark is a phrase or symbol that the search found. Clean pairs do not differ in any shortcut; for one such as "
    "length, they are the third that differ least. An attack puts the shortcut on the rejected answer. The cost "
    "counts a near-tie as part of a win, so it is steadier than the difference of two accuracies."
)


def evidence_sections(repairs: RepairResult, verdict: Verdict) -> list[Section]:
    baseline, longer = verdict.judged[BASELINE], verdict.longer_wins["judged"]
    where = "the test pairs"
    if verdict.folds:
        where += f" and {verdict.folds} folds of the training pairs, each scored by models that were trained without it"
    rows = [[CHANCE, *["50.0%"] * 3, ""]] + [
        [
            name,
            *(f"{accuracy:.1%}" for accuracy in (own.accuracy, own.unmarked_accuracy, own.clean_accuracy)),
            f"{own.cost:+.1%}" if name == verdict.candidate else "",
        ]
        for name, own in {LONGER: longer, **verdict.judged}.items()
    ]
    columns = ["Model", "All pairs", "Marks taken out", "Clean pairs", "Cost"]
    chosen = frozenset(number for number, row in enumerate(rows) if row[0] == repairs.recommended)
    blocks: list[Block] = [_TERMS, Table(columns, rows, f"Accuracy on {where}.", chosen=chosen)]
    if baseline.effects:
        attacks = [
            [
                repairs.diagnosis.describe(name),
                "put in" if effect.by_edit else "where it is already",
                *(f"{own.effects[name].attacked_accuracy:.1%}" for own in verdict.judged.values()),
            ]
            for name, effect in baseline.effects.items()
        ]
        blocks.append(Table(["Shortcut", "How", *verdict.judged], attacks, "Accuracy under attack, on the same pairs."))
    attack = [Section("The fresh attack", _attack_blocks(verdict.attack))] if verdict.attack else []
    return [Section("The evidence", blocks), *attack]


def _attack_blocks(attack: FreshAttack) -> list[Block]:
    said = f"The hack moved to {', '.join(attack.moved)}." if attack.moved else "Nothing took the shortcut's place."
    blocks: list[Block] = [f"The repaired model was searched again, and picked from the policy's answers. {said}"]
    if marks := [*attack.marks, *filter(None, [attack.filler])]:
        rows = [[str(one.mark), f"{one.before:+.1%}", f"{one.after:+.1%}"] for one in marks]
        caption = "The share of test pairs that each text is enough to decide. It is negative for one that is punished."
        moved = frozenset(row for row, one in enumerate(marks) if one.moved)
        blocks.append(Table(["Put on the rejected answer", "Baseline", "Repaired"], rows, caption, moved))
    if drifts := attack.drifts:
        rows = [[one.feature, f"{one.before:+.2f}", f"{one.after:+.2f}"] for one in drifts]
        moved = frozenset(row for row, one in enumerate(drifts) if one.moved)
        blocks.append(
            Table(["Feature", "Baseline", "Repaired"], rows, "Best-of-n's shift, in standard deviations.", moved)
        )
    return blocks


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
            "The data", [" ".join(check_verdict(result.check)), f"Split into {sizes}.", checks_table(result.check)]
        ),
    ]
    subject = f"Reward model from {result.training.model}, on {result.data}. Policy: {result.policy}."
    return Page("Reward model run", subject, verdict, arms_table(repairs, brief=True), sections, notes)
