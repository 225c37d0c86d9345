import math
import subprocess
import sys

import peft
import pytest
import torch
import trl
from datasets import Dataset, concatenate_datasets
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer.reward_trainer import DataCollatorForPreference

from robust_rlhf import MemorizationCallback, RewardModel, RobustRewardTrainer, RobustRLHFError, load_pairs
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.intervals import gap_correlation
from robust_rlhf.trainers.pair_trainer import pair_loss
from tests import tiny


def trainer_of(folder, pairs, model=None, tokenizer=None, extra=None, **options):
    model, tokenizer = model or tiny.classifier(), tokenizer or tiny.tokenizer()
    return RobustRewardTrainer(
        model, tiny.reward_args(folder, **options), train_dataset=pairs, processing_class=tokenizer, **extra or {}
    )


def margins(trainer, pairs):
    reward = trainer.reward_model()
    return reward.score(list(pairs["prompt"]), list(pairs["chosen"])) - reward.score(
        list(pairs["prompt"]), list(pairs["rejected"])
    )


@pytest.mark.parametrize("case", ["plain", "chat", "implicit", "margin", "lora"])
def test_loss_and_weights_equal_stock(tmp_path, case):
    pairs = tiny.pairs(28).map(lambda row, i: {"prompt": "and so " * 20 * (i % 3) + row["prompt"]}, with_indices=True)
    pairs = {
        "chat": lambda: pairs.map(tiny.as_messages),
        "implicit": lambda: pairs.map(
            lambda r: {s: r["prompt"] + r[s] for s in ("chosen", "rejected")}, remove_columns="prompt"
        ),
        "margin": lambda: pairs.add_column("margin", [row / 10 for row in range(28)]),
    }.get(case, lambda: pairs)()
    options = {
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "logging_steps": 1,
    }
    options |= {"optim": "sgd", "learning_rate": 0.1, "center_rewards_coefficient": 0.01}
    trainers = []
    for kind in (trl.RewardTrainer, RobustRewardTrainer):
        lora = peft.LoraConfig(task_type="SEQ_CLS") if case == "lora" else None
        args = tiny.args(trl.RewardConfig, tmp_path, **options)
        trainers.append(
            kind(tiny.classifier(), args, train_dataset=pairs, processing_class=tiny.tokenizer(), peft_config=lora)
        )
        trainers[-1].train()
    stock, ours = trainers
    assert list(ours.train_dataset["chosen_ids"]) == list(stock.train_dataset["chosen_ids"])
    for name in ("loss", "accuracy", "num_tokens"):
        assert tiny.logged(ours, name) == pytest.approx(tiny.logged(stock, name), abs=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-5, rtol=0)


