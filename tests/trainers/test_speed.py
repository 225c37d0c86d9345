import logging
from collections import Counter
from contextlib import nullcontext

import pandas as pd
import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from robust_rlhf import MemorizationCallback, RobustDPOConfig, RobustDPOTrainer, RobustRewardConfig, RobustRewardTrainer
from robust_rlhf.memorization.estimate import load_scores
from robust_rlhf.scoring.packing import say_once, why_packing_unsupported
from robust_rlhf.trainers.speed import padded_pair_size
from tests import tiny

KINDS = {
    "reward": (trl.RewardTrainer, RobustRewardTrainer, RobustRewardConfig, tiny.classifier, "SEQ_CLS"),
    "dpo": (trl.DPOTrainer, RobustDPOTrainer, RobustDPOConfig, tiny.policy, "CAUSAL_LM"),
}


def pairs():
    rows = [row | {"prompt": "and so on " * (i % 5) + row["prompt"]} for i, row in enumerate(tiny.pairs(12))]
    return Dataset.from_list(rows)


def trained(kind, stock, folder, lora=False, leaks=False, **options):
    """The trainer, and how many tokens its model read in each pass."""
    theirs, ours, config, build, task = KINDS[kind]
    options = {
        "per_device_train_batch_size": 6,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "watch_memorization": False,
    } | options
    args = tiny.args(config, folder, optim="sgd", learning_rate=0.1, **options)
    extra = {"ref_model": tiny.policy(1)} if kind == "dpo" and not lora else {}
    extra |= {"peft_config": peft.LoraConfig(task_type=task, init_lora_weights=False)} if lora else {}
    model, read = build(), []
    if leaks:
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))
    assert bool(why_packing_unsupported(model)) == leaks
    model.get_input_embeddings().register_forward_hook(lambda module, ids, output: read.append(ids[0].numel()))
    trainer = (theirs if stock else ours)(
        model, args=args, train_dataset=pairs(), processing_class=tiny.tokenizer(), **extra
    )
    trainer.train()
    return trainer, read


def assert_same_training(stock, ours, names=None):
    for theirs, own in zip(stock.state.log_history[:-1], ours.state.log_history, strict=False):
        theirs = {name: theirs[name] for name in names or theirs}
        assert {name: own[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("reward", {}),
        ("reward", {"lora": True, "gradient_checkpointing": True, "activation_checkpointing": True}),
        ("dpo", {"lora": True, "gradient_checkpointing": True, "activation_checkpointing": True}),
        ("dpo", {"loss_type": ["sigmoid", "sft"]}),
        ("dpo", {"use_weighting": True}),
        ("dpo", {"max_length": 24, "truncation_mode": "keep_end"}),
        ("dpo", {"max_length": 24}),
    ],
)
def test_packed_training_reads_fewer_tokens_and_gives_stocks_metrics_and_weights(tmp_path, kind, options):
    (stock, padded), (ours, packed) = (trained(kind, is_stock, tmp_path, **options) for is_stock in (True, False))
    assert sum(packed) < (1 if "max_length" in options else 0.7) * sum(padded)
    assert_same_training(stock, ours)


@pytest.mark.parametrize("kind", KINDS)
def test_it_can_be_turned_off(tmp_path, kind):
    assert trained(kind, False, tmp_path, skip_padding=False)[1] == trained(kind, True, tmp_path)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_cannot_be_packed_is_sorted_on_length_and_says_why_once(tmp_path, caplog, monkeypatch, kind):
    # These texts are too short to pay for a second pass.
    monkeypatch.setattr("robust_rlhf.scoring.batching._PASS_COST", 4)
    say_once.cache_clear()
    caplog.set_level(logging.INFO, "robust_rlhf")
    (stock, padded), (ours, grouped) = (trained(kind, is_stock, tmp_path, leaks=True) for is_stock in (True, False))
    assert caplog.text.count("Training on groups of similar length: in a trial") == 1
    assert sum(grouped) < sum(padded)
    assert_same_training(stock, ours)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 5])
def test_accumulated_batches_run_as_fewer_with_stocks_gradient_and_no_larger_pass(tmp_path, kind, size):
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 5, "watch_memorization": True}
    options |= {"token_budget": 10_000} if size > 1 else {}
    (stock, padded), (ours, regrouped) = (trained(kind, is_stock, tmp_path, **options) for is_stock in (True, False))
    # The last two passes score the pairs after training.
    assert len(regrouped[:-2]) < len(padded)
    assert size > 1 or max(regrouped[:-2]) <= max(padded)
    assert_same_training(stock, ours, ["loss", "grad_norm", "num_tokens", "epoch"])
    assert ours.callback_of(MemorizationCallback).table()["visits"].tolist() == [1] * 12


