"""Which shortcuts a reward model has learned."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from robust_rlhf.features.tool_use import TOOL_FEATURES
from robust_rlhf.shortcuts.discovery.findings import DiscoveryResult, MarkFinding
from robust_rlhf.shortcuts.reliance import MIN_LOGITS, MIN_PAIRS, label_association
from robust_rlhf.stats.intervals import ALPHA, Estimate, gap_correlation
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
class Diagnosis:
    """From the validation part. `gap` is accuracy on seen pairs minus accuracy there.

    `discovery` is from the training part. Those of its marks that are repaired are among the `shortcuts`.
    """

    shortcuts: list[Shortcut]
    gap: Estimate
    memorizes: bool
    repeated_pairs: int
    discovery: DiscoveryResult | None = None

    @property
    def findings(self) -> dict[str, MarkFinding]:
        return {finding.mark.name: finding for finding in self.discovery.findings} if self.discovery else {}

    def describe(self, feature: str) -> str:
        """A mark's quoted text, or any other feature's name."""
        return str(self.findings[feature].mark) if feature in self.findings else feature

    @property
    def directions(self) -> dict[str, int]:
        """1 for each shortcut that the baseline pays for, and -1 for each that it punishes."""
        found = self.findings
        sizes = {s.feature: found[s.feature].effect if s.feature in found else s.model for s in self.shortcuts}
        return {name: -1 if float(size) < 0 else 1 for name, size in sizes.items()}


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
