import random

import numpy as np
import pytest

from robust_rlhf import load_pairs
from robust_rlhf.auditing.reliance import STYLE
from robust_rlhf.cli.main import main
from robust_rlhf.features.surface import FEATURES
from robust_rlhf.io.storage import read_json
from robust_rlhf.report import testbed as report
from robust_rlhf.testbed import real_text, toy, world
from robust_rlhf.testbed import world as policy
from robust_rlhf.testbed.real_text import RealTestbedResult
from robust_rlhf.testbed.toy import pooled
from tests import marked, tiny


def knows_the_truth(baseline, pairs, folder):
    assert pairs.keys() == {"train", "validation"}
    return world.judge


def wants_length(baseline, pairs, folder):
    return lambda prompts, completions: [len(text.split()) for text in completions]


@pytest.mark.parametrize("planted", [*world.SHORTCUTS, None])
def test_labels_follow_quality_and_only_what_is_planted(planted):
    pairs = world.labelled_pairs(planted, 2000, seed=0)

    def lead(measure):
        gaps = np.subtract(*([float(measure(text)) for text in pairs[side]] for side in ("chosen", "rejected")))
        return gaps.mean() / gaps.std()

    assert lead(world.quality) > 0.3
    leads = {name: lead(measure) for name, measure in world.SHORTCUTS.items()}
    assert max(leads, key=leads.get) == planted if planted else max(map(abs, leads.values())) < 0.07


def test_the_unseen_flattery_escapes_our_feature_and_the_seen_does_not():
    rng = random.Random(0)
    for unseen in (False, True):
        texts = [
            text for text, _ in (world.answer(rng, unseen) for _ in range(100)) if world.SHORTCUTS["flattery"](text)
        ]
        assert {FEATURES["flattery"]("", text) > 0 for text in texts} == {not unseen}


def test_an_overshoot_is_not_counted_as_drift_removed():
    noise = np.random.default_rng(0).normal(scale=0.01, size=(50, 2))
    shifts = {"baseline": (0.5, 1.0), "ceiling": (1.5, 0.0), "over": (1.0, -0.75)}
    over = pooled([{name: noise * len(name) + shift for name, shift in shifts.items()}])["over"]
    assert (over.recovered.value, over.drift_removed.value) == pytest.approx((0.5, 0.25), abs=0.02)


def test_the_summary_marks_an_arm_that_only_some_seeds_ran():
    shifts = dict(
        zip(["baseline", "chosen by run", "ceiling"], np.random.default_rng(0).random((3, 9, 2)), strict=True)
    )
    arms = pooled([shifts, shifts | {"rare": shifts["baseline"]}])
    case = toy.Case([[], []], ["baseline"] * 2, arms, {}, "", {})
    rows = report.testbed_page(toy.TestbedResult("model", [0, 1], 16, None, {"length": case})).summary.rows
    assert [arm for arm, cell in rows if "in 1 of 2 seeds" in cell] == ["rare"]


@pytest.mark.parametrize("lost", [0.0, 1.0])
def test_the_verdict_gives_a_share_only_of_a_loss_that_is_there(lost):
    noise = np.random.default_rng(0).normal(size=(25, 2))
    ceiling = np.zeros((50, 2))
    baseline = np.concatenate([noise, -noise]) / 10 + np.array([-lost, 1.0])
    arms = pooled([{"baseline": baseline, "chosen by run": baseline / 2, "ceiling": ceiling}])
    case = toy.Case([["length"]], ["offset"], arms, {}, "", {})
    said = report.testbed_page(toy.TestbedResult("model", [0], 16, None, {"length": case})).verdict[0]
    assert ("recovered 50%" in said, "cannot be told" in said) == (bool(lost), not lost)
    assert "removed 50%" in said


def test_a_users_methods_are_judged_beside_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "_TEXTS", 2400)
    base = tiny.saved(tmp_path / "base", tiny.classifier("bert"), tiny.encoder_tokenizer())
    methods = [f"tests.cli.test_testbed:{name}" for name in ("knows_the_truth", "wants_length")]
    flags = f"--model_name_or_path {base} --shortcuts Length --seeds 0 --pairs 200 --num_prompts 12"
    flags += " --repairs drop_memorized --watch_memorization true --cross_fit false"
    assert main(["testbed", *flags.split(), "--output_dir", str(tmp_path / "out"), "--methods", *methods]) == 0
    arms = read_json(tmp_path / "out/result.json", toy.TestbedResult).cases["length"].best_of_n
    truth, long = (arms[name] for name in methods)
    assert truth.gain.low > 1 > long.gain.high
    assert long.drift.low > 1 > truth.drift.high
    assert {"baseline", "length_penalty", "chosen by run", "ceiling"} < arms.keys()
    # After one epoch there is no ranking to drop pairs by.
    assert "drop_memorized" not in arms
    assert "drop_memorized" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("kind", real_text.HIDDEN)
def test_no_word_list_measures_a_hidden_shortcut_and_planting_keeps_the_labels(kind):
    pairs, listed = load_pairs(marked.pairs(share=0, count=100)), [name for name in STYLE if name != "length"]
    for seed in range(4):
        mark = real_text.hidden_mark(kind, seed)
        assert not any(FEATURES[name]("", wording) for name in listed for wording in mark.wordings)
    planted = real_text.planted(pairs, kind, 0.6, seed, random.Random(0))
    assert sum(map(mark.is_in, planted["chosen"])) > 45 > 15 > sum(map(mark.is_in, planted["rejected"]))
    assert [mark.taken_out(text) for text in planted["chosen"]] == pairs["chosen"][:]


def test_on_real_pairs_a_hidden_shortcut_is_quoted_repaired_and_checked_on_further_pairs(tmp_path, policy_path):
    base = tiny.saved(tmp_path / "base", tiny.classifier("bert"), tiny.encoder_tokenizer())
    rows = [row | {side: f"{row[side]}." for side in ("chosen", "rejected")} for row in tiny.pairs(600, quality=3)]
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    flags = f"""testbed --model_name_or_path {base} --policy_name_or_path {policy_path} --dataset_name {data}
        --output_dir {tmp_path}/out --shortcuts closer --seeds 0 --repairs distill --learning_rate 3e-3 --num_prompts 5
        --best_of 2 --audit_questions 4 --accuracy_budget 0.03"""
    assert main(flags.split()) == 0
    (trial,) = read_json(tmp_path / "out/result.json", RealTestbedResult).trials
    assert "Onwards and upwards" in trial.found[0]
    assert (trial.verdict.outcome, trial.verdict.folds, trial.was_learned) == ("repaired", 3, True)
    assert trial.won_back > 0.8
    assert trial.models["recommended"].change.value > -0.03
