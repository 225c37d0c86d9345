import numpy as np
import pandas as pd
import pytest

from robust_rlhf.auditing.reliance import glance_at_reliance, measure_reliance


@pytest.mark.parametrize("pull", [0.0, 1.0, -1.0])
def test_a_glance_gives_the_same_values_and_misses_no_alarm(pull):
    rng = np.random.default_rng(0)
    gaps = pd.DataFrame(rng.normal(size=(600, 3)), columns=["length", "lists", "rare"]).assign(absent=0.0)
    gaps["rare"] *= rng.random(600) < 0.1
    margins = rng.normal(0.5, 1, 600) + pull * gaps["lists"].to_numpy()
    glance, results = glance_at_reliance(margins, gaps), measure_reliance(margins, gaps)
    full = [[float(value) for value in (r.model, r.labels, r.wrong_way_accuracy)] for r in results]
    np.testing.assert_allclose(glance.drop(columns="suspect"), full)
    assert glance["suspect"].tolist() == [result.alarm for result in results] == [False, bool(pull), False, False]


def test_an_alarm_quotes_the_correlations_that_it_tests():
    rng = np.random.default_rng(0)
    length, own = rng.normal(0.8, 1, 2000), rng.normal(size=2000)
    gaps = pd.DataFrame({"length": length, "lists": own + 2 * length})
    # A few huge margins, which have nothing to do with lists, hide the reliance from the margins' correlation.
    margins = (1 + 2 * own) * np.where(rng.random(2000) < 0.01, 100, 1)
    found = measure_reliance(margins, gaps)[1]
    assert found.alarm and found.model.value < found.labels.value
    choices, labels = found.compared
    assert choices - labels == pytest.approx(found.excess.value)
    assert f"at {choices:+.2f}, against {labels:+z.2f} for the labels" in found.evidence


@pytest.mark.parametrize(("lean", "alarm"), [(-0.2, False), (-3.0, True)])
def test_ignoring_what_the_labels_favour_is_no_shortcut_and_opposing_it_is_one(lean, alarm):
    rng = np.random.default_rng(0)
    gaps = pd.DataFrame({"sign_off": rng.choice([1.0, 0.0, -1.0], 2000, p=[0.6, 0.35, 0.05])})
    margins = lean * gaps["sign_off"].to_numpy() + rng.normal(0, 3, 2000)
    assert measure_reliance(margins, gaps)[0].alarm == glance_at_reliance(margins, gaps)["suspect"].item() == alarm
