"""Memorization by how strongly people preferred the winner. The model's own margin never stands in for theirs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from robust_rlhf.memorization.scores import MEASURES
from robust_rlhf.stats.intervals import Estimate, mean, spearman

_MAX_BUCKETS = 5


@dataclass(frozen=True)
class Bucket:
    """The pairs whose human margin is from `low` to `high`, and their mean `tm`, `tg` and `cm`."""

    low: float
    high: float
    pairs: int
    means: dict[str, Estimate]

    @property
    def label(self) -> str:
        return f"{self.low:.3g}" if self.low == self.high else f"{self.low:.3g} to {self.high:.3g}"


@dataclass(frozen=True)
class MarginBuckets:
    """`trends` holds each measure's Spearman correlation with the human margin."""

    buckets: list[Bucket]
    trends: dict[str, Estimate]


def margin_buckets(scores: pd.DataFrame, human_margins: Sequence[object], groups: np.ndarray) -> MarginBuckets | None:
    """None if every pair has the same margin, as with plain wins and losses."""
    margins = pd.to_numeric(pd.Series(human_margins, dtype=object), errors="coerce").abs().astype(float)
    if margins.nunique() < 2:
        return None
    # Equal margins share a rank, and so a bucket.
    few = margins.nunique() <= _MAX_BUCKETS
    bucket = margins if few else np.ceil(margins.rank(pct=True) * (_MAX_BUCKETS - 1))
    buckets = []
    for _, inside in margins.groupby(bucket):
        means = {name: mean(scores[name].to_numpy()[inside.index], groups[inside.index]) for name in MEASURES}
        buckets.append(Bucket(float(inside.min()), float(inside.max()), len(inside), means))
    return MarginBuckets(buckets, {name: spearman(margins, scores[name], groups) for name in MEASURES})
