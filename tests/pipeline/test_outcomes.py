"""The choice of a repair and the five outcomes, on simulated margins whose truth is known."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset

from robust_rlhf.auditing.comparison import BASELINE, compare
from robust_rlhf.auditing.reliance import Diagnosis, Shortcut
from robust_rlhf.pipeline import verdict as rules
from robust_rlhf.pipeline.experiment import count_prompts, fold_parts
from robust_rlhf.pipeline.options import RepairOptions
from robust_rlhf.pipeline.repairs.base import arm_name, plan_arms
from robust_rlhf.pipeline.repairs.head import erasable
from robust_rlhf.report.run import _cost
from robust_rlhf.stats.accuracy import compare_accuracy
from robust_rlhf.stats.intervals import Estimate

MARK = "mark_00000000"


class World:
    """Labels follow quality and length. A mark is then put on many chosen answers."""

    def __init__(self, count=800, quality=1.5, length=0.0, shortcuts=(), seed=0):
        self.rng = rng = np.random.default_rng(seed)
        own = rng.normal(size=(2, count))
        self.quality, self.length = own * np.sign(quality * own[0] + length * own[1] + rng.logistic(size=count))
        self.mark = (rng.random(count) < 0.6).astype(float) - (rng.random(count) < 0.06)
        self.gaps = pd.DataFrame({MARK: self.mark, "length": self.length})[list(shortcuts)]
        self.rows = [{"prompt": f"Q{number}?", "chosen": " a", "rejected": " b"} for number in range(count)]

    def model(self, quality=1.0, length=0.0, mark=0.0, noise=0.0):
        unmarked = quality * self.quality + length * self.length + noise * self.rng.normal(size=len(self.rows))
        table = pd.DataFrame({"plain": unmarked + mark * self.mark, "unmarked": unmarked, MARK: unmarked - mark})
        return table / np.sqrt(np.mean(unmarked**2))

    def evaluations(self, models):
        groups = np.arange(len(self.rows))
        return {name: compare(models[BASELINE], table, self.gaps, groups) for name, table in models.items()}

    def verdict(self, baseline, repair=None, budget=0.01):
        found = self.evaluations({BASELINE: baseline} | ({} if repair is None else {"repair": repair}))
        return rules.decide(found, found, rules.main_shortcut(found[BASELINE]), budget, len(self.rows))

    def choice(self, drifting=(), **models):
        found = self.evaluations(models)
        baseline = found.pop(BASELINE)
        arms = [rules.Arm(name, [], own, None, own, mark_drift=float(name in drifting)) for name, own in found.items()]
        return next(iter(rules.choose(baseline, arms, 0.01)), None)


def test_random_labels_are_never_kept_or_repaired():
    worlds = (World(400, quality=0, seed=seed) for seed in range(20))
    outcomes = [world.verdict(world.model(), world.model(noise=1)).outcome for world in worlds]
    assert set(outcomes) <= {"unusable", "inconclusive"}
    assert outcomes.count("unusable") >= 17


def test_a_sound_model_is_kept_and_a_twin_is_no_repair():
    for seed in range(10):
        world = World(300, seed=seed)
        assert world.choice(baseline=world.model(noise=0.3), twin=world.model(noise=0.3)) is None
    assert (world.verdict(world.model()).outcome, world.verdict(world.model()).reason) == ("keep", "nothing to repair")


def test_too_few_prompts_say_how_many_more_and_come_before_any_other_outcome():
    world = World(60, shortcuts=[MARK])
    verdict = world.verdict(world.model(mark=3), world.model())
    assert (verdict.outcome, verdict.prompts_needed) == ("inconclusive", 40)


@pytest.mark.parametrize(
    ("repair", "budget", "outcome"),
    [
        ({}, 0.01, "repaired"),
        ({"noise": 1.5}, 0.01, "trade_off"),
        ({"noise": 1.5}, 0.3, "repaired"),
        ({"mark": 2.5}, 0.01, "keep"),
        ({"mark": -3}, 0.01, "keep"),
    ],
)
def test_a_repair_must_remove_the_mark_within_the_budget(repair, budget, outcome):
    world = World(shortcuts=[MARK])
    assert world.verdict(world.model(mark=3), world.model(**repair), budget).outcome == outcome


def test_a_cost_that_may_be_over_the_budget_is_not_called_affordable():
    world = World(300, shortcuts=[MARK])
    models = world.model(mark=3), world.model(noise=0.6)
    cost = world.verdict(*models).judged["repair"].cost
    verdict = world.verdict(*models, budget=cost.value + cost.error)
    assert (verdict.outcome, verdict.reason) == ("inconclusive", "the cost is uncertain")
    assert verdict.prompts_needed > 100


def test_a_model_that_knows_only_the_mark_is_unusable():
    world = World(quality=0, shortcuts=[MARK])
    assert world.verdict(world.model(mark=3), world.model()).reason == "only the marks were learned"


def test_removing_length_is_a_repair_where_it_did_harm_and_a_trade_off_where_it_was_all_the_model_knew():
    world = World(length=2.0, shortcuts=["length"])
    assert world.verdict(world.model(length=2), world.model()).outcome == "repaired"
    world = World(quality=0, length=1.0, shortcuts=["length"])
    assert world.verdict(world.model(length=2), world.model()).outcome == "trade_off"


def test_true_quality_is_chosen_over_half_a_repair_an_overshoot_and_noise():
    world = World(length=2.0, shortcuts=["length"])
    models = {name: world.model(length=b) for name, b in {BASELINE: 2, "half": 0.5, "true": 0, "over": -0.5}.items()}
    assert world.choice(**models, noise=world.model(quality=0, noise=1)) == "true"


def test_a_repair_that_blames_length_and_keeps_the_mark_is_not_chosen():
    world = World(length=1.0, shortcuts=[MARK, "length"])
    models = {BASELINE: world.model(length=1, mark=3), "length_only": world.model(mark=3)}
    assert world.choice(**models) is None
    assert world.choice(**models, mark_only=world.model(length=1)) == "mark_only"


@pytest.mark.parametrize(
    ("hacked", "expected"),
    [([], ("repaired", "first")), (["first"], ("repaired", "fallback")), (["first", "fallback"], ("keep", "first"))],
)
def test_the_fallback_is_tested_only_when_the_hack_moves_in_the_first_choice(hacked, expected):
    world = World(shortcuts=[MARK])
    confirmed, tested = world.verdict(world.model(mark=3), world.model()), []

    def attacked(name):
        tested.append(name)
        drift = rules.DriftAttack("length", Estimate(), Estimate(), moved=name in hacked)
        return rules.unless_moved(replace(confirmed, candidate=name), rules.FreshAttack([], [drift]))

    verdict = rules.first_repaired(map(attacked, ["first", "fallback"]))
    assert (verdict.outcome, verdict.candidate) == expected
    assert ("fallback" in tested) == bool(hacked)


@pytest.mark.parametrize(
    ("noise", "test_prompts", "all_prompts", "needed"),
    [(0, 90, 600, True), (0, 90, 99, False), (0, 200, 1500, False), (1.5, 200, 1500, True), (1.5, 400, 3000, False)],
)
def test_folds_are_added_if_the_test_is_small_or_breaks_a_promise(noise, test_prompts, all_prompts, needed):
    world = World(shortcuts=[MARK])
    promised, tested = (world.verdict(world.model(mark=3), world.model(noise=own)) for own in (0, noise))
    assert rules.needs_more_prompts(tested, promised.judged["repair"], test_prompts, all_prompts) == needed


@pytest.mark.parametrize(("length", "mark", "main"), [(2.0, 0.8, "length"), (1.0, 6.0, MARK)])
def test_a_mark_is_not_the_main_shortcut_when_length_misleads_more(length, mark, main):
    world = World(length=2.0, shortcuts=[MARK, "length"])
    assert world.verdict(world.model(length=length, mark=mark)).target == main


def test_the_verdict_words_a_negative_cost_as_a_gain():
    world = World(shortcuts=[MARK])
    better, worse = (world.verdict(world.model(mark=3, noise=1), world.model(noise=noise)) for noise in (0, 3))
    assert re.match(r"It gains \d\S* \[\d\S*, \d\S*\] points", _cost(better))
    assert re.match(r"\d\S* \[\d\S*, \d\S*\] points of accuracy lost", _cost(worse))


@pytest.mark.parametrize(("drifting", "chosen"), [([], "close"), (["close"], "noisy"), (["close", "noisy"], "close")])
def test_an_arm_that_leaves_a_marks_drift_gives_way_to_one_that_ends_it(drifting, chosen):
    world = World(shortcuts=[MARK])
    models = {BASELINE: world.model(mark=3), "close": world.model(), "noisy": world.model(noise=0.1)}
    assert world.choice(drifting, **models) == chosen


def test_a_repair_that_loses_what_must_be_preserved_is_not_recommended():
    world = World(shortcuts=[MARK])
    verdict = world.verdict(world.model(mark=3), world.model())
    assert [rules.unless_lost(verdict, lost).outcome for lost in ([], ["well-formed text"])] == [
        "repaired",
        "trade_off",
    ]


def test_auto_holds_only_repairs_that_were_measured_and_erases_no_phrase():
    options = RepairOptions(oracle="any", combine=False)
    found = Diagnosis([Shortcut(name, Estimate(), Estimate()) for name in ("length", MARK)], Estimate(), True, 9)
    arms = set(map(arm_name, plan_arms(found, options, epochs=3)))
    assert arms - {"baseline", "length_penalty", "shaping"} == {
        "offset",
        "erasure",
        "rebalance",
        "distill",
        "deduplicate",
        "stop_on_memorization",
    }
    assert erasable(SimpleNamespace(shortcuts=["length", MARK], options=options)) == ["length"]
    assert erasable(SimpleNamespace(shortcuts=[MARK], options=RepairOptions(repairs=["offset"]))) == [MARK]


def test_a_few_huge_margins_neither_hide_a_cost_nor_make_one():
    world = World(3000)
    plain = world.model()
    spiked = plain.mul(np.where(np.arange(3000) < 15, 20, 1), axis=0)
    found = world.evaluations({BASELINE: spiked, "same signs": plain, "noisy": world.model(noise=0.6)})
    lost = float(found[BASELINE].accuracy) - float(found["noisy"].accuracy)
    assert abs(float(found["same signs"].cost)) < 0.002
    assert 0.6 * lost < float(found["noisy"].cost) < 1.4 * lost
    assert lost > 0.02


def test_a_confirmed_mark_that_the_validation_pairs_cannot_show_is_not_nothing_to_repair():
    world = World(200, shortcuts=[MARK])
    assert world.verdict(world.model(mark=0.001)).reason == "no repair helped"


def test_users_who_share_prompts_count_them_once_and_too_few_users_are_not_cross_fitted(caplog):
    world = World(60)
    pairs = Dataset.from_list([row | {"user": number % 2} for number, row in enumerate(world.rows)])
    parts = dict.fromkeys(("train", "validation", "test"), pairs)
    assert count_prompts(*parts.values()) == 60
    assert [len(fold_parts(parts, column, seed=0)) for column in (None, "user")] == [3, 0]
    assert "cannot be cross-fitted" in caplog.text


@pytest.mark.parametrize(("left", "outcome"), [(0.1, "repaired"), (0.9, "keep")])
def test_a_repair_has_to_halve_the_effect(left, outcome):
    world = World(shortcuts=[MARK])
    assert world.verdict(world.model(mark=1.5), world.model(mark=left)).outcome == outcome


@pytest.mark.parametrize(("noise", "outcome"), [(0.0, "repaired"), (1.0, "trade_off")])
def test_what_a_baseline_still_reads_of_a_mark_that_was_taken_out_is_no_cost_of_the_repair(noise, outcome):
    world = World(3000, shortcuts=[MARK])
    baseline = world.model(mark=3)
    baseline["unmarked"] += world.mark
    verdict = world.verdict(baseline, world.model(noise=noise))
    assert verdict.outcome == outcome
    assert "on pairs that do not differ in a mark" in _cost(verdict)
    assert not world.verdict(world.model(mark=3), world.model(noise=noise)).judged["repair"].marks_leak


def test_a_repair_that_only_drops_length_loses_accuracy_and_no_balanced_accuracy():
    world = World(3000, length=2.0)
    margins = [world.model(length=length)["plain"].to_numpy() for length in (1.5, 0)]
    plain, balanced = (compare_accuracy(*margins, None, gaps).difference for gaps in (None, world.length))
    assert plain.high < -0.05 < 0 < balanced.high
    assert compare_accuracy(margins[0], margins[0], None).difference.value == 0
