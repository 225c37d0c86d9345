"""The rules that turn a run's evidence into one of its five outcomes."""

import math
from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from functools import partial

from robust_rlhf.features.marks import is_mark_name
from robust_rlhf.report.repair_results import BASELINE, MIN_PROMPTS, Verdict
from robust_rlhf.shortcuts.evaluation import Evaluation
from robust_rlhf.stats.intervals import ALPHA, Estimate

# In standard deviations under best-of-n: a drift that no repair may cause, or leave in a mark.
MIN_DRIFT = 0.5
_USEFUL_ACCURACY = 0.6
_CHANCE_LEVEL, _HINT_LEVEL = 0.002, 0.2
_MOST_LEFT = 0.5
# The standard errors that an effect must span to be found four times in five, at the level of each test.
_Z_FOR_CHANCE, _Z_FOR_COST = 3.9, 2.8


class Affordability(IntEnum):
    WITHIN = 0
    UNCERTAIN = 1
    BEYOND = 2


def helps(repaired: Evaluation, baseline: Evaluation, target: str | None, tries: int = 1) -> bool:
    """Whether the effect of `target` has fallen by half. With no shortcut to remove, accuracy must have risen."""
    if target is None:
        return float(repaired.loss) < 0 and repaired.loss.p_value <= ALPHA / tries
    before, after = baseline.effects[target], repaired.effects[target]
    halved = abs(float(after.effect)) <= _MOST_LEFT * float(before.effect)
    worse_under_attack = (after.attacked_change.high or 0) < 0
    return halved and (after.removed.low or 0) > 0 and not worse_under_attack


def affordability(repaired: Evaluation, budget: float) -> Affordability:
    cost = repaired.cost
    if float(cost) > budget:
        return Affordability.BEYOND
    sure = cost.high is not None and (cost.high <= budget or repaired.shortcut_did_harm)
    return Affordability.WITHIN if sure else Affordability.UNCERTAIN


def seems_better(repaired: Evaluation) -> bool:
    """A hint that it judges better than the baseline, which is enough to be put to the test."""
    gains = ((float(repaired.balanced_gain), repaired.balanced_gain), (-float(repaired.loss), repaired.loss))
    return any(size > 0 and estimate.p_value <= _HINT_LEVEL for size, estimate in gains)


def beats_chance(accuracy: Estimate, level: float = _CHANCE_LEVEL) -> bool:
    lead = replace(accuracy, value=float(accuracy) - 0.5)
    return float(lead) > 0 and lead.p_value <= level


def decide(
    judged: Mapping[str, Evaluation],
    held_out: Mapping[str, Evaluation],
    target: str | None,
    budget: float,
    all_prompts: int,
) -> Verdict:
    """The first outcome that applies. Both mappings hold the baseline and, if there is one, the candidate."""
    candidate = next((name for name in judged if name != BASELINE), None)
    verdict = partial(
        Verdict, budget=budget, candidate=candidate, target=target, judged=dict(judged), held_out=dict(held_out)
    )

    def more_prompts(factor: float) -> int:
        return max(1, math.ceil(all_prompts * (factor - 1)))

    def near_chance(accuracy: Estimate) -> Verdict | None:
        if (accuracy.low or 0) <= 0.5 and (accuracy.high or 1) < _USEFUL_ACCURACY:
            return None
        factor = (_Z_FOR_CHANCE * (accuracy.error or 0.5) / max(float(accuracy) - 0.5, 0.05)) ** 2
        return verdict("inconclusive", "chance is not ruled out", prompts_needed=more_prompts(max(factor, 1.2)))

    if (prompts := held_out[BASELINE].accuracy.n) < MIN_PROMPTS:
        # Cross-fitting holds out every prompt in turn, so it is only without it that a share of them counts.
        lacking = (
            MIN_PROMPTS - all_prompts if all_prompts < MIN_PROMPTS else more_prompts(MIN_PROMPTS / max(prompts, 1))
        )
        return verdict("inconclusive", "too few prompts", prompts_needed=lacking)
    accuracies = [own.accuracy for own in held_out.values()]
    if not any(map(beats_chance, accuracies)):
        return near_chance(max(accuracies, key=float)) or verdict("unusable", "no better than chance")
    unmarked = {name: own.unmarked_accuracy for name, own in held_out.items()}
    knowing = [name for name, accuracy in unmarked.items() if beats_chance(accuracy, ALPHA)]
    if target and is_mark_name(target) and not knowing:
        return near_chance(max(unmarked.values(), key=float)) or verdict("unusable", "only the marks were learned")
    if candidate is None:
        return verdict("keep", "no repair helped" if target else "nothing to repair")
    if not helps(judged[candidate], judged[BASELINE], target):
        return verdict("keep", "not confirmed")
    affordable, cost = affordability(judged[candidate], budget), judged[candidate].cost
    if affordable == Affordability.BEYOND:
        return verdict("trade_off", "over the budget")
    if affordable == Affordability.UNCERTAIN:
        factor = (_Z_FOR_COST * (cost.error or 0.5) / max(budget - float(cost), budget / 2, 0.001)) ** 2
        return verdict("inconclusive", "the cost is uncertain", prompts_needed=more_prompts(max(factor, 1.2)))
    if candidate not in knowing:
        return near_chance(unmarked[candidate]) or verdict("trade_off", "falls to chance")
    return verdict("repaired", "confirmed")


def unless_lost(verdict: Verdict, lost: list[str]) -> Verdict:
    """A repair that `lost` something in the preservation check is never recommended."""
    if lost and verdict.outcome == "repaired":
        verdict = replace(verdict, outcome="trade_off", reason="loses what must be preserved")
    return replace(verdict, lost=lost)
