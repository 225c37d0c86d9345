"""Real launches of two processes, by `accelerate launch` and the shipped configs, against one process."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file

from tests import tiny
from tests.trainers import scenarios
from tests.trainers.test_ppo import HAS_PPO

ROOT = Path(__file__).parents[2]
# The oldest TRL adds PPO and another DPO loss. The rest does not depend on its version.
TRAININGS = ["dpo", "ppo"] if HAS_PPO else ["reward", "uneven", "dpo", "grpo"]
# Times, and what TRL takes from the main process alone or averages over batches, whose size differs.
UNCOMPARED = ("runtime", "per_second", "flos", "eps", "num_tokens", "train_loss", "/probes/")
OURS = ("loss", "memorization/", "shortcuts/", "augment/", "drift/")


def launch(config, *command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--config_file", f"accelerate_configs/{config}.yaml", "--main_process_port", port]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *flags]
    process = subprocess.Popen(list(map(str, [*launcher, *command])), cwd=ROOT)
    try:
        assert process.wait(timeout=600) == 0
    finally:
        # On this signal the launcher ends its workers too.
        process.terminate()


def read(path):
    return json.loads(path.read_text())


def flat(value, name=""):
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
    return {name: value} if parts is None else {k: v for key, x in parts for k, v in flat(x, f"{name}/{key}").items()}


def assert_close(one, other, tolerance=2e-4):
    near = {
        k: pytest.approx(v, abs=tolerance, rel=tolerance) if type(v) is float else v for k, v in flat(other).items()
    }
    assert flat(one) == near


def metrics(folder):
    rows = read(folder / "log.json")
    return [{k: v for k, v in row.items() if found(OURS, k) and not found(UNCOMPARED, k)} for row in rows]


def found(parts, name):
    return any(part in name for part in parts)


def assert_same_training(one, other, tolerance):
    weights = [load_file(next(folder.glob("*model.safetensors"))) for folder in (one, other)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
    assert_close(metrics(one), metrics(other), 100 * tolerance)
    if (one / "memorization.parquet").exists():
        tables = [pd.read_parquet(folder / "memorization.parquet") for folder in (one, other)]
        pd.testing.assert_frame_equal(*tables, atol=100 * tolerance)
    if (one / "drift.json").exists():
        assert_close(read(one / "drift.json"), read(other / "drift.json"), 100 * tolerance)


def check(name, one, two, sharded):
    first, second = read(two / f"{name}.json")
    if name in TRAININGS:
        assert first == second
        assert_same_training(two / name / "whole", two / name / "resumed", 1e-7)
    if name in ("reward", "dpo"):
        assert_same_training(two / name / "whole", one / name / "whole", 1e-5)
        assert found(["augment/irrelevant_query"], str(metrics(two / name / "whole")))
    if name == "reward":
        assert_close(first, read(one / "reward.json")[0] | {"sharded": sharded})
    if name == "dpo":
        assert first == sharded
    if name == "uneven":
        table = pd.read_parquet(two / "uneven/whole/memorization.parquet")
        assert sorted(table["pair_id"]) == list(range(21))
        assert set(table["visits"]) == {2}
        assert table["final_margin"].notna().all()
        assert first, "the probes were not logged"
    if name == "grpo":
        assert_close(*first)
        assert (two / "grpo/whole/best/adapter_model.safetensors").exists()
    if name == "ppo":
        assert first["refits"] == 1
    if name in ("grpo", "ppo"):
        start, *_, end = read(two / name / "whole/drift.json")["checks"]
        assert start["levels"]["kl"]["value"] == 0 < end["levels"]["kl"]["value"]
    if name == "commands":
        assert first + second == read(one / "commands.json")[0] > 1.5 * max(first, second)
        for command in ("audit", "shape", "drift"):
            assert_close(*(read(folder / name / command / "result.json") for folder in (one, two)), 2e-3)
        assert_close(*(read(folder / name / "drift/samples.json") for folder in (one, two)))
    if name == "search":
        assert (two / "search/pairs.jsonl").read_text() == (one / "search/pairs.jsonl").read_text() != ""
        assert (two / "search/retrained/model.safetensors").exists()
    if name == "whole_loop":
        alone, shared = (read(folder / name / "result.json") for folder in (one, two))
        assert shared["outcome"] == alone["outcome"]
        assert_close(*([arm["test"] for arm in result["repairs"]["arms"]] for result in (alone, shared)), 0.02)
        assert (two / name / "arms/offset/model.safetensors").exists()
    if name == "guards":
        assert "every process must score the same texts" in first


@pytest.mark.parametrize("config", ["cpu_pair", "cpu_pair_zero3", "fsdp"])
def test_two_processes_do_what_one_does_and_resume(tmp_path, monkeypatch, config):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    inputs, one, two = tmp_path / "inputs", tmp_path / "one", tmp_path / "two"
    tiny.saved(inputs / "classifier", tiny.classifier(), tiny.tokenizer())
    tiny.saved(inputs / "policy", tiny.policy(), tiny.tokenizer())
    tiny.write_jsonl(inputs / "pairs.jsonl", tiny.pairs(60))
    tiny.write_jsonl(inputs / "biased.jsonl", tiny.pairs(320, length_bias=3.0))
    sharded, names, flags = config != "cpu_pair", TRAININGS, []
    if config == "fsdp":
        if HAS_PPO:
            pytest.skip("FSDP does not depend on TRL's version")
        names, flags = ["reward", "dpo"], ["--num_processes", 2, "--mixed_precision", "no"]
    elif not (sharded or HAS_PPO):
        names = [*TRAININGS, "commands", "search", "whole_loop", "guards"]
    launch(config, *flags, "-m", "tests.trainers.scenarios", two, inputs, *names, "command")
    compared = ("reward", "dpo", "commands", "search", "whole_loop")
    scenarios.run(one, inputs, [name for name in names if name in compared])
    for name in names:
        check(name, one, two, sharded)
    assert read(two / "command/result.json")["steps"] == 2
    assert not list(two.rglob(".partial-*"))


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_accepts_each_config(path):
    assert load_config_from_file(str(path)).num_processes >= 1
