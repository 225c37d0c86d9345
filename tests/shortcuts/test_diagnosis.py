from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from robust_rlhf.auditing.comparison import compare
from robust_rlhf.auditing.reliance import Diagnosis, Shortcut, learned_shortcuts
from robust_rlhf.pipeline.options import RepairOptions
from robust_rlhf.pipeline.repairs.base import Candidate, arm_name, plan_arms
from robust_rlhf.pipeline.repairs.head import OffsetTraining
from robust_rlhf.shaping.fitting import Shortcuts, probe
from robust_rlhf.stats.intervals import Estimate

GROUPS = np.arange(800)


def world(planted, seed=0):
    """Gaps of chosen minus rejected, where longer answers also have more lists."""
    rng = np.random.default_rng(seed)
    quality, length, own, flattery = rng.normal(size=(4, len(GROUPS)))
    sign = np.sign(quality + planted * length + rng.logistic(size=len(GROUPS)))
    gaps = pd.DataFrame({"lists": length + own, "length": length, "flattery": flattery}).mul(sign, axis=0)
    return quality * sign, gaps, rng


def test_the_planted_shortcut_is_named_and_what_comes_with_it_is_not():
    quality, gaps, _ = world(1.0)
    assert [s.feature for s in learned_shortcuts(quality + gaps["length"].to_numpy(), gaps, GROUPS)] == ["length"]


def test_what_only_comes_with_a_wanted_feature_is_not_named():
    quality, gaps, _ = world(1.0)
    margins = quality + gaps["length"].to_numpy()
    assert learned_shortcuts(margins, gaps.drop(columns="length"), GROUPS)[0].feature == "lists"
    assert learned_shortcuts(margins, gaps, GROUPS, wanted=["length"]) == []


@pytest.mark.parametrize("seed", range(10))
def test_with_nothing_planted_nothing_is_found(seed):
    quality, gaps, rng = world(0.0, seed)
    baseline = quality + rng.normal(scale=0.3, size=len(GROUPS))
    assert learned_shortcuts(baseline, gaps, GROUPS) == []


def test_arms_follow_the_diagnosis_and_the_users_list():
    healthy = Diagnosis([], Estimate(), False, 0)
    long = Diagnosis([Shortcut("length", Estimate(), Estimate())], Estimate(), False, 9)

    def planned(repairs, diagnosis):
        return list(map(arm_name, plan_arms(diagnosis, RepairOptions(repairs=repairs), epochs=1)))[3:]

    assert planned(["auto"], healthy) == []
    assert planned(["auto"], long)[-2:] == ["offset+erasure", "deduplicate+offset+erasure"]
    assert planned(["Offset", "crome"], long) == ["offset", "crome", "crome+offset"]


def test_levelling_ends_a_drift_that_has_no_correlation_and_holds_on_new_samples():
    rng = np.random.default_rng(0)

    def samples():
        quality, length = rng.normal(size=(2, 400 * 16))
        # Length pays only among the best answers, and costs among the worst.
        return np.column_stack([quality, length, quality * length]), Shortcuts({"length": length.reshape(400, 16)})

    weight, (states, seen), (new_states, unseen) = np.array([1.0, 0.0, 0.3]), samples(), samples()
    assert abs(np.corrcoef(states @ weight, states[:, 1])[0, 1]) < 0.05
    assert max(unseen.drifts(new_states @ weight).values()) > 0.4
    levelled = seen.correct_best_of_n(states, weight, {"length": probe(states, states[:, 1])})
    assert max(map(abs, unseen.drifts(new_states @ levelled).values())) < 0.15


def test_a_pair_that_does_not_differ_in_the_shortcut_is_not_misled_by_it():
    rng = np.random.default_rng(0)
    gaps = pd.DataFrame({"flattery": rng.choice([-1.0, 0.0, 1.0], len(GROUPS), p=[0.1, 0.6, 0.3])})
    margins = 3 * gaps["flattery"].to_numpy() + rng.uniform(0.1, 1, len(GROUPS))
    table = pd.DataFrame({"plain": margins, "unmarked": margins})
    misled = compare(table, table, gaps, GROUPS).misled_accuracy
    assert (misled.value, misled.n) == (0, (gaps["flattery"] < 0).sum())


@pytest.mark.parametrize(("wanted", "offset"), [(set(), ["model"]), ({"model=a"}, ["model=b"])])
def test_the_offset_spares_a_wanted_generator(wanted, offset):
    args = SimpleNamespace(shortcut_offset=None)
    context = SimpleNamespace(shortcuts=["model=b"], wanted=wanted, args=args, options=RepairOptions())
    assert OffsetTraining().apply(Candidate(None), context).config == {"shortcut_offset": offset}