@pytest.mark.parametrize(("kind", "options"), [("reward", {"token_budget": 0}), ("dpo", {"loss_type": ["sft"]})])
def test_batches_stay_apart_on_request_and_for_a_loss_over_tokens(tmp_path, kind, options):
    options = options | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}
    assert len(trained(kind, False, tmp_path, **options)[1]) == 12


def test_the_default_budget_ignores_a_pair_that_was_dropped():
    tokenised = Dataset.from_dict({"chosen_ids": [[1] * 50, [1] * 5000], "rejected_ids": [[1] * 40, [1] * 9]})
    assert padded_pair_size(tokenised.select([0]), 4096) == 100


def test_under_longrope_accumulated_batches_keep_stocks_gradient(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}

    def build():
        torch.manual_seed(0)
        config = tiny.config("phi3", num_labels=1, original_max_position_embeddings=28, rope_parameters=rope)
        return AutoModelForSequenceClassification.from_config(config)

    monkeypatch.setitem(KINDS, "reward", (*KINDS["reward"][:3], build, "SEQ_CLS"))
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "token_budget": 10_000}
    assert_same_training(*(trained("reward", stock, tmp_path, **options)[0] for stock in (True, False)), ["loss"])


class HostReads(torch.overrides.TorchFunctionMode):
    """Counts, within steps, the calls that on a GPU would wait for it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__"):
            self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_reads_the_device_no_more_often_than_stocks(tmp_path, monkeypatch, kind):
    def reads(stock):
        trainer, counter = KINDS[kind][0 if stock else 1], HostReads()
        step = trainer.training_step

        def counted(self, *args):
            # The first step holds the trial of packing.
            with counter if self.state.global_step else nullcontext():
                return step(self, *args)

        with monkeypatch.context() as patch:
            patch.setattr(trainer, "training_step", counted)
            trained(kind, stock, tmp_path, watch_memorization=True)
        return counter.counts.total()

    assert 0 < reads(stock=False) <= reads(stock=True)


@pytest.mark.parametrize(("asked", "epochs", "scored"), [(None, 1, 2), (None, 25, 6), (4, 1, 4), (-1, 1, 12)])
def test_the_final_pass_is_a_sample_that_grows_with_the_run(tmp_path, monkeypatch, asked, epochs, scored):
    monkeypatch.setattr("robust_rlhf.trainers.callbacks.memorization._FEWEST_FINAL_PAIRS", 2)
    options = {"watch_memorization": True, "watch_final_pairs": asked, "num_train_epochs": epochs, "logging_steps": 50}
    trainer, _ = trained("reward", False, tmp_path, **options)
    assert trainer.callback_of(MemorizationCallback).table()["final_margin"].notna().sum() == scored
    assert tiny.logged(trainer, "memorization/final_seen_accuracy")


def test_the_estimate_scores_the_other_pairs_with_the_saved_model_and_with_no_other(tmp_path, caplog):
    whole, sampled = tmp_path / "whole", tmp_path / "sampled"
    for folder, count in ((whole, -1), (sampled, 4)):
        trained("reward", False, folder, watch_memorization=True, watch_final_pairs=count)[0].save_model()
    assert load_scores(sampled).table["tm"].notna().sum() == 4
    pd.testing.assert_frame_equal(load_scores(sampled, pairs=pairs()).table, load_scores(whole).table, atol=1e-4)
    other = tiny.classifier()
    other.score.weight.data *= -20
    other.save_pretrained(sampled)
    assert load_scores(sampled, pairs=pairs()).table["tm"].notna().sum() == 4
    assert "another training's model" in caplog.text


def test_held_out_pairs_that_were_just_evaluated_are_not_scored_again(tmp_path):
    def run(strategy):
        model, read = tiny.classifier(), []
        model.score.register_forward_hook(lambda module, inputs, output: read.append(len(output) // 2))
        args = tiny.reward_args(tmp_path, max_steps=1, eval_strategy=strategy, eval_steps=1, watch_shortcuts=False)
        data = {"train_dataset": pairs(), "eval_dataset": tiny.pairs(7, seed=1), "processing_class": tiny.tokenizer()}
        trainer = RobustRewardTrainer(model, args, **data)
        trainer.train()
        return read.count(7), tiny.logged(trainer, "memorization/final_unseen_accuracy")

    assert run("steps") == run("no") != (1, [])
