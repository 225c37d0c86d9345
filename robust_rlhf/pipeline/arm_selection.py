"""The two choices of a run: which repairs fit a diagnosis, and which arm to put to the test."""

from collections.abc import Iterable, Sequence
from typing import Any

from robust_rlhf.columns import plain_name
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.marks import is_mark_name
from robust_rlhf.pipeline.outcomes import MIN_DRIFT, Affordability, affordability, helps, seems_better
from robust_rlhf.pipeline.repairs.base import Repair
from robust_rlhf.pipeline.repairs.registry import ALWAYS, as_repair
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.report.repair_results import BASELINE, Arm, Diagnosis
from robust_rlhf.shortcuts.evaluation import Evaluation
from robust_rlhf.stats.intervals import significant

_DRIFT_COST = 0.1
_NOISE_COST = 8.0

Steps = tuple[Repair, ...]


def arm_name(steps: Steps) -> str:
    return "+".join(repair.name for repair in steps)


def parse_repairs(given: Sequence[Any]) -> list[Steps]:
    """Each arm that is named, as its repairs in order. `auto` and the arms that every run has are left out."""
    named = [item for item in given if not (isinstance(item, str) and plain_name(item) in ("auto", "none", *ALWAYS))]
    arms = [list(map(as_repair, item.split("+") if isinstance(item, str) else [item])) for item in named]
    kinds: dict[str, type] = {}
    for repair in (repair for arm in arms for repair in arm):
        if kinds.setdefault(repair.name, type(repair)) is not type(repair):
            raise ConfigError(f"Two repairs have the name {repair.name}. Set `name` in one of them.")
    for training in ([repair for repair in arm if repair.needs == "training"] for arm in arms):
        if len(training) > 1 and (alone := [repair.name for repair in training if repair.trains_alone]):
            raise ConfigError(f"{alone[0]} cannot be joined with another repair that trains. Name them as two arms.")
    return list(map(_in_order, arms))


def plan_arms(diagnosis: Diagnosis, options: RepairOptions, epochs: float) -> list[Steps]:
    arms, named = parse_repairs(options.repairs), named_repairs(options)
    if "auto" in (plain_name(item) for item in options.repairs if isinstance(item, str)):
        is_mark = [is_mark_name(shortcut.feature) for shortcut in diagnosis.shortcuts]
        # Only repairs that have been measured, and did no harm.
        fitting = ["offset", "erasure", *["offset+erasure"] * options.combine] * (not all(is_mark))
        fitting += ["rebalance", "distill"] * any(is_mark) + ["deduplicate"] * (diagnosis.repeated_pairs > 0)
        arms += parse_repairs(fitting + ["stop_on_memorization"] * (diagnosis.memorizes and epochs >= 2))
    if options.combine:
        used = (repair for arm in arms for repair in arm if not repair.trains_alone)
        arms.append(_in_order(repair for repair in used if repair.yields_to not in named))
    return sorted({arm_name(arm): arm for arm in arms if arm}.values(), key=len)


def erasable(shortcuts: Sequence[str], options: RepairOptions) -> list[str]:
    """A phrase is made worthless, even where it is the answer, only if such a repair is asked for by name."""
    return [name for name in shortcuts if not is_mark_name(name) or named_repairs(options) & {"offset", "erasure"}]


def named_repairs(options: RepairOptions) -> set[str]:
    return {repair.name for arm in parse_repairs(options.repairs) for repair in arm}


def _in_order(repairs: Iterable[Repair]) -> Steps:
    distinct = {repair.name: repair for repair in repairs}.values()
    return tuple(sorted(distinct, key=lambda repair: (repair.needs != "training", repair.order)))


def main_shortcut(baseline: Evaluation) -> str | None:
    """The one that a repair has to remove: the mark that misleads the baseline most, or the first feature diagnosed."""
    marks = {name: own.effect for name, own in baseline.effects.items() if is_mark_name(name)}
    harmful = [name for name in significant(marks) if float(marks[name]) > 0]
    mark = max(sorted(harmful), key=lambda name: float(marks[name]), default=None)
    feature = next((name for name in baseline.effects if name not in marks), None)
    if not (mark and feature):
        # The search confirmed each mark, so one that these pairs are too few to show still needs repair.
        return mark or feature or max(sorted(marks), key=lambda name: float(marks[name]), default=None)
    # A model that pays for length also pays for each stock sentence, and removing a few of those repairs nothing.
    wide, narrow = baseline.effects[feature], baseline.effects[mark]
    misleads_more = float(wide.attacked_accuracy) < float(narrow.attacked_accuracy)
    return feature if misleads_more and float(wide.effect) > float(narrow.effect) else mark


def best_repairs(arms: Sequence[Arm], budget: float) -> list[str]:
    """The repair to test, and as a fallback the one whose cost is surest. Both come from the validation pairs."""
    evaluations = {arm.name: arm.evaluations["validation"] for arm in arms}
    baseline = evaluations.pop(BASELINE)
    target = main_shortcut(baseline)
    scores = {
        arm.name: float(arm.validation.merit) - _DRIFT_COST * (abs(arm.drift or 0.0) + abs(arm.mark_gain or 0.0))
        for arm in arms
        if arm.name != BASELINE and helps(evaluations[arm.name], baseline, target, tries=len(evaluations))
    }
    # A mark can be too weak to decide a pair, and still be in nearly every answer that best-of-n picks.
    drifting = {arm.name for arm in arms if abs(arm.mark_drift or 0.0) >= MIN_DRIFT}
    for unfit in ({arm.name for arm in arms if arm.lost}, drifting):
        scores = {name: score for name, score in scores.items() if name not in unfit} or scores
    noise = {name: evaluations[name].loss.error or 0.0 for name in scores}
    better = [name for name in scores if seems_better(evaluations[name])]
    affordable = [name for name in scores if affordability(evaluations[name], budget) != Affordability.BEYOND]
    # Of several noisy arms one is usually lucky, and the test pairs would then not confirm it.
    steadiest = max(affordable, key=lambda name: scores[name] - _NOISE_COST * noise[name], default=None)
    first = max(better, key=scores.__getitem__, default=steadiest) or max(scores, key=scores.__getitem__, default=None)
    surest = min(affordable, key=noise.__getitem__, default=None)
    fallback = [surest] if first and surest and noise[surest] < noise[first] else []
    return [first, *fallback] if first else []
