"""Work that was begun when prompts were grouped by their opening turn goes on with that grouping."""

import json
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
from datasets import Dataset

from robust_rlhf import load_pairs
from robust_rlhf.cli.main import main
from robust_rlhf.data.splits import kept_split
from robust_rlhf.io import migrations
from robust_rlhf.memorization.drivers import Roles
from robust_rlhf.pipeline import ensemble, remedies
from robust_rlhf.trainers.launch import ModelConfig
from tests import tiny


@pytest.fixture
def rows():
    """Each prompt is there twice, once with a full stop."""
    return [row | {"prompt": f"Q{n // 2}" + "." * (n % 2)} for n, row in enumerate(tiny.pairs(40))]


@contextmanager
def earlier_release(folder):
    """It grouped by the opening turn, kept no split, and its records do not say how it grouped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrations, "splits", lambda file, pairs: {"by_opening": True, "off_by_default": []})
        yield
    for file in folder.rglob("split.json"):
        file.unlink()
    for file in folder.rglob("work.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 1}))


def test_an_ensemble_still_holds_each_pair_out_once(rows, classifier_path, tmp_path):
    def held_out(folder):
        args = tiny.reward_args(folder, max_steps=1)
        job = ensemble.Ensemble(load_pairs(Dataset.from_list(rows)), classifier_path, args)
        return job._held_out(job._given, 4)

    with earlier_release(tmp_path):
        before = held_out(tmp_path / "old")
    assert (before[::2] != before[1::2]).any()
    # Twice, since the first start brings the record up to date.
    for _ in range(2):
        assert (held_out(tmp_path / "old") == before).all()
        new = held_out(tmp_path / "new")
        assert (new[::2] == new[1::2]).all()


def test_a_comparison_of_remedies_keeps_its_test_pairs(rows, classifier_path, tmp_path):
    def tested(folder, *names):
        pairs, args = load_pairs(Dataset.from_list(rows)), tiny.reward_args(folder, max_steps=1)
        options = remedies.CompareOptions(remedies=list(names))
        remedies.compare_remedies(pairs, ModelConfig(classifier_path), args, options, Roles.find(pairs.column_names))
        return [pd.read_parquet(file)["margin"].tolist() for file in sorted(folder.rglob("margins.parquet"))]

    with earlier_release(tmp_path):
        (before,) = tested(tmp_path / "old")
    # There is nothing to deduplicate, so on the same split it gives the same margins.
    assert tested(tmp_path / "old", "deduplicate") == [before, before]
    assert tested(tmp_path / "new") != [before]


def test_a_training_resumes_with_its_split(rows, classifier_path, tmp_path, caplog):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    flags = f"--model_name_or_path {classifier_path} --dataset_name {data} --eval_strategy epoch"
    flags += " --watch_shortcuts false --watch_memorization false"
    flags += " --max_steps 2 --save_steps 1 --report_to none --resume_from_checkpoint last"

    def train(folder):
        assert main(["reward", *flags.split(), "--output_dir", str(folder)]) == 0
        return json.loads((folder / "checkpoint-2/work.json").read_text())["settings"]

    with earlier_release(tmp_path):
        before = train(tmp_path / "old")
    shutil.rmtree(tmp_path / "old/checkpoint-2")
    resumed, new = train(tmp_path / "old"), train(tmp_path / "new")
    assert "Resuming from" in caplog.text
    assert resumed["dataset"] == before["dataset"] != new["dataset"]


def test_a_folder_keeps_its_split_though_prompts_come_to_be_grouped_otherwise(rows, tmp_path):
    pairs, draws = load_pairs(Dataset.from_list(rows)), iter([{"test": [0, 1]}, {"test": [2]}, {"test": [3]}])
    found = [kept_split(tmp_path, pairs, lambda keys: next(draws), seed)["test"] for seed in (0, 1, 0)]
    assert found == [[0, 1], [2], [0, 1]]
    assert kept_split(tmp_path, pairs.select(range(9)), lambda keys: next(draws), 0) == {"test": [3]}
