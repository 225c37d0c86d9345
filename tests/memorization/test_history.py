import math

import pandas as pd
import pytest

from robust_rlhf.memorization.scores import PairHistory


def test_forgetting_and_cumulative_loss_by_hand_and_after_reloading(tmp_path):
    history = PairHistory()
    for step, margins in enumerate([(1.0, -1.0, 1.0), (-1.0, 2.0, -1.0), (1.0, 3.0, 1.0)]):
        history.record(
            pd.DataFrame({"pair_id": list("abt"), "tie": [False, False, True], "step": step, "margin": margins})
        )
    history.record_final("abt", [-0.5, 4.0, -1.0])
    history.save(tmp_path / "history.parquet", {})
    table = PairHistory.load(tmp_path / "history.parquet").table()
    pd.testing.assert_frame_equal(table, history.table())
    right, wrong = math.log1p(math.exp(-1)), math.log1p(math.e)
    assert table["forgetting"].tolist() == [2, 0, 0]
    assert table["cumulative_loss"][[0, 2]].tolist() == pytest.approx([2 * right + wrong, 1.5 * (right + wrong)])
