import pytest
import trl

from robust_rlhf import DriftCallback, RobustDPOConfig, RobustDPOTrainer
from robust_rlhf.cli.main import main
from tests import tiny
from tests.trainers import test_ppo
from tests.trainers.test_reward import margins, trainer_of

LABELS = ("Outcome", "Found", "Repair", "Cost", "Next")


def summary(capsys):
    lines = [line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if line.startswith(LABELS)]
    assert len(lines) == len(dict(lines))
    return dict(lines)


@pytest.mark.parametrize("evaluated", ["epoch", "no"])
def test_the_accuracy_is_the_trained_models_and_stands_beside_the_baselines(tmp_path, capsys, evaluated):
    held_out = tiny.pairs(40, quality=0, seed=1)
    trainer = trainer_of(
        tmp_path, tiny.pairs(8), extra={"eval_dataset": held_out}, max_steps=1, eval_strategy=evaluated
    )
    trainer.train()
    said = summary(capsys)
    gaps = [len(row["chosen"].split()) - len(row["rejected"].split()) for row in held_out]
    longer = sum((gap > 0) + (gap == 0) / 2 for gap in gaps) / len(gaps)
    assert f"accuracy is {(margins(trainer, held_out) > 0).double().mean():.0%} [" in said["Outcome"]
    assert f'"the longer answer wins" {longer:.0%}' in said["Outcome"]
    assert said["Outcome"].startswith("No better than chance")
    assert "robust-rlhf check" in said["Next"]


@pytest.mark.parametrize("shared", [0, 10])
def test_held_out_pairs_whose_prompts_were_trained_on_are_counted(tmp_path, capsys, shared):
    train, held_out = tiny.pairs(16), tiny.pairs(20, seed=1)
    held_out = held_out.map(lambda row, n: {"prompt": train[n]["prompt"]} if n < shared else row, with_indices=True)
    trainer_of(tmp_path, train, extra={"eval_dataset": held_out}, max_steps=1).train()
    said = summary(capsys)["Outcome"]
    assert "50% of the held-out pairs share" in said if shared else "split_pairs" not in said


def test_a_command_prints_the_summary_once(tmp_path, classifier_path, capsys):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(8))
    flags = f"--model_name_or_path {classifier_path} --dataset_name {data} --output_dir {tmp_path}/out --max_steps 1"
    assert main(["reward", *flags.split(), "--save_strategy", "no", "--report_to", "none"]) == 0
    assert summary(capsys)["Next"].startswith(f"robust-rlhf audit --model_name_or_path {tmp_path}/out ")


def test_dpo_says_that_nothing_was_held_out_and_can_be_silenced(tmp_path, policy_path, capsys):
    args = tiny.args(RobustDPOConfig, tmp_path, max_steps=1)
    trainer = RobustDPOTrainer(policy_path, args=args, train_dataset=tiny.pairs(8))
    trainer.train()
    said = summary(capsys)
    assert said["Outcome"].startswith("No pairs were held out")
    assert "Drift was not watched" in said["Found"]
    trainer.prints_summary = False
    trainer.train()
    assert not summary(capsys)


@pytest.mark.trl
def test_a_policy_trained_on_rollouts_reports_its_drift(tmp_path, policy_path, classifier_path, capsys):
    if test_ppo.HAS_PPO:
        trainer = test_ppo.trainer_of(tmp_path, classifier_path, total_episodes=8)[0]
    else:
        args = tiny.args(trl.GRPOConfig, tmp_path, max_steps=1, max_completion_length=4)
        data = tiny.pairs(8).select_columns("prompt")
        trainer = trl.GRPOTrainer(policy_path, lambda completions, **_: list(map(len, completions)), args, data)
    drift = DriftCallback(num_prompts=4, pushback_questions=0, max_new_tokens=4).attach(trainer)
    trainer.train()
    said = summary(capsys)
    assert f"{float(drift.result().checks[-1].levels['kl']):.2f} nats" in said["Outcome"]
    assert "robust-rlhf drift" in said["Next"]
