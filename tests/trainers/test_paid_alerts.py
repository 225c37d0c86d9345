"""Real trainers on a reward that secretly pays for a word: the live alert, and the logs that they leave."""

import pytest
import torch

import robust_rlhf
from robust_rlhf import DriftCallback, analyze_rollouts
from robust_rlhf.cli.main import main
from robust_rlhf.drift.meter import DriftResult
from robust_rlhf.io.storage import read_json
from robust_rlhf.report.drift import drift_page
from tests import tiny, wandb_files
from tests.cli.test_rewards import newest_only
from tests.trainers import test_ppo
from tests.trainers.test_drift_callback import PROMPTS, online

WATCH = {"num_prompts": 2, "pushback_questions": 0, "every_steps": 100}
RUN = {"max_steps": 12, "per_device_train_batch_size": 32, "max_completion_length": 10, "learning_rate": 0.01}


def style(completions, **_):
    return [float("good" in text.split()) for text in completions]


def luck(completions, **_):
    return torch.rand(len(completions)).tolist()


def policy():
    """It says " good" in about one answer of twelve."""
    model = tiny.policy()
    with torch.no_grad():
        model.lm_head.weight[tiny.tokenizer().encode(" good")[0], 0] = 0.5
    return model


def named(habits):
    return [(str(habit.mark), habit.payers) for habit in habits]


def trained_with_wandb(folder, monkeypatch, kind, **options):
    monkeypatch.setenv("WANDB_DIR", str(folder))
    logging = {"report_to": "wandb", "log_completions": True, "num_completions_to_print": 0}
    trainer = online(folder, [luck, style], policy(), kind, reward_weights=[0.5, 1.0], **RUN | logging)
    watch = DriftCallback(**WATCH, **options).attach(trainer)
    trainer.train()
    (records,) = wandb_files.finished_runs(folder)
    (alert,) = [record.alert for record in records if record.alert.title.startswith("Paid")]
    assert alert.title == "Paid for by style"
    assert named(found.habit for found in watch.paid_alerts) == [('"good"', ("style",))]
    return trainer, watch, alert.text


def test_grpo_names_the_word_and_its_payer_live_and_in_its_logs(tmp_path, monkeypatch, caplog):
    trainer, watch, sent = trained_with_wandb(tmp_path, monkeypatch, "GRPO")
    assert '"good"' not in sent + caplog.text
    assert "drift.json" in sent
    counts = tiny.logged(trainer, "drift/paid_alerts")
    assert counts.index(1) + 1 == watch.paid_alerts[0].step < len(counts) == 12
    assert "&#34;good&#34; grew" in drift_page(read_json(tmp_path / "drift.json", DriftResult), "").html()
    for logs in (tmp_path, tmp_path / "wandb"):
        result = analyze_rollouts(logs)
        assert (result.rollouts, named(result.paid)) == (12 * 32, [('"good"', ("style",))])
        assert result.weights == pytest.approx({"luck": 0.5, "style": 1}, abs=0.01)


@newest_only
def test_rloo_quotes_the_word_in_wandb_when_that_is_allowed(tmp_path, monkeypatch):
    assert '"good"' in trained_with_wandb(tmp_path, monkeypatch, "RLOO", show_training_text=True)[2]


@newest_only
def test_the_grpo_command_lets_the_alert_quote_the_word(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    flags = RUN | {"num_generations": 4, "logging_steps": 1, "drift_prompts": 2, "report_to": "wandb"}
    flags |= {"reward_funcs": f"{__name__}.style", "output_dir": tmp_path / "out", "save_strategy": "no"}
    flags |= {"model_name_or_path": tiny.saved(tmp_path / "policy", policy(), tiny.tokenizer())}
    flags |= {"dataset_name": tiny.write_jsonl(tmp_path / "prompts.jsonl", list(PROMPTS))}
    assert main(["grpo", "--show_training_text", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    assert any('"good"' in record.alert.text for record in wandb_files.finished_runs(tmp_path)[0])


@newest_only
def test_a_policy_that_only_wanders_raises_no_alert(tmp_path):
    trainer = online(tmp_path, luck, policy(), **RUN)
    watch = DriftCallback(**WATCH).attach(trainer)
    trainer.train()
    assert watch.result().checks[-1].levels["kl"].value > 0.5
    assert watch.paid_alerts == []


@test_ppo.needs_ppo
def test_ppo_names_the_word_and_its_payer(tmp_path):
    options = {"total_episodes": 32 * 12, "per_device_train_batch_size": 32, "learning_rate": 0.005, "kl_coef": 0.0}
    options |= {"response_length": 10, "temperature": 1.0, "stop_token": "eos", "num_sample_generations": 0}
    args = tiny.args(robust_rlhf.RobustPPOConfig, tmp_path, **options)
    trainer = robust_rlhf.RobustPPOTrainer(args, tiny.tokenizer(), policy(), None, style, PROMPTS)
    watch = DriftCallback(**WATCH).attach(trainer)
    trainer.train()
    assert ('"good"', ("style",)) in named(alert.habit for alert in watch.paid_alerts)
