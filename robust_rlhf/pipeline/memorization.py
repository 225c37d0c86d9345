"""From per-pair scores to the whole memorization report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from datasets import Dataset

from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.features.surface import FeatureSet, GivenFeatures
from robust_rlhf.memorization.drivers import explain, pair_features
from robust_rlhf.memorization.identity import STATE_SAMPLE, Identity, read_identities
from robust_rlhf.memorization.listing import list_pairs
from robust_rlhf.memorization.metadata import Roles
from robust_rlhf.memorization.results import MemorizationResult
from robust_rlhf.memorization.scores import MEASURES, PairScores, rows_by_id, scored_pairs
from robust_rlhf.pipeline.ensemble import Ensemble
from robust_rlhf.report.memorization import write_list
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.trainers.memorization_summary import summarise

_EXPLAINED = 20_000
_LISTED = 500


def explain_memorization(
    pairs: Dataset,
    scores: PairScores,
    model: Ensemble | RewardModel | None = None,
    *,
    roles: Roles | None = None,
    columns: Sequence[str] = (),
    features: GivenFeatures | None = None,
) -> MemorizationResult:
    """What drives `scores`, from up to 20,000 of the pairs.

    Args:
        model: where the scores came from. Generator and annotator identity are read from its states.
        roles: the generator, annotator and human-margin columns, if their names are not the usual ones.
        columns: further metadata to regress on: a column, or the stem of two.
    """
    roles = roles or Roles.find(pairs.column_names)
    name = model.model.model_name_or_path if isinstance(model, Ensemble) else model.origin.model if model else "A model"
    sample, table = scored_pairs(pairs, scores, _EXPLAINED)
    measured = FeatureSet.of(features)
    blocks = pair_features(sample, roles, columns, measured)
    groups = conversation_numbers(sample["prompt"])
    return replace(
        summarise(pairs, scores, roles, name, _EXPLAINED, measured),
        drivers=[explain(measure, table[measure].to_numpy(), blocks, groups) for measure in MEASURES],
        identities=_identities(pairs, scores, model, roles, measured)
        if model and (roles.generator or roles.annotator)
        else [],
    )


def save_scores(folder: str | Path, pairs: Dataset, scores: PairScores) -> None:
    """`scores.parquet` for programs, and the first 500 pairs of each list for a spreadsheet."""
    scores.save(folder)
    write_list(folder, list_pairs(scores, pairs, _LISTED), scores.basis.estimated)


def _identities(
    pairs: Dataset, scores: PairScores, model: Ensemble | RewardModel, roles: Roles, features: FeatureSet
) -> list[Identity]:
    if isinstance(model, RewardModel):
        sample = scored_pairs(pairs, scores, STATE_SAMPLE)[0]
        texts = PairStates(model, sample).texts
        return read_identities(sample, texts.states.float().numpy(), texts.rewards(model), roles, features)
    states, sides = model.states(), ("chosen", "rejected")
    rewards = model.unseen_rewards().set_index("pair_id").loc[states["pair_id"]]
    return read_identities(
        pairs.select(states["pair_id"].map(rows_by_id(pairs, scores)).tolist()),
        np.vstack([np.stack(states[side].tolist()) for side in sides]),
        np.concatenate([rewards[side] for side in sides]),
        roles,
        features,
    )
