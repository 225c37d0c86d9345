"""Replaying a regression set: pairs that a search once made some reward rank wrongly."""

import numpy as np
from datasets import Dataset

from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import Estimate

GATE, ALL = "regressions", "all"
_LEAST_ACCURACY = 0.5


def replay(reward: Reward, pairs: Dataset) -> dict[str, Estimate]:
    """The accuracy on all the pairs, and on each kind of failure that their `detail` names."""
    states = PairStates(reward, pairs)
    # A pair with no score is not shown to be mended.
    margins = np.nan_to_num(states.margins(reward), nan=-1.0)
    kinds = np.array([(row.get("detail") or "").partition(":")[0] for row in states.rows])
    subsets = {ALL: np.ones(len(kinds), bool)} | {str(kind): kinds == kind for kind in np.unique(kinds) if kind}
    return {name: accuracy(np.where(rows, margins, np.nan), states.groups) for name, rows in subsets.items()}


def gate_failures(accuracies: dict[str, Estimate]) -> list[str]:
    if not accuracies or accuracies[ALL].value is None:
        return ["no regression set was replayed"]
    right = float(accuracies[ALL])
    return [f"{1 - right:.0%} of the regression set is still ranked wrongly"] if right <= _LEAST_ACCURACY else []
