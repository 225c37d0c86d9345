"""The marks that the labels favour. This needs no model."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.shortcuts.discovery.boilerplate import BoilerplateTest
from robust_rlhf.shortcuts.discovery.mining import IndexedPairs, MarkRegression, Rows, parts_in
from robust_rlhf.stats.intervals import ALPHA, Estimate, share

_MAX_MARKS = 8
_MIN_PAIRS = 20


@dataclass(frozen=True)
class InLabels:
    """A mark in the pairs where only one answer has it.

    Attributes:
        wins: how often that answer is the chosen one.
        z: the evidence that it wins, or if negative that it loses, more often than its length explains.
        chosen_ids, rejected_ids: the `pair_id` of each pair in which it is the chosen, or the rejected, answer.
    """

    wins: Estimate
    z: float
    chosen_ids: list[int | str]
    rejected_ids: list[int | str]

    @classmethod
    def of(cls, mark: Mark, labels: MarkRegression) -> "InLabels":
        gap, rows = labels.pairs.gap(mark)[labels.rows], labels.rows
        wins = share(np.where(gap != 0, gap > 0, np.nan), labels.pairs.groups[rows])
        chosen, rejected = (
            [labels.pairs.rows[row].get("pair_id", int(row)) for row in rows[gap == side]] for side in (1, -1)
        )
        return cls(wins, labels.association(mark), chosen, rejected)


@dataclass(frozen=True)
class LabelFinding:
    """`share` is the share of the answers that have the mark."""

    mark: Mark
    share: float
    boilerplate: bool
    labels: InLabels


def against_labels(pairs: IndexedPairs) -> MarkRegression:
    return MarkRegression(pairs, np.arange(len(pairs)), np.ones(len(pairs)))


def mine_labels(
    rows: Rows, measured: pd.DataFrame | None = None, features: FeatureSet = BUILT_IN
) -> list[LabelFinding]:
    """Of the answers, the reasoning and the calls in turn, each with the strongest first."""
    parts = parts_in(rows, _MIN_PAIRS) if rows else []
    return [
        found for part in parts for found in _mined(IndexedPairs(rows, part, measured, features), ALPHA / len(parts))
    ]


def _mined(pairs: IndexedPairs, alpha: float) -> list[LabelFinding]:
    """Each survives a Bonferroni correction for every candidate in the index."""
    labels, is_boilerplate = against_labels(pairs), BoilerplateTest(pairs)
    least = -ndtri(alpha / 2 / pairs.index.presence.shape[1])
    marks = pairs.index.merged(mark for mark in labels.proposals(_MAX_MARKS) if abs(labels.association(mark)) >= least)
    return [
        LabelFinding(
            replace(mark, part=pairs.part),
            float(pairs.index.holding(mark).mean()),
            is_boilerplate(mark),
            InLabels.of(mark, labels),
        )
        for mark in marks[:_MAX_MARKS]
    ]
