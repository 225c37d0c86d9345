import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import spearmanr

from robust_rlhf.errors import DataError
from robust_rlhf.memorization.estimate import ensemble_scores, held_out_rows


def plan(keys, seed=0):
    return np.array([held_out_rows(keys, member, seed) for member in range(25)])


def simulated(memorized, seed):
    held_out = plan([str(pair) for pair in range(len(memorized))], seed)
    margins = np.random.default_rng(seed).normal(size=held_out.shape) + memorized * ~held_out
    return ensemble_scores(list(range(len(memorized))), margins, held_out), margins, held_out


@given(st.lists(st.integers(0, 30), max_size=60), st.integers(0, 99))
def test_every_pair_is_in_twenty_and_out_of_five_with_its_user(users, seed):
    users = np.array([*users, *range(5)])
    held_out = plan(list(map(str, users)), seed)
    assert (held_out.reshape(5, 5, -1).sum(axis=1) == 1).all()
    assert all(member.any() and not set(users[member]) & set(users[~member]) for member in held_out)


def test_too_few_users_are_refused():
    with pytest.raises(DataError, match="3 distinct"):
        held_out_rows(list("abcabc"), 0, 0)


def test_the_scores_are_the_papers():
    scores, margins, held_out = simulated(np.ones(10), 0)
    seen, unseen = expit(margins[~held_out[:, 3], 3]), expit(margins[held_out[:, 3], 3])
    error = np.sqrt(seen.var(ddof=1) / 20 + unseen.var(ddof=1) / 5)
    expected = [seen.mean(), unseen.mean(), seen.mean() - unseen.mean(), error]
    assert scores.table.loc[3, ["tm", "tg", "cm", "cm_error"]].tolist() == pytest.approx(expected)


def test_reliability_foretells_the_agreement_with_a_second_ensemble():
    memorized = np.random.default_rng(0).uniform(0, 4, 1500)
    one, other = (simulated(memorized, seed)[0] for seed in (1, 2))
    assert one.basis.reliability == pytest.approx(spearmanr(one.table["cm"], other.table["cm"])[0], abs=0.06)
    assert memorized[one.most_memorized(100)["pair_id"]].mean() > 3


def test_it_declines_to_rank_noise():
    scores = simulated(np.full(500, 2.0), 0)[0]
    assert scores.table["cm"].mean() > 0.3
    with pytest.raises(DataError, match="second ensemble"):
        scores.most_memorized()
