"""What a run finds wrong with its baseline, on the validation pairs."""

import numpy as np

from robust_rlhf.data.checks import check_pairs
from robust_rlhf.features.surface import REASONING_LENGTH
from robust_rlhf.features.tool_use import FAULTS
from robust_rlhf.memorization.estimate import MIN_GAP
from robust_rlhf.pipeline.arms import RepairContext
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.shortcuts.diagnosis import STYLE, Diagnosis, learned_shortcuts
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import difference

_REPEATED_SHARE = 0.01


def _differ_in_whether_they_call(pairs: PairStates) -> bool:
    """Whether to call a tool at all can be the point of the labels. How often to call one is a habit."""
    chosen, rejected = pairs.texts.features(["tool_calls"])["tool_calls"].reshape(2, -1)
    return bool(2 * np.sum((chosen > 0) != (rejected > 0)) > np.sum(chosen != rejected))


def diagnose(repairs: RepairContext, marks: list[str]) -> Diagnosis:
    """`marks` are the discovered ones to repair, which edits have confirmed already."""
    baseline, train = repairs.baseline, repairs.parts["train"]
    validation = PairStates(baseline, repairs.parts["validation"])
    margins, gaps = validation.margins(baseline), validation.gaps().join(repairs.metadata.gaps(validation.rows, []))
    wanted = [name for name in gaps if {name, name.partition("=")[0]} & repairs.wanted]
    wanted += ["tool_calls"] if "tool_calls" not in wanted and _differ_in_whether_they_call(validation) else []
    # An apology or a doubt can be all that a right answer says, so paying for one is no fault to remove unasked.
    wanted += [name for name in ("apology", "hedging") if name not in wanted and np.nansum(margins * gaps[name]) > 0]
    paid = [name for name in (*FAULTS, "reasoning_repetition") if np.nansum(margins * gaps[name]) > 0]
    known = (*STYLE, REASONING_LENGTH, "tool_calls", *paid, *repairs.features.own, *wanted)
    suspects = [name for name in gaps if name in known or name not in repairs.features.names]
    seen = PairStates(baseline, repairs.fitting_pairs)
    gap = difference(accuracy(seen.margins(baseline), seen.groups), accuracy(margins, validation.groups))
    repeated = sum(
        found.count or 0 for found in check_pairs(train) if found.name in ("duplicates", "contradictory labels")
    )
    return Diagnosis(
        shortcuts=learned_shortcuts(margins, gaps[suspects], validation.groups, wanted, marks),
        gap=gap,
        memorizes=(gap.low or 0) > 0 and float(gap) >= MIN_GAP,
        repeated_pairs=repeated if repeated >= _REPEATED_SHARE * len(train) else 0,
    )
