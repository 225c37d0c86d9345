import os
import runpy
import signal
from pathlib import Path

import filelock
import pytest

from robust_rlhf import RobustRLHFError
from robust_rlhf.cli.main import main
from robust_rlhf.io.storage import MANIFEST_FILE
from tests import kills, tiny
from tests.trainers.test_ppo import HAS_PPO

# Saving is the same code on every TRL, so the oldest is asked only about what it adds.
newest_only = pytest.mark.skipif(HAS_PPO, reason="the same on the newest TRL")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return kills.make_inputs(tmp_path_factory.mktemp("inputs"))


def saved(output):
    """All but the card, which follows the training."""
    files = (file for file in output.rglob("*") if file.is_file() and file.name != MANIFEST_FILE)
    return {file: file.read_bytes() for file in files if file.stem not in ("README", "card")}


@pytest.mark.parametrize("kind", ["ppo"] if HAS_PPO else ["reward", "dpo", "grpo"])
def test_a_run_that_is_killed_twice_ends_exactly_as_an_unbroken_one(tmp_path, inputs, kind):
    whole, output = kills.start(kind, inputs, tmp_path / "whole"), tmp_path / "killed"

    def checkpoints():
        return {folder.name for folder in output.glob("checkpoint-*")}

    def kill_when(condition):
        process = kills.start(kind, inputs, output)
        kills.wait_until(condition, process)
        process.kill()
        assert kills.finish(process) == -signal.SIGKILL, output.with_suffix(".log").read_text()

    kill_when(lambda: checkpoints() and (output / ".partial-checkpoint").exists())
    before = checkpoints()
    kill_when(lambda: checkpoints() - before)
    assert kills.finish(kills.start(kind, inputs, output)) == kills.finish(whole) == 0
    assert "Resuming from" in output.with_suffix(".log").read_text()
    assert kills.outcome(output) == kills.outcome(tmp_path / "whole")
    assert not list(output.glob(".partial-*"))
    # As after a kill between the last checkpoint and the results.
    assert kills.finish(kills.start(kind, inputs, output)) == 0
    assert kills.outcome(output) == kills.outcome(tmp_path / "whole")


@newest_only
def test_a_run_that_saved_on_sigterm_goes_on_to_its_end(tmp_path, inputs):
    output, flags = tmp_path / "run", ("--enable_jit_checkpoint", "--max_steps", "400", "--save_steps", "20")
    process = kills.start("reward", inputs, output, *flags)
    kills.wait_until(lambda: any(output.glob("checkpoint-*")), process)
    process.terminate()
    kills.finish(process)
    (step,) = (int(folder.name.split("-")[1]) for folder in output.glob("checkpoint-*"))
    assert step < 400
    assert not (output / "model.safetensors").exists()
    assert main([*kills.arguments("reward", inputs, output), *flags, "--max_steps", str(step + 2)]) == 0
    assert kills.outcome(output)["steps"] == step + 2


@newest_only
def test_a_live_run_keeps_its_folder_and_a_dead_one_does_not(tmp_path, inputs, capsys):
    output = tmp_path / "run"
    process = kills.start("reward", inputs, output)
    kills.wait_until(lambda: any(output.glob("checkpoint-*")), process)
    os.kill(process.pid, signal.SIGSTOP)
    check = ["check", "--dataset_name", str(inputs / "pairs.jsonl"), "--output_dir", str(output)]
    try:
        for command in (kills.arguments("reward", inputs, output), check):
            assert main(command) == 2
            assert "Another run is writing" in capsys.readouterr().err
    finally:
        process.kill()
        kills.finish(process)
    assert main(check) == 0


@newest_only
def test_a_full_disk_leaves_earlier_results_whole_and_other_data_is_refused(tmp_path, inputs, capsys):
    output = tmp_path / "run"
    command = kills.arguments("reward", inputs, output)
    assert main([*command, "--max_steps", "2"]) == 0
    before = saved(output)
    # The weights do not fit; then only the optimiser's state does not; then the final model does not.
    for limit, flags in ((100_000, []), (250_000, []), (100_000, ["--save_strategy", "no", "--no_watch_memorization"])):
        assert kills.finish(kills.start("reward", inputs, output, "--max_steps", "4", *flags, file_limit=limit)) == 2
        assert "Is the disk full?" in output.with_suffix(".log").read_text()
        assert saved(output) == before
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.pairs(44, seed=1))
    assert main([*command, "--dataset_name", other, "--seed", "1", "--learning_rate", "1"]) == 2
    assert "another dataset, augmentation, learning_rate, seed" in capsys.readouterr().err
    assert main([*command, "--max_steps", "4"]) == 0


@pytest.mark.parametrize("kind", ["ppo"] if HAS_PPO else ["reward", "dpo", "grpo"])
def test_each_example_script_trains_and_keeps_out_of_a_live_runs_folder(tmp_path, inputs, monkeypatch, kind):
    online = "--per_device_train_batch_size 4 --{} " + f"{inputs}/shaped"
    own = {
        "grpo": online.format("reward_model") + " --num_generations 2 --max_completion_length 4",
        "ppo": online.format("reward_model_path") + " --total_episodes 4 --response_length 4",
    }
    flags = f"--model_name_or_path {inputs}/{'classifier' if kind == 'reward' else 'policy'} --use_cpu --bf16 false "
    flags += f"--dataset_name {inputs}/pairs.jsonl --output_dir {tmp_path} --max_steps 1 --attn_implementation eager "
    script = str(Path(__file__).parents[2] / f"scripts/train_{kind}.py")
    monkeypatch.setattr("sys.argv", [script, *(flags + own.get(kind, "")).split()])
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(RobustRLHFError, match="Another run"):
        runpy.run_path(script)
    trainer = runpy.run_path(script)["trainer"]
    assert getattr(trainer, "policy_model", trainer.model).config._attn_implementation == "eager"
    assert (tmp_path / "model.safetensors").exists()
