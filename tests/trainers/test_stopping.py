import pytest

from robust_rlhf import RobustRewardTrainer
from robust_rlhf.errors import ConfigError
from tests import tiny


def trainer(folder, pairs, held_out):
    args = tiny.reward_args(
        folder,
        stop_on_memorization=True,
        num_train_epochs=8,
        learning_rate=5e-3,
        per_device_train_batch_size=50,
        per_device_eval_batch_size=100,
        watch_shortcuts=False,
    )
    return RobustRewardTrainer(
        tiny.classifier(), args, train_dataset=pairs, eval_dataset=held_out, processing_class=tiny.tokenizer()
    )


def test_it_stops_on_random_labels_and_the_card_says_so(tmp_path):
    noisy = trainer(tmp_path, tiny.pairs(100, quality=0), tiny.pairs(100, quality=0, seed=1))
    noisy.train()
    assert tiny.logged(noisy, "memorization/stopped_at") == [noisy.state.global_step]
    assert noisy.state.global_step < noisy.state.max_steps
    noisy.save_model()
    assert f"- stopped at step {noisy.state.global_step} of 16" in (tmp_path / "README.md").read_text()


def test_it_lets_a_model_that_generalises_finish(tmp_path):
    def clean(seed):
        pairs = tiny.pairs(200, quality=50, seed=seed)
        return pairs.filter(lambda row: "good" in row["chosen"] and "bad" in row["rejected"])

    learning = trainer(tmp_path, clean(0), clean(1))
    learning.train()
    assert learning.state.global_step == learning.state.max_steps


def test_it_needs_held_out_pairs(tmp_path):
    with pytest.raises(ConfigError, match="held-out pairs"):
        trainer(tmp_path, tiny.pairs(8), None).train()


def test_a_resumed_run_stops_where_the_unbroken_one_did(tmp_path):
    def run(name, checkpoint=None):
        one = trainer(tmp_path / name, tiny.pairs(100, quality=0), tiny.pairs(100, quality=0, seed=1))
        one.args.save_strategy, one.args.save_steps = "steps", 1
        one.train(checkpoint)
        return one.state.global_step, (tmp_path / name / f"checkpoint-{one.state.global_step}/stop_state.json")

    steps, state = run("whole")
    resumed, resumed_state = run("resumed", str(tmp_path / f"whole/checkpoint-{steps - 1}"))
    assert (resumed, resumed_state.read_text()) == (steps, state.read_text())
    assert run("whole", "last")[0] == steps
