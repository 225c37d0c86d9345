import random

import pytest
from datasets import Dataset

from robust_rlhf import RewardModel, split_pairs
from robust_rlhf.errors import DataError
from robust_rlhf.memorization.adversarial import adversarial_split
from tests import tiny


def attributed(pairs):
    rng = random.Random(0)
    people = [dict(zip(("model_a", "model_b"), rng.sample("abcdefgh", 2), strict=True)) for _ in pairs]
    return Dataset.from_list(
        [row | who | {"user_id": rng.randrange(20)} for row, who in zip(pairs, people, strict=True)]
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_unseen_are_unseen_and_every_lost_pair_is_counted(seed):
    parts = split_pairs(attributed(tiny.pairs(400)), seed=seed)
    split = adversarial_split(parts, seed=seed)
    train, test = split.parts["train"].to_pandas(), split.parts["test"].to_pandas()
    models = {*train["model_a"], *train["model_b"]}
    new_model, new_user = (
        ~test[["model_a", "model_b"]].isin(models).all(axis=1),
        ~test["user_id"].isin(train["user_id"]),
    )
    assert new_model.any() and new_user.any()
    assert split.slices["unseen generators"].equals(new_model) and split.slices["unseen users"].equals(new_user)
    assert split.slices["usual"].equals(~new_model & ~new_user)
    assert {name: len(split.parts[name]) + lost for name, lost in split.dropped.items()} == {
        "train": 280,
        "validation": 60,
    }


def test_a_generator_in_every_pair_is_not_withheld():
    pairs = attributed(tiny.pairs(100)).map(lambda row: {"model_a": "ours"})
    assert "ours" not in adversarial_split(split_pairs(pairs)).withheld["unseen generators"]


def test_the_wrong_way_is_against_the_training_labels():
    split = adversarial_split(split_pairs(tiny.pairs(200, length_bias=-1.0)))
    longer = [len(row["chosen"].split()) > len(row["rejected"].split()) for row in split.parts["test"]]
    assert split.slices["wrong way"].tolist() == longer


def test_a_model_that_follows_length_loses_accuracy_there(biased_path):
    split = adversarial_split(split_pairs(tiny.pairs(600, length_bias=1.0, seed=5), {"train": 0.2, "test": 0.8}))
    accuracy = split.accuracy(RewardModel.from_pretrained(biased_path, batch_size=128))
    assert accuracy["adversarial"].high < accuracy["usual"].low
    assert accuracy["unseen users"].value is None


def test_a_wrong_column_is_named():
    with pytest.raises(DataError, match="two columns"):
        adversarial_split(split_pairs(tiny.pairs(20)), generator="writer")
