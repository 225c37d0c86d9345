import numpy as np
import pandas as pd
import pytest

from robust_rlhf.data.pairs import strengths
from robust_rlhf.memorization.drivers import Roles, explain, margin_buckets, pair_features, read_identities
from tests import tiny

COUNT = 300


@pytest.fixture(scope="module")
def pairs():
    rng, pairs = np.random.default_rng(0), tiny.pairs(COUNT)
    for name, levels in {"model_a": "abc", "model_b": "abc", "wave": "xyz", "rater": "rstu"}.items():
        pairs = pairs.add_column(name, rng.choice(list(levels), COUNT).tolist())
    return pairs


@pytest.mark.parametrize("size", [0.0, 1.5])
def test_planted_drivers_are_found_and_noise_gives_none(pairs, size):
    table = pairs.to_pandas()
    planted = 1.0 * (table["model_a"] == "a") - (table["model_b"] == "a") + (table["wave"] == "z")
    values = size * planted.to_numpy() + np.random.default_rng(1).normal(size=COUNT)
    drivers = explain("cm", values, pair_features(pairs, Roles.find(pairs.column_names)), np.arange(COUNT))
    assert set(drivers.top()) == ({"model", "wave"} if size else set())
    assert (drivers.r2.low > 0.3) if size else (drivers.r2.value < 0.02)


@pytest.mark.parametrize("size", [0.0, 1.0])
def test_scores_beside_chosen_and_rejected_are_the_human_margin(pairs, size):
    rng = np.random.default_rng(0)
    gaps = rng.integers(0, 4, COUNT)
    rated = pairs.add_column("score_chosen", (5 + gaps).tolist()).add_column("score_rejected", [5] * COUNT)
    scores = pd.DataFrame(dict.fromkeys(["tm", "tg", "cm"], rng.normal(size=COUNT) - size * gaps))
    name = Roles.find(rated.column_names).human_margin
    found = margin_buckets(scores, strengths(rated, name), np.arange(COUNT))
    assert [bucket.low for bucket in found.buckets] == [0, 1, 2, 3]
    assert (found.trends["cm"].high < 0) == bool(size)


def test_too_few_pairs_are_not_explained():
    assert explain("cm", np.arange(20.0), {"x": np.arange(20.0)[:, None]}, np.arange(20)).r2.value is None


def test_a_generator_in_the_states_is_read_and_an_absent_annotator_is_not(pairs):
    states = np.random.default_rng(0).normal(size=(2 * COUNT, 8))
    states[:, :3] += 3 * pd.get_dummies([*pairs["model_a"], *pairs["model_b"]]).to_numpy()
    generator, annotator = read_identities(pairs, states, states[:, 0], Roles.find(pairs.column_names))
    assert generator.from_states.low > 0.9 and generator.reward_share.low > 0.5
    assert generator.from_surface.value < 0.45
    assert annotator.from_states.low < 0.25 and annotator.reward_share.value < 0.01


def test_buckets_follow_the_human_margin_and_never_replace_it():
    scores = pd.DataFrame({"tm": np.linspace(0, 1, 40), "tg": 0.5, "cm": np.nan})
    graded = margin_buckets(scores, [1] * 20 + [3] * 19 + [None], np.arange(40))
    assert [(bucket.label, bucket.pairs) for bucket in graded.buckets] == [("1", 20), ("3", 19)]
    assert graded.trends["tm"].low > 0.5 and graded.buckets[0].means["cm"].value is None
    assert [bucket.pairs for bucket in margin_buckets(scores, list(range(40)), np.arange(40)).buckets] == [10] * 4
    assert margin_buckets(scores, [2] * 40, np.arange(40)) is None
