"""Every example in the manual runs as it is written, on tiny stand-ins for the models and files that it names."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import trl

import robust_rlhf
from robust_rlhf.cli.main import main
from robust_rlhf.features import surface
from robust_rlhf.memorization.estimate import load_scores
from tests import tiny
from tests.scripted import serving

ROOT = Path(__file__).parents[1]
PAGES = {
    page.stem: re.findall(r"```(bash|python|yaml)\n(.*?)```", page.read_text(), re.DOTALL)
    for page in ROOT.glob("docs/*.md")
}
SMALL = "--model_name_or_path BASE --max_steps 2"
MEMORIZING = {"num_train_epochs": 6, "per_device_train_batch_size": 60, "learning_rate": 0.01}
# What is added to a command so that it takes seconds.
SMALLER = {
    "run": f"{SMALL} --policy_name_or_path POLICY --num_prompts 5 --max_new_tokens 6 --audit_questions 6 "
    "--cross_fit false",
    "testbed": f"{SMALL} --pairs 100 --num_prompts 5 --best_of 2 --repairs none --discover false",
    "augment reform": "--max_steps 2 --search_max_new_tokens 6 --generator_pairs 8",
    "augment edits": "--max_steps 2 --rounds 1 --edits typos",
    "augment crome": "--oracle_pairs 2",
    "audit": "--max_questions 6",
    "discover": "--max_texts 400",
    "shape": "--max_questions 12",
    "drift": "--num_prompts 5 --max_new_tokens 6",
    "memorization --config": "--members 5 --num_train_epochs 2",
    "memorization compare": "--folds 1 --num_train_epochs 2",
}


def people(number):
    return {"user_id": f"user {number % 10}", "model_chosen": "abc"[number % 3], "model_rejected": "ab"[number % 2]}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, classifier_path, policy_path):
    folder = tmp_path_factory.mktemp("docs")
    rows = [row | people(number) for number, row in enumerate(tiny.pairs(120, quality=3))]
    for name in ("prefs", "pairs", "train", "held_out"):
        tiny.write_jsonl(folder / f"{name}.jsonl", rows)
    pd.DataFrame([(row["prompt"], row["chosen"], row["rejected"], 1) for row in rows], columns=[*"qxyv"]).to_csv(
        folder / "votes.csv", index=False
    )
    for name in ("BASE", "my/model"):
        shutil.copytree(classifier_path, folder / name)
    for name in ("POLICY", "sft", "out/ppo/checkpoint-1"):
        shutil.copytree(policy_path, folder / name)
    shutil.copytree(ROOT / "recipes", folder / "recipes")
    settings = {"model_name_or_path": folder / "BASE", "dataset_name": folder / "prefs.jsonl", "learning_rate": 0.005}
    settings |= {"num_train_epochs": 6, "per_device_train_batch_size": 32}
    (folder / "reward.yaml").write_text("".join(f"{name}: {value}\n" for name, value in settings.items()))
    assert main(["reward", "--config", str(folder / "reward.yaml"), "--output_dir", str(folder / "out/rm")]) == 0
    robust_rlhf.RewardModel.from_pretrained(folder / "out/rm").save_pretrained(folder / "out/shaped")
    (folder / "my_module.py").write_text(next(code for _, code in PAGES["testbed"] if "def repair" in code))
    return folder


def what_a_script_has():
    pairs, args = robust_rlhf.load_pairs("train.jsonl"), tiny.reward_args("out/script", **MEMORIZING)
    rollouts = {"max_steps": 1, "max_completion_length": 6, "per_device_train_batch_size": 4, "num_generations": 2}
    return {
        **{name: getattr(robust_rlhf, name) for name in robust_rlhf.__all__},
        **{"robust_rlhf": robust_rlhf, "GRPOTrainer": trl.GRPOTrainer, "model": "BASE", "policy": "POLICY"},
        **{"pairs": pairs, "args": args, "scores": load_scores("out/rm"), "prompts": ["Hi"], "completions": [" good"]},
        "reward": robust_rlhf.RewardModel.from_pretrained("out/rm"),
        "trainer": robust_rlhf.RobustRewardTrainer("BASE", args, train_dataset=pairs),
        "grpo_args": tiny.args(trl.GRPOConfig, "out/grpo", **rollouts),
        "questions": pairs.select_columns("prompt").take(4),
        **dict.fromkeys(["judge", "other_reward"], lambda completions, **columns: list(map(len, completions))),
    }


@pytest.mark.parametrize("page", sorted(page for page, examples in PAGES.items() if examples))
def test_the_examples_of_a_page_run(page, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / page))
    monkeypatch.setattr("robust_rlhf.pipeline.testbed.policy._TEXTS", 1600)
    monkeypatch.setattr(robust_rlhf, "measure_memorization", partial(robust_rlhf.measure_memorization, members=5))
    features, names = dict(surface.FEATURES), what_a_script_has()
    with serving() as oracle:
        for language, code in PAGES[page]:
            if named := re.match(r"# (\w+\.(py|yaml))\n", code):
                Path(named[1]).write_text(code)
            if language == "python":
                exec(code, names)
                continue
            for line in code.replace("\\\n", " ").replace("http://localhost:8080/v1", oracle.url).splitlines():
                if line.startswith("robust-rlhf "):
                    words = shlex.split(line, comments=True)[1:]
                    more = SMALLER.get(" ".join(words[:2]), SMALLER.get(words[0], ""))
                    assert main([*words, *more.split()]) == 0, line
    for registered in surface.FEATURES.keys() - features.keys():
        del surface.FEATURES[registered]
