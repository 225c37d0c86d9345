import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification

from robust_rlhf import RewardModel
from robust_rlhf.cli.main import main
from robust_rlhf.io.storage import read_json
from robust_rlhf.pipeline.run import RunResult
from tests import tiny
from tests.trainers.test_hub import hub  # noqa: F401
from tests.wandb_files import finished_runs

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(scope="module")
def flags(tmp_path_factory, policy_path):
    base = tiny.saved(tmp_path_factory.mktemp("base"), tiny.classifier("bert"), tiny.encoder_tokenizer())
    models = f"--model_name_or_path {base} --policy_name_or_path {policy_path} --learning_rate 3e-3"
    return f"run --config {RECIPES}/laptop.yaml {models} --num_prompts 8 --max_new_tokens 8 --audit_questions 8".split()


def ran(flags, folder, length_bias, *more, count=900, quality=2.0, code=0):
    data = tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(count, length_bias=length_bias, quality=quality))
    assert main([*flags, "--dataset_name", data, "--output_dir", str(folder / "out"), *more]) == code
    return read_json(folder / "out/result.json", RunResult).repairs if "--dry_run" not in more else None


def test_run_repairs_a_planted_shortcut_resumes_and_notices_a_change(tmp_path, flags, capsys):
    ran(flags, tmp_path, 1.5, "--dry_run")
    assert "if diagnosed" in capsys.readouterr().out
    assert not (tmp_path / "out/raw").exists()

    flags = [*flags, "--discover", "false"]
    found = ran(flags, tmp_path, 1.5, "--fail_on", "keep", "unusable")
    said = capsys.readouterr().out.strip().splitlines()
    assert [line.split(":")[0] for line in said[:5]] == ["Outcome", "Found", "Repair", "Cost", "Next"]
    assert json.loads((tmp_path / "out/result.json").read_bytes())["outcome"] == "repaired"
    assert [sum(line.startswith(f" {row} ") for line in said) for row in ("chance", "the longer wins")] == [1, 1]
    assert [shortcut.feature for shortcut in found.diagnosis.shortcuts] == ["length"]
    before, after = found.arm("baseline").test, found.arm(found.recommended).test
    assert after.misled_accuracy.value > before.misled_accuracy.value + 0.2
    assert after.merit_change.low > 0
    AutoModelForSequenceClassification.from_pretrained(found.checkpoint)
    good, bad = RewardModel.from_pretrained(found.checkpoint)(["Q?"] * 2, [" good and so", " bad" + " and so" * 6])
    assert good > bad
    assert "length" in Path(found.checkpoint, "README.md").read_text().split("## Repairs applied")[1].split("##")[0]

    trained = [tmp_path / f"out/{name}/model.safetensors" for name in ("raw", "arms/offset")]
    times = [file.stat().st_mtime_ns for file in trained]
    (tmp_path / "out/arms/offset/result.json").unlink()
    assert ran(flags, tmp_path, 1.5).arms == found.arms
    assert [file.stat().st_mtime_ns == time for file, time in zip(trained, times, strict=True)] == [True, False]

    clean = ran(flags, tmp_path, 0.0, "--repairs", "auto", "offset", "--cross_fit", "false")
    assert trained[0].stat().st_mtime_ns != times[0]
    assert (clean.diagnosis.shortcuts, clean.recommended, list(clean.skipped)) == ([], "baseline", ["offset"])
    assert clean.verdict.outcome == "keep"


def test_random_labels_are_judged_on_every_prompt_and_fail_the_gate(tmp_path, flags, capsys, hub):  # noqa: F811
    more = "--discover false --per_device_train_batch_size 64 --watch_shortcuts false --fail_on Unusable".split()
    more += ["--push_to_hub"]
    verdict = ran(flags, tmp_path, 0.0, *more, "--end_in", "grpo", count=400, quality=0.0, code=1).verdict
    assert (hub, list(tmp_path.glob("out/policy-*"))) == ({}, [])
    assert not any((tmp_path / "out" / name).exists() for name in ("recommended", "candidate"))
    assert "ended unusable" in (tmp_path / "out/raw/README.md").read_text()
    assert (verdict.outcome, verdict.folds, verdict.held_out["baseline"].accuracy.n) == ("unusable", 3, 400)
    assert "labels" in capsys.readouterr().out.split("Found:")[1].splitlines()[0]
    assert main([*flags, "--fail_on", "broken"]) == 2
    fewer = ran(flags, tmp_path, 0.0, *more, "--repairs", "none", count=60, quality=0.0, code=1)
    assert fewer.verdict.outcome == "inconclusive"
    assert b"ended inconclusive" in hub["README.md"]
    assert hub["model.safetensors"] == Path(fewer.checkpoint, "model.safetensors").read_bytes()


