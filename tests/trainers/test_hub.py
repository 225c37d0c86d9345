"""What reaches the Hub, whose client is replaced by one that only notes the files."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from robust_rlhf import DriftCallback, RewardModel, RobustRewardTrainer
from tests import tiny
from tests.trainers import test_dpo, test_ppo
from tests.trainers.test_drift_callback import SMALL, longer, online

TOKEN = "not-a-real-token"
PUSHING = {"push_to_hub": True, "hub_token": TOKEN, "hub_strategy": "checkpoint"}
PUSHING |= {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture
def hub(monkeypatch):
    uploaded = {}

    def upload_folder(self, folder_path, path_in_repo="", allow_patterns=None, ignore_patterns=None, **_):
        files = [str(file.relative_to(folder_path)) for file in Path(folder_path).rglob("*") if file.is_file()]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            uploaded[str(Path(path_in_repo, name))] = Path(folder_path, name).read_bytes()
        (job := Future()).set_result(None)
        return job

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(HfApi, "create_repo", lambda *args, **kwargs: SimpleNamespace(repo_id="someone/model"))
    return uploaded


def reward(folder, **options):
    args = tiny.reward_args(folder, max_steps=1, **options)
    return RobustRewardTrainer(tiny.classifier(), args, train_dataset=tiny.pairs(8), processing_class=tiny.tokenizer())


def dpo(folder, **options):
    return test_dpo.trainer_of(folder, tiny.pairs(8), lora=True, max_steps=1, **options)


def grpo(folder, **options):
    return online(folder, longer, max_steps=1, max_completion_length=4, log_completions=True, **options)


def ppo(folder, **options):
    return test_ppo.trainer_of(folder, longer, total_episodes=8, **options)[0]


def holding(files, *texts):
    return sorted(name for name, content in files.items() if any(text.encode() in content for text in texts))


@pytest.mark.parametrize("build", [reward, dpo, grpo, pytest.param(ppo, marks=test_ppo.needs_ppo)])
def test_the_model_is_uploaded_and_no_prompt_key_or_unknown_file(tmp_path, hub, build):
    (tmp_path / "notes").mkdir()
    for name in ("listed_pairs.csv", "todo.txt", "notes/config.json"):
        (tmp_path / name).write_text("Q10?")
    trainer = build(tmp_path, **PUSHING)
    if build is not reward:
        DriftCallback(max_new_tokens=2, **SMALL).attach(trainer)
    trainer.train()
    trainer.save_model()
    secrets = [TOKEN, *(f"Q{n}?" for n in range(10, 32)), *(f"Q0-{n}?" for n in range(8))]
    on_disk = {file.name: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()}
    assert build is reward or "drift.json" in holding(on_disk, *secrets)
    assert holding(hub, *secrets) == []
    assert not any(name.startswith("completions") for name in hub)
    weights = "adapter_model.safetensors" if build is dpo else "model.safetensors"
    assert {weights, "tokenizer.json", "README.md", "last-checkpoint/optimizer.pt"} <= hub.keys()


def test_what_is_uploaded_scores_as_the_folder_does_and_reports_go_only_when_asked(tmp_path, hub):
    trainer = reward(tmp_path / "out", show_training_text=True, hub_token=TOKEN)
    trainer.train()
    for name in ("report.html", "todo.txt"):
        (tmp_path / "out" / name).write_text("Q1?")
    trainer.push_to_hub()
    assert holding(hub, "Q1?", TOKEN) == ["report.html"]
    (tmp_path / "clone").mkdir()
    for name, content in hub.items():
        (tmp_path / "clone" / name).write_bytes(content)
    there, here = (RewardModel.from_pretrained(tmp_path / name)(["Q?"], [" good"]) for name in ("clone", "out"))
    assert there == here
