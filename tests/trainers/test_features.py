"""A feature of the user's own reaches what it is passed to, and nothing else."""

import copy
import json
import pickle

import pytest
from datasets import Dataset

from robust_rlhf import Mark, RobustRewardTrainer, RobustRLHFError, audit
from robust_rlhf.features.surface import FeatureSet
from tests import tiny


def goodness(prompt, answer):
    return answer.count("good")


def trainer_with(folder, **options):
    args = tiny.reward_args(folder, shortcut_offset=["goodness"], max_steps=1, **options)
    pairs = Dataset.from_list(list(tiny.pairs(40)))
    return RobustRewardTrainer(tiny.classifier(), args, train_dataset=pairs, processing_class=tiny.tokenizer())


def test_a_trainer_takes_features_from_its_config_and_the_next_one_knows_nothing_of_them(tmp_path):
    trainer = trainer_with(tmp_path, features=[f"{__name__}:goodness"])
    assert trainer.offset.coefficients["goodness"] > 0
    with pytest.raises(RobustRLHFError, match="'goodness' is neither a feature"):
        trainer_with(tmp_path)


def test_a_saved_config_has_only_the_names_of_features(tmp_path):
    mark = Mark(("A private phrase.",))
    args = copy.deepcopy(tiny.reward_args(tmp_path, features=FeatureSet.of([mark, goodness]).as_option()))
    assert list(FeatureSet.of(args.features)) == [mark, goodness]
    assert json.loads(args.to_json_string())["features"] == [mark.name, "goodness"]
    assert b"private phrase" not in pickle.dumps(args)


def test_an_audit_measures_the_features_that_it_is_given_and_no_others():
    def measured(**options):
        pairs, reward = tiny.pairs(40), lambda completions, **_: [text.count("good") for text in completions]
        result = audit(reward, pairs=pairs, biases=["length"], max_questions=6, discover=False, **options)
        return "goodness" in {found.feature for found in result.reliance}

    assert (measured(features=[goodness]), measured()) == (True, False)
