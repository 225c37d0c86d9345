import json
import socket
import subprocess
import sys

import pandas as pd
import pytest

from tests import tiny
from tests.trainers.test_ppo import needs_ppo

REFITTING_PPO = """
import json, sys
from tests.trainers.test_ppo import DriftCallback, trainer_of

trainer, _ = trainer_of(sys.argv[1], sys.argv[2], total_episodes=32, refit_steps=2, refit_features=["length"])
DriftCallback(num_prompts=6, pushback_questions=2).attach(trainer)
trainer.train()
found = {"refits": len(trainer.reward.shapings), "scores": trainer.reward(["Q1?"] * 2, [" good", " bad and so on"])}
with open(f"{sys.argv[1]}/rank{trainer.accelerator.process_index}.json", "w") as file:
    json.dump(found, file)
"""


def launch(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    subprocess.run([sys.executable, *launcher, *map(str, command)], check=True, timeout=300)


@pytest.fixture(autouse=True)
def over_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def test_each_pair_is_recorded_once_an_epoch_despite_an_uneven_last_batch(tmp_path, classifier_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(21))
    flags = "-m robust_rlhf reward --num_train_epochs 2 --logging_steps 1 --per_device_train_batch_size 4".split()
    launch(*flags, "--model_name_or_path", classifier_path, "--dataset_name", data, "--output_dir", tmp_path / "rm")
    table = pd.read_parquet(tmp_path / "rm/memorization.parquet")
    assert sorted(table["pair_id"]) == list(range(21))
    assert set(table["visits"]) == {2}
    assert table["final_margin"].notna().all()
    assert json.loads((tmp_path / "rm/result.json").read_text())["steps"] == 6


@needs_ppo
def test_ppo_refits_to_the_same_reward_on_every_process(tmp_path, biased_path):
    launch("--no_python", sys.executable, "-c", REFITTING_PPO, tmp_path, biased_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["refits"] == 1
    assert len(json.loads((tmp_path / "drift.json").read_text())["checks"]) >= 2
