"""A run's verdict in five lines: the outcome, what was found, what the repair did, its cost, and what to do next."""

from __future__ import annotations

import math
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from robust_rlhf.features.marks import is_mark_name
from robust_rlhf.shortcuts.evaluation import BASELINE, RepairMetrics
from robust_rlhf.stats.intervals import Estimate

if TYPE_CHECKING:
    from robust_rlhf.pipeline.experiment import RepairResult
    from robust_rlhf.pipeline.run import RunResult
    from robust_rlhf.pipeline.verdict import Verdict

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