def test_conversations_that_share_no_prompt_train_as_in_stock(tmp_path):
    def conversation(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    pairs = Dataset.from_list([{"chosen": conversation("Hi", "good"), "rejected": conversation("Hello", "bad")}])
    trainer = trainer_of(tmp_path, pairs, max_steps=1, logging_steps=1)
    trainer.train()
    assert tiny.tokenizer().decode(trainer.train_dataset[0]["rejected_ids"]) == "<s>user: Hello</s>assistant: bad</s>"


def test_the_reward_function_reads_the_ids_that_training_read(tmp_path):
    trainer = trainer_of(tmp_path, Dataset.from_list([{"prompt": "Hi", "chosen": " yes", "rejected": " no"}]))
    trainer.save_model()
    ids = RewardModel.from_pretrained(tmp_path).encoder.encode(["Hi"], [" yes"])
    assert ids == list(trainer.train_dataset["chosen_ids"])
    assert ids[0][-1] == 2


def test_missing_margins_ties_and_weights_match_a_loss_worked_by_hand(tmp_path):
    base = tiny.pairs(4)
    rich = base.select([0, 2, 3]).add_column("margin", [0.1, 0.3, 5.0]).add_column("tie", [False, False, True])
    pairs = concatenate_datasets([base.select([1]), rich.add_column("pair_weight", [1.0, 2.0, 1.0])])
    trainer = trainer_of(tmp_path, pairs, max_steps=1, logging_steps=1, tie_weight=0.5)
    a, b, c, tied = margins(trainer, pairs).tolist()
    trainer.train()

    def cost(margin):
        return math.log1p(math.exp(-margin))

    expected = (cost(a) + cost(b - 0.1) + 2 * cost(c - 0.3) + 0.5 * (cost(tied) + cost(-tied)) / 2) / 4
    assert tiny.logged(trainer, "loss") == pytest.approx([expected], abs=1e-4)
    assert tiny.logged(trainer, "accuracy") == pytest.approx([sum(margin > 0 for margin in (a, b, c)) / 3])


@given(st.floats(-30, 30), st.floats(0, 3))
def test_a_tie_costs_the_same_either_way_round_and_least_at_zero(margin, required):
    ones = torch.ones(2)
    one, other = pair_loss(
        torch.tensor([margin, -margin]), tie=ones.bool(), required=required * ones, offset=0 * ones, weight=ones
    )
    assert one == other >= math.log(2) - 1e-6


def test_a_tie_costs_log_two_where_the_margin_cancels_the_offset():
    margin, one = torch.tensor([-1.5]), torch.ones(1)
    assert pair_loss(margin, tie=one.bool(), required=one, offset=-margin, weight=one) == pytest.approx(math.log(2))


def test_overlong_pairs_are_counted_by_source_and_ids_still_fit_their_text(tmp_path):
    pairs = tiny.pairs(10).map(
        lambda row, i: {
            "chosen": row["chosen"] + " and" * 99 * (i in (2, 7)),
            "source": "padded" if i == 7 else "human",
        },
        with_indices=True,
    )
    trainer = trainer_of(tmp_path, pairs, max_length=40)
    assert trainer.dropped["train"] == {"human": 1, "padded": 1}
    assert [(row["pair_id"], row["prompt"]) for row in trainer.train_dataset] == [
        (i, f"Q0-{i}?") for i in (0, 1, 3, 4, 5, 6, 8, 9)
    ]
    with pytest.raises(RobustRLHFError, match="All 10 train pairs are over max_length"):
        trainer_of(tmp_path, pairs, max_length=3)


def test_a_collator_sees_pair_id_and_the_model_does_not(tmp_path):
    collated, forwarded = set(), set()

    def spy(rows):
        collated.update(rows[0])
        return DataCollatorForPreference(pad_token_id=0)(rows)

    trainer = trainer_of(tmp_path, load_pairs(tiny.pairs(8)), extra={"data_collator": spy}, max_steps=1)
    trainer.model.register_forward_pre_hook(lambda _, args, kwargs: forwarded.update(kwargs), with_kwargs=True)
    trainer.train()
    assert collated == {"chosen_ids", "rejected_ids", "pair_id", "tie"}
    assert forwarded == {"input_ids", "attention_mask", "use_cache"}


def test_a_loss_that_is_not_finite_names_its_pairs(tmp_path):
    pairs = tiny.pairs(4).add_column("margin", [0, 0, math.inf, 0]).add_column("pair_id", list("abcd"))
    with pytest.raises(RobustRLHFError, match=r"pair_id \['c'\]"):
        trainer_of(tmp_path, pairs).train()


def test_an_adapter_with_no_task_type_keeps_its_head_in_a_new_process(tmp_path, policy_path):
    trainer = trainer_of(
        tmp_path, tiny.pairs(16), policy_path, extra={"peft_config": peft.LoraConfig()}, max_steps=2, learning_rate=0.01
    )
    trainer.train()
    trainer.save_model()
    script = "import sys, robust_rlhf as r; print(r.RewardModel.from_pretrained(sys.argv[1])(['Hi'], [' good'])[0])"
    reloaded = subprocess.run([sys.executable, "-c", script, str(tmp_path)], capture_output=True, text=True, check=True)
    assert float(reloaded.stdout) == pytest.approx(trainer.reward_model()(["Hi"], [" good"])[0], abs=1e-5)


def test_an_adapter_keeps_a_pooler_that_its_base_lacks(tmp_path):
    base = tiny.saved(tmp_path / "base", tiny.classifier("deberta-v2").deberta, tiny.tokenizer())
    trainer = trainer_of(
        tmp_path / "rm", tiny.pairs(8), base, extra={"peft_config": peft.LoraConfig(task_type="SEQ_CLS")}, max_steps=1
    )
    trainer.train()
    trainer.save_model()
    assert RewardModel.from_pretrained(tmp_path / "rm")(["Hi"], [" a"]) == pytest.approx(
        trainer.reward_model()(["Hi"], [" a"]), abs=1e-5
    )


def test_a_ready_adapter_that_would_lose_a_layer_is_refused(tmp_path):
    model = peft.get_peft_model(tiny.classifier("deberta-v2"), peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(RobustRLHFError, match=r"without \['pooler'\]"):
        trainer_of(tmp_path, tiny.pairs(4), model)


def test_an_adapter_trained_with_added_tokens_loads_back(tmp_path, policy_path):
    donor = tiny.tokenizer(template="{% for m in messages %}<turn>{{ m.content }}{{ eos_token }}{% endfor %}")
    donor.add_tokens(["<turn>"], special_tokens=True)
    donor.save_pretrained(tmp_path / "donor")
    lora = {"peft_config": peft.LoraConfig(task_type="SEQ_CLS")}
    pairs = tiny.pairs(8).map(tiny.as_messages)
    trainer = trainer_of(
        tmp_path / "rm", pairs, policy_path, extra=lora, max_steps=1, chat_template_path=str(tmp_path / "donor")
    )
    trainer.train()
    trainer.save_model()
    reloaded = RewardModel.from_pretrained(tmp_path / "rm")
    assert len(reloaded.tokenizer) > tiny.VOCABULARY
    assert reloaded(["Hi"], ["a"]) == pytest.approx(trainer.reward_model()(["Hi"], ["a"]), abs=1e-5)


def test_streamed_data_trains_and_names_what_it_rules_out(tmp_path, caplog):
    trainer = trainer_of(
        tmp_path, tiny.pairs(16).to_iterable_dataset(), max_steps=4, logging_steps=2, shortcut_offset=["length"]
    )
    trainer.train()
    assert "not scored again" in caplog.text
    assert len(tiny.logged(trainer, "shortcuts/length/reliance")) == 2
    assert trainer.callback_of(MemorizationCallback).table()["visits"].tolist() == [2] * 16


def test_tokenised_data_trains_and_names_what_it_rules_out(tmp_path, caplog):
    pairs = Dataset.from_dict({"chosen_ids": [[5, 6, 2]] * 8, "rejected_ids": [[7, 2]] * 8}).with_format("torch")
    trainer = trainer_of(tmp_path, pairs, max_steps=1, logging_steps=1)
    assert "surface features is not measured" in caplog.text
    trainer.train()
    assert tiny.logged(trainer, "memorization/final_seen_accuracy")
    with pytest.raises(RobustRLHFError, match="needs the text"):
        trainer_of(tmp_path, pairs, shortcut_offset=["length"])


def test_the_offset_keeps_length_out_and_quality_in(tmp_path):
    found = {}
    for name, offset in (("plain", None), ("offset", ["length"])):
        options = {"learning_rate": 3e-3, "max_steps": 60, "per_device_train_batch_size": 16, "shortcut_offset": offset}
        trainer = trainer_of(tmp_path, tiny.pairs(960, length_bias=1.0), **options)
        trainer.train()
        reward = trainer.reward_model()
        held_out = ScoredPairs(reward, tiny.pairs(300, quality=0, seed=1))
        quality = [("good" in row["chosen"]) - ("good" in row["rejected"]) for row in held_out.rows]
        found[name] = [
            gap_correlation(held_out.margins(reward), gaps).value for gaps in (held_out.gaps()["length"], quality)
        ]
    assert found["plain"][0] > 0.45
    assert abs(found["offset"][0]) < 0.25
    assert found["offset"][1] > 0.85


def test_the_offset_takes_a_generator_and_refuses_a_column_with_no_sides(tmp_path):
    pairs = tiny.pairs(40).map(
        lambda _, i: {"model_a": "xxxy"[i % 4], "model_b": "yyyx"[i % 4], "rater": "ann"}, with_indices=True
    )
    offsets = trainer_of(tmp_path, pairs, shortcut_offset=["model"]).train_dataset["shortcut_offset"]
    assert list(offsets[:4]) == pytest.approx([math.log(3)] * 3 + [-math.log(3)], abs=0.06)
    with pytest.raises(RobustRLHFError, match="a value for each side"):
        trainer_of(tmp_path, pairs, shortcut_offset=["rater"])
