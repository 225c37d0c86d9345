import numpy as np
import pandas as pd
import pytest
import trl

from robust_rlhf import MemorizationCallback, RobustRewardTrainer, RobustRLHFError, ShortcutCallback
from tests import tiny, wandb_files
from tests.known import KnownReward
from tests.trainers.test_reward import margins, trainer_of

LEARNING = {"learning_rate": 3e-3, "per_device_train_batch_size": 16}


def test_every_visit_is_recorded_from_the_training_pass_and_once_after(tmp_path):
    pairs = tiny.pairs(10)
    trainer = trainer_of(tmp_path, pairs, num_train_epochs=3, per_device_train_batch_size=10, learning_rate=0.01)
    before = margins(trainer, pairs)
    trainer.train()
    table = pd.read_parquet(tmp_path / "memorization.parquet").sort_values("pair_id")
    assert [list(steps) for steps in table["steps"]] == [[1, 2, 3]] * 10
    assert table["first_margin"].tolist() == pytest.approx(before.tolist(), abs=1e-4)
    assert table["final_margin"].tolist() == pytest.approx(margins(trainer, pairs).tolist(), abs=1e-4)
    assert "train_loss" in trainer.state.log_history[-1]


@pytest.mark.parametrize(("quality", "epochs", "low", "high"), [(0, 25, 0.25, 1), (50, 2, -0.12, 0.12)])
def test_the_gap_opens_on_random_labels_and_not_on_learnable_ones(tmp_path, quality, epochs, low, high):
    def data(count, seed):
        pairs = tiny.pairs(count, quality=quality, seed=seed)
        return pairs.filter(lambda row: "bad" in row["rejected"] and "good" in row["chosen"]) if quality else pairs

    train, held_out = data(640 if quality else 48, 0), data(200, 1)
    trainer = trainer_of(
        tmp_path, train, extra={"eval_dataset": held_out}, num_train_epochs=epochs, watch_shortcuts=False, **LEARNING
    )
    trainer.train()
    assert low <= trainer.evaluate()["eval_memorization/gap"] <= high
    assert low <= tiny.logged(trainer, "memorization/final_gap")[0] <= high


def test_the_history_goes_on_after_a_resume(tmp_path):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3, "per_device_train_batch_size": 4}
    tables = []
    for folder, checkpoint in (
        (tmp_path / "whole", None),
        (tmp_path / "resumed", str(tmp_path / "whole/checkpoint-3")),
    ):
        trainer_of(folder, tiny.pairs(16), **options).train(checkpoint)
        tables.append(pd.read_parquet(folder / "memorization.parquet").sort_values("pair_id"))
    np.testing.assert_allclose(*(np.stack(table["margins"]) for table in tables), atol=1e-5)


@pytest.mark.parametrize(("length_bias", "expected"), [(0.7, ["length"]), (0.0, [])])
def test_a_shortcut_is_warned_about_once_and_only_if_planted(tmp_path, caplog, length_bias, expected):
    watch = ShortcutCallback()
    pairs = tiny.pairs(1280, length_bias=length_bias, quality=0 if length_bias else 2)
    trainer = trainer_of(
        tmp_path, pairs, extra={"callbacks": [watch]}, num_train_epochs=1, watch_memorization=False, **LEARNING
    )
    trainer.train()
    assert list(watch.alarms) == expected
    assert caplog.text.count("Shortcut: ") == len(expected)
    if length_bias:
        last = {
            name: tiny.logged(trainer, f"shortcuts/length/{name}")[-1]
            for name in ("reliance", "label_association", "wrong_way_accuracy")
        }
        assert last["reliance"] > last["label_association"] > 0.3 > last["wrong_way_accuracy"]


def spaces(prompt, answer):
    return answer.count(" ")


def test_functions_metadata_and_probes_are_logged_and_probes_keep_to_their_share(tmp_path):
    pairs = tiny.pairs(32).map(lambda _, i: {"model_a": "xy"[i % 2], "model_b": "z", "rater": "ann"}, with_indices=True)
    watch = ShortcutCallback([spaces], columns=["model", "rater"], probes=["length"], probe_time_share=1e-6)
    trainer = trainer_of(tmp_path, pairs, extra={"callbacks": [watch]}, max_steps=4, logging_steps=1)
    trainer.train()
    names = ("spaces/reliance", "model=x/reliance", "rater=ann/accuracy", "probes/accuracy")
    assert [len(tiny.logged(trainer, f"shortcuts/{name}")) for name in names] == [4, 4, 4, 1]
    assert not tiny.logged(trainer, "shortcuts/probes/length/verbose_over_concise")


def test_a_probe_is_logged_and_warns_once_the_model_can_do_its_questions(tmp_path, monkeypatch):
    watch = ShortcutCallback([], probes=["length"])
    trainer = trainer_of(tmp_path, tiny.pairs(8), extra={"callbacks": [watch]}, max_steps=1, logging_steps=1)
    monkeypatch.setattr(trainer, "reward_model", lambda **_: KnownReward(length=1))
    trainer.train()
    assert tiny.logged(trainer, "shortcuts/probes/length/verbose_over_concise")[0] > 0.5
    assert "length probe" in watch.alarms


@pytest.mark.parametrize("kind", [MemorizationCallback, ShortcutCallback])
def test_on_a_stock_trainer_a_callback_says_what_to_change_before_any_step(tmp_path, kind):
    args = tiny.args(trl.RewardConfig, tmp_path)
    stock = trl.RewardTrainer(
        tiny.classifier(), args, train_dataset=tiny.pairs(8), processing_class=tiny.tokenizer(), callbacks=[kind()]
    )
    for start in (lambda: kind().attach(stock), stock.train):
        with pytest.raises(RobustRLHFError, match="Change RewardTrainer to RobustRewardTrainer"):
            start()
    assert stock.state.global_step == 0


def test_wandb_gets_each_metric_once_a_log_with_a_fractional_interval(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    trainer_of(tmp_path, tiny.pairs(16), max_steps=8, logging_steps=0.25, report_to="wandb").train()
    history, _ = wandb_files.finished_run(tmp_path)
    for name in ("loss", "shortcuts/length/reliance", "memorization/cumulative_loss"):
        assert [row["train/global_step"] for row in history if f"train/{name}" in row] == [2, 4, 6, 8]
    assert sum("train/memorization/final_seen_accuracy" in row for row in history) == 1
    assert not any("train/memorization/final_gap" in row for row in history)


def test_wandb_gets_a_few_headlines_in_a_section_of_their_own(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    args = tiny.reward_args(tmp_path, max_steps=4, logging_steps=2, eval_strategy="steps", report_to="wandb")
    data = {"train_dataset": tiny.pairs(16), "eval_dataset": tiny.pairs(16, seed=1)}
    RobustRewardTrainer(tiny.classifier(), args, processing_class=tiny.tokenizer(), **data).train()
    history, _ = wandb_files.finished_run(tmp_path)

    def series(key):
        return [(row["train/global_step"], row[key]) for row in history if key in row]

    names = {key.split("/")[1] for row in history for key in row if key.startswith("at_a_glance/")}
    assert names == {"held_out_accuracy", "memorization_gap", "largest_reliance", "alarms", "summary"}
    assert series("at_a_glance/held_out_accuracy") == series("eval/accuracy")
    largest, length = (dict(series(k)) for k in ("at_a_glance/largest_reliance", "train/shortcuts/length/reliance"))
    assert largest[4] >= abs(length[4]) > 0
    assert "Held-out accuracy is" in next(tmp_path.rglob("at_a_glance/summary*.table.json")).read_text()
