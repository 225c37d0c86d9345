"""Files that released versions wrote. They are never regenerated: every later version must open them."""

import json
from pathlib import Path

import numpy as np
import pytest

from robust_rlhf.data.samples import SamplePool, load_samples
from robust_rlhf.memorization.history import PairHistory
from robust_rlhf.report.results import RunResult, TrainingResult
from robust_rlhf.scoring.notes import CheckpointNotes
from robust_rlhf.storage import atomic, read_json, write_json

V1 = Path(__file__).parent / "stored/v1"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("robust_rlhf.json", CheckpointNotes),
        ("run_result.json", RunResult),
        ("training_result.json", TrainingResult),
        ("samples.json", SamplePool),
    ],
)
def test_a_record_opens_whole(tmp_path, name, kind):
    write_json(tmp_path / name, read_json(V1 / name, kind))
    assert json.loads((tmp_path / name).read_bytes()) == json.loads((V1 / name).read_bytes())


def test_a_penalty_keeps_its_meaning():
    stored = json.loads((V1 / "robust_rlhf.json").read_bytes())["penalty"]
    expected = 2 * stored["gain"] - stored["curves"][0]["slope"] * np.log(3) - stored["constant"]
    assert CheckpointNotes.find(str(V1)).penalty(np.array([2.0]), ["Hi"], ["two words"]) == pytest.approx([expected])


def test_a_history_and_a_pool_open():
    assert PairHistory.load(V1 / "memorization.parquet").table()["visits"].tolist() == [1] * 210
    assert load_samples(V1 / "samples.json").shape == (5, 2)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (tmp_path / "result.json").write_text("old")
    with pytest.raises(OSError, match="full"), atomic(tmp_path / "result.json") as draft:
        draft.write_text("half")
        raise OSError("the disk is full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
