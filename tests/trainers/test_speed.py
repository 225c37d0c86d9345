import logging

import peft
import pytest
import torch
import trl
from datasets import Dataset

from robust_rlhf import RobustDPOConfig, RobustDPOTrainer, RobustRewardConfig, RobustRewardTrainer
from robust_rlhf.scoring.packing import say_once
from tests import tiny

KINDS = {
    "reward": (trl.RewardTrainer, RobustRewardTrainer, RobustRewardConfig, tiny.classifier, "SEQ_CLS"),
    "dpo": (trl.DPOTrainer, RobustDPOTrainer, RobustDPOConfig, tiny.policy, "CAUSAL_LM"),
}


def pairs():
    rows = [row | {"prompt": "and so on " * (i % 5) + row["prompt"]} for i, row in enumerate(tiny.pairs(12))]
    return Dataset.from_list(rows)


def trained(kind, stock, folder, lora=False, backend="sdpa", **options):
    """The trainer, and how many tokens its model read in training."""
    theirs, ours, config, build, task = KINDS[kind]
    options = {"per_device_train_batch_size": 6, "num_train_epochs": 1, "logging_steps": 1} | options
    args = tiny.args(config, folder, optim="sgd", learning_rate=0.1, watch_memorization=False, **options)
    extra = {"ref_model": tiny.policy(1)} if kind == "dpo" and not lora else {}
    extra |= {"peft_config": peft.LoraConfig(task_type=task, init_lora_weights=False)} if lora else {}
    model, read = build(), []
    model.set_attn_implementation(backend)
    model.get_input_embeddings().register_forward_hook(lambda module, ids, output: read.append(ids[0].numel()))
    trainer = (theirs if stock else ours)(
        model, args=args, train_dataset=pairs(), processing_class=tiny.tokenizer(), **extra
    )
    trainer.train()
    return trainer, sum(read)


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
    assert packed < (padded if "max_length" in options else 0.7 * padded)
    for theirs, own in zip(stock.state.log_history[:-1], ours.state.log_history, strict=False):
        assert {name: own[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_it_can_be_turned_off(tmp_path, kind):
    assert trained(kind, False, tmp_path, skip_padding=False)[1] == trained(kind, True, tmp_path)[1]


@pytest.mark.parametrize(("kind", "instead"), [("reward", "groups of similar length"), ("dpo", "padded batches")])
def test_another_attention_back_end_is_kept_and_the_fallback_is_named_once(tmp_path, caplog, kind, instead):
    say_once.cache_clear()
    caplog.set_level(logging.INFO, "robust_rlhf")
    stock, ours = (trained(kind, is_stock, tmp_path, backend="eager")[0] for is_stock in (True, False))
    assert ours.model.config._attn_implementation == "eager"
    assert caplog.text.count(f"Training on {instead}: the attention back end is eager") == 1
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-6, rtol=1e-5)
