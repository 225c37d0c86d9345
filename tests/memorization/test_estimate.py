from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from scipy.stats import spearmanr

from robust_rlhf.errors import DataError
from robust_rlhf.memorization.estimate import estimate_memorization, load_scores, path_summary
from robust_rlhf.memorization.scores import PairHistory


def history_of(probabilities, position=None, final=True):
    """`probabilities` has one row a pair: each epoch's, and then the final one."""
    *epochs, last = logit(np.clip(probabilities, 1e-6, 1 - 1e-6)).T
    ids, history = np.arange(len(last)), PairHistory()
    steps = ids + 1 if position is None else 1 + np.round(159 * position).astype(int)
    for epoch, margins in enumerate(epochs):
        history.record(
            pd.DataFrame({"pair_id": ids, "tie": False, "step": steps + epoch * steps.max(), "margin": margins})
        )
    if final:
        history.record_final(ids, last)
    return history.table()


def test_the_two_terms_by_hand():
    paths = [[0.2, 0.5, 0.9], [0.8, 0.6, 0.7]]
    assert path_summary(history_of(paths)).to_numpy() == pytest.approx(
        np.array([[0.5, 0.4, 1.0, 0.9], [1, 0.7, 0.6, 0.7]])
    )
    assert path_summary(history_of(paths, final=False))["travel"].tolist() == pytest.approx([0.6, 0.5])


def test_a_pair_that_was_fitted_against_the_models_belief_comes_first():
    paths = np.tile([[0.8, 0.9, 0.95, 0.97], [0.4, 0.6, 0.8, 0.9]], (1000, 1))
    paths[150] = [0.1, 0.1, 0.6, 0.95]
    scores = estimate_memorization(history_of(paths))
    assert scores.most_memorized(1)["pair_id"].tolist() == [150]


@pytest.mark.parametrize(
    ("path", "reason"), [([0.3, 0.9], "every pair twice"), ([0.7, 0.8, 0.9, 0.95], "not clearly higher")]
)
def test_it_declines_after_one_epoch_and_where_nothing_is_memorized(path, reason):
    scores = estimate_memorization(history_of(np.tile(path, (100, 1))))
    assert reason in scores.basis.declined
    assert scores.table["cm"].isna().all()


def test_one_run_does_not_rank_a_small_set_and_five_do(tmp_path):
    history = history_of(np.tile([[0.8, 0.9, 0.95, 0.97], [0.4, 0.4, 0.8, 0.9]], (450, 1)))
    one, five = estimate_memorization(history), estimate_memorization(*[history] * 5)
    assert one.table["cm"].isna().all() and one.table["tg"].notna().all()
    assert len(five.most_memorized(3)) == 3
    # As an earlier release stored it.
    replace(five, basis=replace(five.basis, models=1)).save(tmp_path)
    for scores in (one, load_scores(tmp_path)):
        with pytest.raises(DataError, match="--members 5"):
            scores.most_memorized()


def test_a_folder_with_no_history_is_named(tmp_path):
    with pytest.raises(DataError, match="watch_memorization"):
        load_scores(tmp_path)


def test_the_agreement_that_we_quote(public_data):
    def runs(epochs, final=True):
        table = pd.read_csv(public_data / f"memorization_reference/epochs{epochs}.csv.gz")
        columns = [(table.filter(regex=f"run{run}_(epoch|final)"), table[f"run{run}_position"]) for run in range(4)]
        return table["tm"] - table["tg"], [
            history_of(path.to_numpy(), place.to_numpy(), final) for path, place in columns
        ]

    truth, histories = runs(3)
    assert np.mean([spearmanr(estimate_memorization(one).table["cm"], truth)[0] for one in histories]) > 0.625
    assert spearmanr(estimate_memorization(*histories).table["cm"], truth)[0] > 0.72
    assert estimate_memorization(*runs(1)[1]).basis.declined
    assert np.mean([spearmanr(estimate_memorization(one).table["cm"], truth)[0] for one in runs(3, False)[1]]) > 0.595


def test_a_pair_that_was_only_met_once_has_no_tm():
    history = history_of(np.tile([0.3, 0.9], (100, 1))).assign(final_margin=np.nan)
    assert estimate_memorization(history).table[["tm", "seen_accuracy"]].isna().all(axis=None)
