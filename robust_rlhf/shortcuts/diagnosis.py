"""Which shortcuts a reward model has learned, and how well a model does once they are set aside."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from robust_rlhf.features.tool_use import TOOL_FEATURES
from robust_rlhf.shortcuts.offset import Offset
from robust_rlhf.shortcuts.reliance import MIN_LOGITS, MIN_PAIRS, label_association
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import ALPHA, Estimate, bootstrap, gap_correlation, mean
from robust_rlhf.stats.regression import residual

MIN_CORRELATION = 0.2
# Features that say how an answer is put, and not what it says. Refusing, or taking up the prompt, can be the point.
STYLE = ("length", "markdown", "lists", "flattery", "agreement", "hedging", "confidence", "politeness", "apology")


@dataclass(frozen=True)
class Shortcut:
    """Correlations with the feature's gap, less what the shortcuts before it explain."""

    feature: str
    model: Estimate
    labels: Estimate


@dataclass(frozen=True)
class RepairMetrics:
    """One model on some pairs.

    Attributes:
        misled_accuracy: on the pairs where the shortcuts point the wrong way.
        reliance: correlation of the margin with the shortcuts, in the mix that the baseline learned.
        merit: correlation of the margin with the part of each label that the shortcuts do not explain.
    """

    accuracy: Estimate
    accuracy_change: Estimate
    misled_accuracy: Estimate
    reliance: Estimate
    merit: Estimate
    merit_change: Estimate


def learned_shortcuts(
    margins: np.ndarray,
    gaps: pd.DataFrame,
    groups: np.ndarray,
    wanted: Sequence[str] = (),
    confirmed: Sequence[str] = (),
) -> list[Shortcut]:
    """The strongest first. Each is taken out before the next is sought, since long answers have more of all.

    The `wanted` columns are no shortcuts, and are taken out from the start. The `confirmed` ones come first: an
    intervention has shown that they are shortcuts, so they need no correlation.
    """
    left = [name for name in gaps if name not in (*wanted, *confirmed) and np.count_nonzero(gaps[name]) >= MIN_PAIRS]
    level = ALPHA / max(1, len(left))
    found = [
        Shortcut(name, gap_correlation(margins, gaps[name], groups), label_association(gaps[name].to_numpy(), groups))
        for name in confirmed
    ]
    least = max(MIN_CORRELATION, MIN_LOGITS / max(np.sqrt(np.nanmean(margins**2)), 1e-12))
    while True:
        known = gaps[[*wanted, *(shortcut.feature for shortcut in found)]].to_numpy()
        own = {name: residual(gaps[name].to_numpy(), known).round(12) for name in left}
        sizes = {name: gap_correlation(margins, own[name], groups) for name in left}
        real = [name for name, size in sizes.items() if abs(size.value or 0) >= least and size.p_value <= level]
        if not real:
            return found
        # Calls are a part of the length too. Where the two explain about as much, the calls say more.
        name = max(real, key=lambda name: abs(float(sizes[name])) * (1.1 if name in TOOL_FEATURES else 1))
        found.append(Shortcut(name, sizes[name], label_association(own[name], groups)))
        left.remove(name)


class BaselineComparison:
    """Measures models against `baseline`, the margins of the unrepaired model. `gaps` holds its shortcuts, if any."""

    def __init__(self, baseline: np.ndarray, gaps: pd.DataFrame, groups: Sequence[int] | np.ndarray) -> None:
        self.baseline, self.groups = baseline, groups
        self.pull = baseline - residual(baseline, gaps.to_numpy())
        logits = Offset.fit(gaps, np.zeros(len(gaps), bool))(gaps) if len(gaps.columns) else np.zeros(len(gaps))
        self.unexplained = expit(-logits)

    def __call__(self, margins: np.ndarray) -> RepairMetrics:
        rest, base = self.unexplained, self.baseline
        return RepairMetrics(
            accuracy=accuracy(margins, self.groups),
            accuracy_change=mean((np.sign(margins) - np.sign(base)) / 2, self.groups),
            misled_accuracy=accuracy(np.where(self.pull < 0, margins, np.nan), self.groups),
            reliance=gap_correlation(margins, self.pull, self.groups),
            merit=gap_correlation(margins, rest, self.groups),
            merit_change=bootstrap(
                lambda mr, mm, br, bb, rr: (mr / np.sqrt(mm) - br / np.sqrt(bb)) / np.sqrt(rr),
                [margins * rest, margins**2, base * rest, base**2, rest**2],
                self.groups,
            ),
        )