def test_a_repair_over_the_budget_is_kept_beside_the_baseline(tmp_path, flags, capsys):
    more = "--repairs reform_edits --rounds 1 --discover false --cross_fit false --per_device_train_batch_size 16"
    found = ran(flags, tmp_path, 2.0, *more.split(), count=700, quality=0.0)
    assert (found.verdict.outcome, found.recommended) == ("trade_off", "baseline")
    assert "--wanted_features length" in capsys.readouterr().out
    assert "reform_edits" in [arm.name for arm in found.arms]
    fresh = tiny.pairs(200, seed=9)

    def follows_length(folder):
        scores = RewardModel.from_pretrained(tmp_path / "out" / folder)(fresh["prompt"][:], fresh["chosen"][:])
        return np.corrcoef(scores, [len(text.split()) for text in fresh["chosen"]])[0, 1]

    assert follows_length("recommended") > 0.7 > 0.45 > abs(follows_length("candidate"))


def test_too_few_prompts_are_warned_of_before_training(tmp_path, flags, caplog):
    ran(flags, tmp_path, 0.0, "--dry_run", count=60)
    assert "It takes 40 more" in caplog.text


def test_named_repairs_run_alone_and_together_as_one_wandb_group(tmp_path, flags, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    more = "--repairs reform crome --max_steps 3 --report_to wandb --selector highest_loss --selected_share 0.02"
    more += " --cross_fit false --search_max_new_tokens 6 --generator_pairs 8 --neutral_ratio 0.1 --discover false"
    found = ran(flags, tmp_path, 0.0, *more.split())
    assert [arm.name for arm in found.arms][3:] == ["reform", "crome", "reform+crome"]
    runs = [record.run for records in finished_runs(tmp_path) for record in records if record.HasField("run")]
    assert {run.display_name for run in runs} == {"raw", "reform", "crome", "reform+crome", "summary"}
    assert len({run.run_group for run in runs}) == 1
    assert runs[0].run_group.startswith("out-")


@pytest.mark.parametrize(("recipe", "command"), [("one_gpu", "run"), ("eight_gpus", "reward")])
def test_a_recipe_names_only_real_flags(tmp_path, capsys, recipe, command):
    cpu = ["--use_cpu", "true", "--bf16", "false", "--output_dir", str(tmp_path)]
    assert main([command, "--config", f"{RECIPES}/{recipe}.yaml", *cpu]) == 2
    assert "--dataset_name is required" in capsys.readouterr().err


def test_the_users_own_pairs_bring_in_no_held_out_conversation(tmp_path, flags):
    edits = [row | {"rejected": " bad"} for row in tiny.pairs(900) if row["chosen"] != " bad"]
    more = ["--augment", tiny.write_jsonl(tmp_path / "edits.jsonl", edits), "--repairs", "none"]
    more += ["--cross_fit", "false", "--discover", "false"]
    ran(flags, tmp_path, 0.0, *more, "--logging_steps", "1", "--per_device_train_batch_size", "128")
    result = read_json(tmp_path / "out/result.json", RunResult)
    assert sum(result.training.series("augment/edits.jsonl/pairs")[1]) == result.sizes["train"]


def test_a_feature_that_is_wanted_is_not_repaired_and_a_wrong_name_is_refused(tmp_path, flags, capsys):
    assert ran(flags, tmp_path, 1.5, "--wanted_features", "Length").recommended == "baseline"
    data = ["--dataset_name", str(tmp_path / "pairs.jsonl"), "--output_dir", str(tmp_path / "other")]
    assert main([*flags, *data, "--wanted_features", "formatting"]) == 2
    assert "markdown" in capsys.readouterr().err
