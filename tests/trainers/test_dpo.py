import math

import pandas as pd
import peft
import pytest
import torch
import trl

from robust_rlhf import RobustDPOConfig, RobustDPOTrainer, RobustRLHFError
from robust_rlhf.scoring.language import LanguageModel, Sample
from tests import tiny

STEPS = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
}


def trainer_of(folder, pairs, kind=RobustDPOTrainer, lora=False, **options):
    args = tiny.args(RobustDPOConfig if kind is RobustDPOTrainer else trl.DPOConfig, folder, **STEPS | options)
    torch.manual_seed(0)
    extra = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")} if lora else {"ref_model": tiny.policy(1)}
    return kind(tiny.policy(), args=args, train_dataset=pairs, processing_class=tiny.tokenizer(), **extra)


def implicit_margins(trainer):
    def log_probabilities(model, side):
        samples = [Sample(row["prompt_ids"], row[f"{side}_ids"], "") for row in trainer.train_dataset]
        return LanguageModel(model, None).log_probabilities(samples)

    ratios = [
        log_probabilities(trainer.model, s) - log_probabilities(tiny.policy(1), s) for s in ("chosen", "rejected")
    ]
    return trainer.beta * (ratios[0] - ratios[1])


@pytest.mark.parametrize(
    "options", [{}, {"lora": True}, {"loss_type": "ipo", "learning_rate": 1e-3}, {"ld_alpha": 0.5}]
)
def test_loss_and_weights_equal_stock(tmp_path, options):
    stock, ours = (
        trainer_of(tmp_path, tiny.pairs(20), kind, gradient_accumulation_steps=2, **options)
        for kind in (trl.DPOTrainer, RobustDPOTrainer)
    )
    stock.train()
    ours.train()
    assert tiny.logged(ours, "loss") == pytest.approx(tiny.logged(stock, "loss"), abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-6, rtol=0)
    first_step = pd.read_parquet(tmp_path / "memorization.parquet")[:8]["first_margin"].mean()
    assert first_step == pytest.approx(tiny.logged(stock, "rewards/margins")[0], abs=1e-5)


def test_our_loss_with_unit_weights_trains_as_trls(tmp_path):
    plain, weighted = (
        trainer_of(tmp_path, pairs) for pairs in (tiny.pairs(12), tiny.pairs(12).add_column("pair_weight", [1.0] * 12))
    )
    plain.train()
    weighted.train()
    torch.testing.assert_close(weighted.model.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precompute", [False, True])
def test_margins_stay_with_their_pair_through_drops_shuffling_and_precomputing(tmp_path, precompute):
    pairs = tiny.pairs(12).map(
        lambda row, i: {"prompt": "and " * 99 * (i in (2, 7)) + row["prompt"]}, with_indices=True
    )
    trainer = trainer_of(tmp_path, pairs, learning_rate=0.0, max_length=64, precompute_ref_log_probs=precompute)
    trainer.train()
    table = pd.read_parquet(tmp_path / "memorization.parquet").sort_values("pair_id")
    assert table["pair_id"].tolist() == [0, 1, 3, 4, 5, 6, 8, 9, 10, 11]
    for column in ("first_margin", "final_margin"):
        assert table[column].tolist() == pytest.approx(implicit_margins(trainer), abs=1e-4)
    assert "eval_shortcuts/length/reliance" in trainer.evaluate(tiny.pairs(8, seed=1))


def test_ties_and_the_offset_match_a_loss_worked_by_hand(tmp_path):
    trainer = trainer_of(
        tmp_path, tiny.pairs(4, length_bias=3).add_column("tie", [False] * 3 + [True]), shortcut_offset=["length"]
    )
    offsets = list(trainer.train_dataset["shortcut_offset"])
    *won, tied = implicit_margins(trainer) + offsets
    trainer.train()
    costs = [math.log1p(math.exp(-logit)) for logit in (*won, tied, -tied)]
    assert any(offsets)
    assert tiny.logged(trainer, "loss") == pytest.approx([(sum(costs[:3]) + sum(costs[3:]) / 2) / 4], abs=1e-4)


def test_another_loss_refuses_a_repair_before_training(tmp_path):
    with pytest.raises(RobustRLHFError, match="need loss_type=sigmoid"):
        trainer_of(tmp_path, tiny.pairs(4), loss_type="hinge", shortcut_offset=["length"])
