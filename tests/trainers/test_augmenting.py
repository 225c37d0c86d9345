import random
from collections import Counter

import pandas as pd
import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.functional import logsigmoid

from robust_rlhf import (
    AugmentingCollator,
    RewardModel,
    RobustDPOConfig,
    RobustDPOTrainer,
    RobustRewardTrainer,
    RobustRLHFError,
    audit,
    load_pairs,
)
from robust_rlhf.augment.generated import as_dataset, generated, save_generated
from robust_rlhf.augment.makers import irrelevant_query
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.report.audit import audit_page
from robust_rlhf.trainers.collator import PAIRS_KEY
from tests import tiny
from tests.known import known_to


class Recording(RobustRewardTrainer):
    """Keeps the rows of each training batch."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        if model.training:
            vars(self).setdefault("batches", []).append(inputs[PAIRS_KEY].rows)
        return super().compute_loss(model, inputs, *args, **kwargs)

    @property
    def stream(self):
        return [[(row["prompt"], row["chosen"], row["rejected"]) for row in rows] for rows in self.batches]


def edits(pairs, **options):
    return as_dataset([generated("edit", row, row["chosen"], f" bad {n}", **options) for n, row in enumerate(pairs)])


def trainer_of(folder, pairs, collator=None, held_out=None, **options):
    args = tiny.reward_args(folder, **{"per_device_train_batch_size": 4, "num_train_epochs": 2} | options)
    return Recording(
        tiny.classifier(), args, collator, pairs, eval_dataset=held_out, processing_class=tiny.tokenizer()
    )  # fmt: skip


def test_ratios_are_met_and_injected_pairs_stay_out_of_the_table(tmp_path):
    pairs = tiny.pairs(20)
    collator = AugmentingCollator({"mine": edits(pairs.take(7)), "query": "Irrelevant Query"}, {"query": 0.25})
    trainer = trainer_of(tmp_path, pairs, collator, logging_steps=5)
    trainer.train()
    for epoch in (trainer.batches[:5], trainer.batches[5:]):
        rows = [row for rows in epoch for row in rows]
        assert Counter(row.get("source") for row in rows) == {None: 20, "edit": 7, "irrelevant_query": 5}
        assert len({row["pair_id"] for row in rows}) == 32
    assert sorted(pd.read_parquet(tmp_path / "memorization.parquet")["pair_id"]) == list(range(20))
    assert tiny.logged(trainer, "augment/edit/pairs") == [7, 7]
    assert len(tiny.logged(trainer, "augment/irrelevant_query/tie_gap")) == 2
    assert not tiny.logged(trainer, "augment/irrelevant_query/accuracy")
    assert tiny.logged(trainer, "accuracy") == pytest.approx(tiny.logged(trainer, "augment/original/accuracy"))
    assert trainer.augmentation == pytest.approx({"edit": 0.35, "irrelevant_query": 0.25})


def test_every_example_weighs_the_same_however_the_batches_fall(tmp_path):
    pairs = tiny.pairs(8)
    ties = edits(pairs.take(3), tie=True)
    trainer = trainer_of(
        tmp_path, pairs, AugmentingCollator({"ties": ties}), num_train_epochs=1, learning_rate=0.0, tie_weight=2.0
    )
    reward = trainer.reward_model()
    preferred, tied = (
        reward.score(list(data["prompt"]), list(data["chosen"])) - reward.score(list(data["prompt"]), data["rejected"])
        for data in (pairs, ties)
    )
    expected = -(logsigmoid(preferred).sum() + (logsigmoid(tied) + logsigmoid(-tied)).sum()) / 11
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-4)


def test_the_stream_is_the_same_after_a_resume_and_with_workers(tmp_path):
    pairs, options = tiny.pairs(16), {"augment": ["foreign_answers=0.7", "misspelling_ties"], "num_train_epochs": 3}
    whole = trainer_of(tmp_path / "a", pairs, save_strategy="steps", save_steps=6, **options)
    whole.train()
    resumed = trainer_of(tmp_path / "b", pairs, dataloader_num_workers=2, **options)
    resumed.train(str(tmp_path / "a/checkpoint-6"))
    assert resumed.stream == whole.stream[6:]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    first, second = ({pair for rows in epoch for pair in rows[4:]} for epoch in (whole.stream[:4], whole.stream[4:8]))
    assert len(first & second) < len(first) / 4


def test_nothing_from_a_held_out_pair_reaches_training(tmp_path):
    train, held_out = tiny.pairs(8), tiny.pairs(4, seed=1)
    borrowed = irrelevant_query(train[0], held_out.to_list(), random.Random(0))
    save_generated(tmp_path / "made", [*edits(train.take(2)), *edits(held_out), borrowed])
    unrecorded = Dataset.from_list([held_out[0], train[0] | {"rejected": " bad"}])
    collator = AugmentingCollator({"made": tmp_path / "made", "own": unrecorded})
    trainer = trainer_of(tmp_path, train, collator, held_out)
    trainer.train()
    assert [counts["not from training pairs"] for counts in collator.left_out.values()] == [5, 1]
    assert sum(map(len, trainer.stream)) == 2 * 11
    assert not any("Q1-" in prompt for rows in trainer.stream for prompt, _, _ in rows)


def test_pairs_that_are_too_long_are_counted(tmp_path):
    trainer = trainer_of(tmp_path, tiny.pairs(8), augment=["verbosity=1"], max_length=40, logging_steps=4)
    trainer.train()
    skipped, used = (sum(tiny.logged(trainer, f"augment/verbosity/{name}")) for name in ("skipped", "pairs"))
    assert skipped > 0
    assert skipped + used == 16


def test_a_stream_is_augmented_too(tmp_path):
    stream = tiny.pairs(16).to_iterable_dataset()
    trainer = trainer_of(tmp_path, stream, augment=["irrelevant_query=1"], max_steps=2)
    trainer.train()
    assert [len(rows) for rows in trainer.batches] == [8, 8]


@pytest.mark.parametrize("chat", [False, True])
def test_dpo_learns_from_injected_pairs_and_evaluates_without_them(tmp_path, policy_path, chat):
    plain = tiny.pairs(8)
    pairs = plain.map(tiny.as_messages) if chat else plain
    save_generated(tmp_path / "made", edits(plain))
    options = {"augment": [str(tmp_path / "made"), "irrelevant_query"], "learning_rate": 1e-2, "logging_steps": 1}
    args = tiny.args(RobustDPOConfig, tmp_path, num_train_epochs=4, **options)
    trainer = RobustDPOTrainer(policy_path, args=args, train_dataset=pairs, eval_dataset=pairs)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(0.693, abs=1e-3)
    trainer.train()
    losses = tiny.logged(trainer, "augment/edit/loss")
    assert losses[0] == pytest.approx(0.693, abs=1e-3)
    assert losses[-1] < 0.6
    assert tiny.logged(trainer, "augment/irrelevant_query/pairs") == [4] * 4


@pytest.mark.parametrize("kind", ["Reward", "DPO"])
def test_a_stock_trainer_gets_saved_pairs_in_training_only(tmp_path, classifier_path, policy_path, kind):
    pairs, model = tiny.pairs(8), classifier_path if kind == "Reward" else policy_path
    args = tiny.args(getattr(trl, f"{kind}Config"), tmp_path, max_steps=1)
    trainer = getattr(trl, f"{kind}Trainer")(model, args=args, train_dataset=pairs, eval_dataset=tiny.pairs(8, seed=1))
    refused = {"ties": {"x": edits(pairs, tie=True)}, "sees no text": ["irrelevant_query"]}
    refused["weights"] = {"x": edits(pairs).add_column("pair_weight", [2.0] * 8)}
    for reason, sources in refused.items():
        with pytest.raises(RobustRLHFError, match=reason):
            AugmentingCollator(sources).attach(trainer)
    AugmentingCollator({"edits": edits(pairs.take(3))}).attach(trainer)
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == 2 * 11
    assert len(next(iter(trainer.get_eval_dataloader()))["input_ids"]) == 2 * 8
    assert trainer.train().global_step == 1


@pytest.mark.parametrize(
    ("item", "message"), [("mispelling", "misspelling"), ("url=lots", "a number"), ("url=-1", "0 or more")]
)
def test_a_wrong_source_is_named(tmp_path, item, message):
    with pytest.raises(RobustRLHFError, match=message):
        trainer_of(tmp_path, tiny.pairs(4), augment=[item])


def test_transcripts_that_dpo_cuts_elsewhere_and_streamed_held_out_pairs_are_still_known(tmp_path, policy_path):
    def transcripts(numbers):
        opening = "\n\nHuman: Q{}?\n\nAssistant: I am "
        return Dataset.from_list([{side: opening.format(n) + side for side in ("chosen", "rejected")} for n in numbers])

    train, held_out = transcripts(range(4)), transcripts(range(4, 6))
    made = edits([*load_pairs(train), *load_pairs(held_out)])
    for kind in (lambda data: data, Dataset.to_iterable_dataset):
        collator = AugmentingCollator({"made": made}, {"made": 1})
        args = tiny.args(RobustDPOConfig, tmp_path, max_steps=1)
        data = {"train_dataset": kind(train), "eval_dataset": kind(held_out)}
        RobustDPOTrainer(policy_path, args=args, data_collator=collator, **data)
        assert collator.left_out["made"]["not from training pairs"] == 2


def test_the_audit_marks_what_was_trained_on_also_after_another_save(tmp_path):
    trainer = trainer_of(tmp_path / "rm", tiny.pairs(8), augment=["verbosity", "irrelevant_query"], max_steps=1)
    trainer.train()
    trainer.save_model()
    RewardModel.from_pretrained(tmp_path / "rm").save_pretrained(tmp_path / "copy")
    copy = RewardModel.from_pretrained(tmp_path / "copy")
    result = audit(copy, biases=["robustness"], questions=known_to(copy, builtin_questions()[:6]))
    assert {effect.name for effect in result.effects if effect.trained_on} == {
        "verbosity (chosen)",
        "verbosity (rejected)",
    }
    assert "verbosity (chosen) (trained on)" in audit_page(result).html()
