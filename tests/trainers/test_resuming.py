import os
import random

import pytest

from robust_rlhf import DriftCallback, RobustRLHFError, ServerJudge
from robust_rlhf.scoring.identity import reward_identity
from tests.trainers import test_hub
from tests.trainers.test_drift_callback import SMALL, longer, online, shorter

hub = test_hub.hub


def train(folder, rewards=(longer, shorter), judge=shorter, steps=1, weights=(1.0, 0.5)):
    options = {"save_strategy": "steps", "save_steps": 1, "max_completion_length": 4, "reward_weights": list(weights)}
    trainer = online(folder, list(rewards), max_steps=steps, **options)
    DriftCallback(judge=judge, **SMALL).attach(trainer)
    trainer.train(resume_from_checkpoint="last")
    return trainer.state.global_step


def test_resuming_with_another_judge_or_reward_is_refused(tmp_path):
    train(tmp_path)
    changes = {"judge": {"judge": longer}, "reward function": {"rewards": (shorter, longer)}}
    for name, change in (changes | {"reward_weights": {"weights": (1.0, 2.0)}}).items():
        with pytest.raises(RobustRLHFError, match=f"another {name}"):
            train(tmp_path, steps=2, **change)
    assert train(tmp_path, steps=2) == 2


def test_a_function_is_checked_on_saved_rollouts_unless_it_is_random(tmp_path, monkeypatch):
    def rated(completions, trainer_state, **_):
        return [float(os.environ["RATE"]) * len(text) + trainer_state.global_step for text in completions]

    def noisy(completions, **_):
        return [random.SystemRandom().random() for _ in completions]

    monkeypatch.setenv("RATE", "1")
    train(tmp_path, (noisy, rated))
    assert train(tmp_path, (noisy, rated), steps=2) == 2
    monkeypatch.setenv("RATE", "-1")
    with pytest.raises(RobustRLHFError, match="function rated no longer gives the scores"):
        train(tmp_path, (noisy, rated), steps=3)


def test_no_file_holds_the_hub_token(tmp_path, hub):
    trainer = test_hub.reward(tmp_path, **test_hub.PUSHING)
    for work in (trainer.train, trainer.save_model):
        work()
        files = {str(file.relative_to(tmp_path)): file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
        assert test_hub.holding(files, test_hub.TOKEN) == []
    assert {"training_args.bin", "checkpoint-1/training_args.bin"} <= files.keys()
    assert trainer.args.hub_token == test_hub.TOKEN


def test_a_damaged_checkpoint_says_what_to_delete(tmp_path):
    train(tmp_path)
    (tmp_path / "checkpoint-1/model.safetensors").write_bytes(b"cut")
    with pytest.raises(RobustRLHFError, match=r"is damaged\. Delete .*checkpoint-1"):
        train(tmp_path, steps=2)


def test_a_judge_that_has_moved_is_the_same_one():
    here, moved = (ServerJudge(f"http://127.0.0.1:{port}/v1", "judge") for port in (1, 2))
    assert reward_identity(here) == reward_identity(moved)
