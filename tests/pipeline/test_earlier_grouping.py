"""Work that was begun when prompts were grouped by their opening turn goes on with that grouping."""

import json
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
from datasets import Dataset

from robust_rlhf import load_pairs
from robust_rlhf.cli.main import main
from robust_rlhf.pipeline import ensemble, remedies
from robust_rlhf.workspace import BY_OPENING, begun_by_opening
from tests import tiny


@pytest.fixture
def rows():
    """Each prompt is there twice, once with a full stop."""
    return [row | {"prompt": f"Q{n // 2}" + "." * (n % 2)} for n, row in enumerate(tiny.pairs(40))]


@contextmanager
def earlier_release(folder):
    """It grouped by the opening turn, and its records do not say so."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (ensemble, remedies):
            patch.setattr(module, "begun_by_opening", lambda folder: True)
        for name in ("cli.train", "trainers.augment_sources"):
            patch.setattr(f"robust_rlhf.{name}.groups_by_opening", lambda args: True)
        yield
    for file in folder.rglob("work.json"):
        record = json.loads(file.read_text())
        file.write_text(
            json.dumps(record | {"settings": {k: v for k, v in record["settings"].items() if k != BY_OPENING}})
        )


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
        remedies.compare_remedies(pairs, classifier_path, args, names)
        return [pd.read_parquet(file)["margin"].tolist() for file in sorted(folder.rglob("margins.parquet"))]

    with earlier_release(tmp_path):
        (before,) = tested(tmp_path / "old")
    # There is nothing to deduplicate, so on the same split it gives the same margins.
    assert tested(tmp_path / "old", "deduplicate") == [before, before]
    assert tested(tmp_path / "new") != [before]


def test_a_training_resumes_with_its_split_and_its_injected_pairs(rows, classifier_path, tmp_path, caplog):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    more = tiny.write_jsonl(tmp_path / "more.jsonl", [row | {"prompt": row["prompt"] + "!"} for row in rows])
    flags = f"--model_name_or_path {classifier_path} --dataset_name {data} --augment {more} --eval_strategy epoch"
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
    assert all(resumed[name] == before[name] != new[name] for name in ("dataset", "augmentation"))
    assert begun_by_opening(tmp_path / "old/checkpoint-2")
    assert not begun_by_opening(tmp_path / "new/checkpoint-2")
