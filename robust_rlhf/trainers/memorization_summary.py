"""The part of a memorization report that is cheap enough for every save."""

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.data.strengths import strengths
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import BUILT_IN, FeatureSet
from robust_rlhf.memorization.buckets import margin_buckets
from robust_rlhf.memorization.listing import list_pairs
from robust_rlhf.memorization.metadata import Roles
from robust_rlhf.memorization.results import Heuristic, MemorizationResult
from robust_rlhf.memorization.scores import MEASURES, PairScores, scored_pairs
from robust_rlhf.shortcuts.reliance import MIN_PAIRS, measure_reliance
from robust_rlhf.stats.intervals import level, mean

_LISTED, _POINTS = 20, 2000


def summarise(
    pairs: Dataset | None, scores: PairScores, roles: Roles, model: str, most: int, features: FeatureSet = BUILT_IN
) -> MemorizationResult:
    """All but the drivers and identities, from up to `most` pairs. `pairs` is None for a stream."""
    table, by_margin, heuristics = scores.table, None, []
    has_text = pairs is not None and "chosen" in pairs.column_names
    groups = np.arange(len(table))
    if pairs is not None:
        sample, table = scored_pairs(pairs, scores, most)
        rows = list(
            sample.remove_columns([name for name in sample.column_names if name.endswith("_ids")] if has_text else [])
        )
        texts = [pair_texts(row) for row in rows] if has_text else []
        groups = conversation_numbers(text[0] for text in texts) if texts else np.arange(len(rows))
        if roles.human_margin:
            by_margin = margin_buckets(table, strengths(rows, roles.human_margin), groups)
        names = [*(features.names if has_text else []), *filter(None, [roles.generator])]
        heuristics = _heuristics(table, PairFeatures.resolve(names, rows, features).gaps(rows, texts), groups)
    drawn = table.sample(min(len(table), _POINTS), random_state=0).dropna(subset="tm").round({"tg": 3, "tm": 3})
    return MemorizationResult(
        model=model,
        basis=scores.basis,
        pairs=len(scores.table),
        unscored=0 if pairs is None else max(0, len(pairs) - len(scores.table)),
        means={name: mean(table[name], groups) for name in MEASURES}
        | {name: level(table[name], groups) for name in ("seen_accuracy", "unseen_accuracy")},
        by_margin=by_margin,
        heuristics=heuristics,
        mislabelled=len(scores.likely_mislabelled()) if scores.generalises else None,
        listed=list_pairs(scores, pairs if has_text else None, _LISTED),
        points=list(zip(drawn["tg"].tolist(), drawn["tm"].tolist(), strict=True)),
        drivers=[],
        identities=[],
    )


def _heuristics(scores: pd.DataFrame, gaps: pd.DataFrame, groups: np.ndarray) -> list[Heuristic]:
    unseen = scores["unseen_margin"].notna().to_numpy()
    found = []
    for reliance in measure_reliance(scores["unseen_margin"].to_numpy()[unseen], gaps[unseen], groups[unseen]):
        if reliance.model.value is not None and np.count_nonzero(gaps[reliance.feature][unseen]) >= MIN_PAIRS:
            pull = gaps[reliance.feature].to_numpy() * float(reliance.model)
            along, against = (mean(scores["cm"].where(side), groups) for side in (pull > 0, pull < 0))
            found.append(Heuristic(reliance, along, against))
    return sorted(found, key=lambda one: (not one.reliance.alarm, -abs(float(one.reliance.model))))
