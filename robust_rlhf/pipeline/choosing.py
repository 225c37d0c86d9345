"""The two choices of a run: which repairs fit a diagnosis, and which arm to recommend."""

from collections.abc import Sequence

from robust_rlhf.columns import plain_name
from robust_rlhf.errors import ConfigError
from robust_rlhf.pipeline.remedies import DATA_REMEDIES, STOP
from robust_rlhf.report.repair_results import BASELINE, Arm, Diagnosis
from robust_rlhf.stats.intervals import significant

# In the order in which a combined arm applies them.
TRAINING_REPAIRS = (*DATA_REMEDIES, "reform", "crome", STOP, "offset")
REPAIRS = (*TRAINING_REPAIRS, "erasure")
# These change only the baseline's head, so every run has them.
ALWAYS = ("shaping", "length_penalty")

_DRIFT_COST = 0.1
_MERIT_BUDGET = 0.01
_MIN_REMOVED = 0.25

Steps = tuple[str, ...]


def parse_repairs(names: Sequence[str]) -> list[Steps]:
    """Each arm that is named, as its repairs in order. `auto` and the arms that every run has are left out."""
    arms = [{plain_name(part) for part in name.split("+")} for name in names]
    arms = [arm for arm in arms if len(arm) > 1 or not arm <= {"auto", "none", *ALWAYS}]
    if unknown := sorted(set().union(*arms) - set(REPAIRS)):
        raise ConfigError(f"{unknown} cannot be an arm or a part of one. Choose auto, or from: {', '.join(REPAIRS)}.")
    return [tuple(repair for repair in REPAIRS if repair in arm) for arm in arms]


def plan_arms(
    names: Sequence[str], diagnosis: Diagnosis, *, combine: bool, has_oracle: bool, epochs: float
) -> list[Steps]:
    arms = parse_repairs(names)
    if "auto" in map(plain_name, names):
        fitting = {
            "offset": bool(diagnosis.shortcuts),
            "erasure": bool(diagnosis.shortcuts),
            "crome": bool(diagnosis.shortcuts) and has_oracle,
            "deduplicate": diagnosis.repeated_pairs > 0,
            "drop_mislabelled": diagnosis.memorizes,
            "downweight_memorized": diagnosis.memorizes and epochs >= 2,
            STOP: diagnosis.memorizes and epochs >= 2,
        }
        arms += [(repair,) for repair, fits in fitting.items() if fits]
        arms += [("offset", "erasure")] if diagnosis.shortcuts and combine else []
    if combine:
        used = {repair for arm in arms for repair in arm}
        # Pairs that are dropped have no weight left to lower.
        used -= {"downweight_memorized"} if "drop_memorized" in used else set()
        arms.append(tuple(repair for repair in REPAIRS if repair in used))
    return sorted(filter(None, dict.fromkeys(arms)), key=len)


def recommend(arms: Sequence[Arm]) -> tuple[str, str]:
    """The arm's name and the reason. An arm must gain merit beyond chance, or shed reliance and keep its merit."""
    standings = {arm.name: arm.validation for arm in arms}
    before = standings.pop(BASELINE)
    changed = significant({name: standing.merit_change for name, standing in standings.items()})
    gaining = {name for name in changed if float(standings[name].merit_change) > 0}
    shedding = {
        name
        for name, standing in standings.items()
        if abs(float(standing.reliance)) <= (1 - _MIN_REMOVED) * float(before.reliance)
        and float(standing.merit_change) >= -_MERIT_BUDGET
    }
    if not (fit := [name for name in standings if name in gaining | shedding]):
        shed = ", or shed a quarter of its reliance at no cost" if before.reliance.value else ""
        return BASELINE, f"No repair beat the baseline: none gained merit beyond chance on the validation pairs{shed}."
    drifts = {arm.name: arm.drift or 0.0 for arm in arms}
    name = max(fit, key=lambda name: float(standings[name].merit) - _DRIFT_COST * abs(drifts[name]))
    best = standings[name]
    drift = f", and best-of-n's drift from {drifts[BASELINE]:+.2f} to {drifts[name]:+.2f} standard deviations"
    return name, (
        f"Of {len(standings)} repairs it did best on the validation part. Its merit, or how well it predicts what the "
        f"shortcuts leave unexplained in the labels, went from {float(before.merit):.2f} to {float(best.merit):.2f}"
        f"{drift if drifts[BASELINE] else ''}."
    )
