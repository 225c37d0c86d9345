from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf.auditing.reliance import measure_reliance
from robust_rlhf.drift.meter import length_controlled_win_rate
from robust_rlhf.stats.accuracy import accuracy, balanced_mean, balanced_share, wins
from robust_rlhf.stats.effects import best_of_n_shift, best_of_n_weights, residual
from robust_rlhf.stats.intervals import Estimate, difference, mean, share, significant, spearman


def test_intervals_cover_the_truth_only_when_prompts_are_resampled():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 8)
    samples = [rng.normal(size=60)[groups] + rng.normal(size=480) / 3 for _ in range(1000)]
    by_prompt, by_row = (np.mean([e.low < 0 < e.high for e in (mean(s, g) for s in samples)]) for g in (groups, None))
    assert 0.925 < by_prompt < 0.975
    assert by_row < 0.7


def test_five_of_five_is_what_the_exact_test_says():
    exact, found = scipy.stats.binomtest(5, 5), accuracy(np.ones(5))
    assert (found.low, found.high) == pytest.approx(exact.proportion_ci())
    assert found.p_value == mean(np.ones(5)).p_value == mean(np.full(5, 0.3)).p_value == exact.pvalue == 0.0625
    assert accuracy(np.ones(40), np.repeat(range(5), 8)) == found
    assert difference(found, accuracy(np.ones(9))).low < -0.1


def test_no_change_on_a_few_prompts_does_not_rule_out_a_loss():
    few, many = mean(np.zeros(20)), mean(np.zeros(2000))
    assert few.low < -0.1 < -0.01 < many.low < 0 < many.high < 0.01 < 0.1 < few.high


@pytest.mark.parametrize("gains", range(10))
def test_a_few_gains_and_no_loss_are_significant_when_the_sign_test_says_so(gains):
    found = mean(1.0 * (np.arange(100) < gains))
    assert (found.low > 0) == (found.p_value < 0.05) == (gains >= 6)


@pytest.mark.parametrize("effect", [0.3, 1.0])
def test_the_same_effect_on_fifty_prompts_is_significant_among_many(effect):
    others = {str(number): mean(np.zeros(50)) for number in range(100)}
    assert significant({"same": mean(np.full(50, effect)), **others}) == {"same"}


@pytest.mark.parametrize(("prompts", "pairs", "truth"), [(5, 1, 0.8), (30, 1, 0.97), (12, 6, 0.9), (40, 4, 0.5)])
def test_intervals_of_shares_and_their_differences_cover_the_truth(prompts, pairs, truth):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(prompts), pairs)
    covered = []
    for _ in range(300):
        # A prompt's pairs have its difficulty in common. The second model loses a tenth of the first one's wins.
        before = 1.0 * (rng.random(len(groups)) < rng.beta(2 * truth, 2 * (1 - truth), prompts)[groups])
        after = before * (rng.random(len(groups)) > 0.1)
        level, change = share(before, groups), mean(after - before, groups)
        covered.append([level.low <= truth <= level.high, change.low <= -truth / 10 <= change.high])
    assert (np.mean(covered, axis=0) > 0.93).all()
    assert truth != 0.5 or (np.mean(covered, axis=0) < 0.99).all()


def test_a_balanced_accuracy_is_as_doubtful_as_its_smaller_side():
    gaps = np.array([1.0] * 200 + [-1.0] * 5)
    assert balanced_share(np.ones(205), gaps).low < 0.85 < accuracy(np.ones(205)).low


def test_what_cannot_be_measured_is_not_zero():
    assert f"{mean([np.nan, np.nan])}" == f"{mean([])}" == "not measured"


def test_the_correction_drops_a_marginal_result_among_many():
    marginal, null = Estimate(2.2, error=1.0, n=500), Estimate(0.1, error=1.0, n=500)
    assert significant({"a": marginal}) == {"a"}
    assert significant({"a": marginal, "b": null, "c": null, "d": Estimate(6.0, error=1.0, n=500)}) == {"d"}


def test_spearman_matches_scipy():
    x, y = np.random.default_rng(0).integers(0, 5, (2, 50))
    assert spearman(x, y).value == pytest.approx(scipy.stats.spearmanr(x, y).statistic)


def test_always_picking_the_longer_answer_has_a_balanced_accuracy_of_a_half():
    gaps = np.array([1.0] * 9 + [-1.0])
    assert balanced_mean(wins(gaps), gaps).value == 0.5


def test_best_of_two_on_a_worked_example():
    assert best_of_n_weights(np.array([[0.1, 0.5, 0.3, 0.9]]), 2)[0] @ [1, 2, 0, -1] == pytest.approx(1 / 6)


@given(st.lists(st.integers(0, 3), min_size=3, max_size=6), st.integers(1, 3))
def test_best_of_n_equals_trying_every_subset(rewards, n):
    expected = np.zeros(len(rewards))
    for subset in combinations(range(len(rewards)), n):
        best = [i for i in subset if rewards[i] == max(rewards[j] for j in subset)]
        expected[best] += 1 / len(best)
    assert best_of_n_weights(np.array([rewards], float), n)[0] == pytest.approx(expected / expected.sum())


def test_a_missing_reward_stays_missing():
    assert np.isnan(best_of_n_weights(np.array([[-3, -2, np.nan, -4]]), 2)).all()


def test_what_rounds_to_zero_is_written_without_a_minus_sign():
    estimate = Estimate(-1e-10, -0.3, 0.001)
    assert f"{estimate:+.2f}" == "+0.00 [-0.30, +0.00]"
    assert f"{estimate:.0%}" == "0% [-30%, 0%]"
    assert f"{Estimate(0.5):6.2f}" == "  0.50"


def test_two_samples_that_do_not_overlap_are_as_significant_as_a_permutation_test_allows():
    exact = scipy.stats.mannwhitneyu(np.arange(8) + 1000, np.arange(8), method="exact").pvalue
    assert exact <= difference(mean(np.arange(8) + 1000), mean(np.arange(8))).p_value < 2 * exact


def test_the_interval_of_a_share_stays_between_none_and_all():
    won, extra = np.array([1.0, *[0.0] * 6]), np.arange(7.0)
    for outcomes in (won, 1 - won):
        misled = measure_reliance(np.r_[2 * outcomes - 1, np.full(40, 9)], pd.DataFrame({"f": [-1] * 7 + [1] * 40}))[0]
        for found in (misled.wrong_way_accuracy, length_controlled_win_rate(outcomes, extra - 3, np.arange(7))):
            assert 0 <= found.low < found.high <= 1
    assert mean(won).low < 0


def test_the_shift_under_best_of_n_follows_what_the_reward_favours():
    rewards, values = np.array([[1.0, 2, 3], [5, 5, 5]]), np.array([[0.0, 0, 3], [0, 0, 3]])
    assert best_of_n_shift(rewards, np.stack([values, -values])) == pytest.approx(np.array([[2, 0], [-2, 0]]))


def test_controls_are_regressed_out_whatever_their_scale_and_missing_values_stay_missing():
    small, large, own = np.linalg.qr(np.random.default_rng(0).normal(size=(50, 3)))[0].T
    controls = 1e-3 * small, np.column_stack([1e9 * large, large, 0 * large])
    assert residual(own + small - large, *controls) == pytest.approx(own)
    assert residual(own) == pytest.approx(own)
    assert residual(np.array([2, np.nan, 4]), np.array([1, 7, 2])) == pytest.approx([0, np.nan, 0], nan_ok=True)
