import json

import pandas as pd
import pytest

from robust_rlhf import RobustRLHFError, load_pairs
from robust_rlhf.data.folders import AmbiguousSplitError, MissingSplitError
from robust_rlhf.data.pairs import read_pairs
from robust_rlhf.data.sources import has_split
from robust_rlhf.io.storage import add_to_manifest
from tests.tiny import write_jsonl


def rows_of(name):
    return [{"prompt": name, "chosen": " yes", "rejected": " no"}]


def folder_of(folder, names):
    """Each file has one pair, whose prompt is the file's name."""
    for name in names.split():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pd.DataFrame(rows_of(name))
        table.to_csv(path, index=False) if ".csv" in name else table.to_json(path, orient="records", lines=True)
    return folder


def files_read(source, split=None):
    pairs, report = read_pairs(source, split=split)
    assert pairs["prompt"][:] == report.files
    return " ".join(report.files)


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("training.jsonl", "testing.jsonl", "val.jsonl"),
        ("TrainSet.csv", "held_out.csv", ""),
        (
            "data/train-00000-of-00002-a1f.jsonl data/train-00001-of-00002-9bc.jsonl",
            "data/test-00000-of-00001.jsonl",
            "",
        ),
        ("en/train.jsonl fr/train.csv", "en/test.jsonl", "en/dev.jsonl"),
        ("harmless_train.jsonl helpful_train.jsonl", "helpful_test.jsonl", ""),
        ("train/a.jsonl train/b.jsonl", "test/a.jsonl", ""),
        ("train_part1.jsonl train_part2.jsonl", "test.jsonl", "heldout.jsonl"),
    ],
)
def test_a_split_is_found_by_any_usual_name(tmp_path, train, test, others):
    folder_of(tmp_path, f"{train} {test} {others}")
    assert (files_read(tmp_path), files_read(tmp_path, "test")) == (train, test)


@pytest.mark.parametrize("names", ["batch1.jsonl batch2.csv", "testset-v1.jsonl", "eval_chat.jsonl eval_code.jsonl"])
def test_a_folder_that_was_not_split_is_read_whole_and_has_no_test_split(tmp_path, names):
    assert files_read(folder_of(tmp_path, names)) == names
    assert not has_split(str(tmp_path), "test")


@pytest.mark.parametrize(
    ("names", "readings"),
    [
        ("pairs.jsonl val.jsonl heldout.jsonl", ["pairs.jsonl"]),
        (
            "train_prefs-0-of-1.jsonl train_sft-0-of-1.jsonl test_prefs.jsonl",
            ["train_prefs-0-of-1.jsonl", "train_sft-0-of-1.jsonl", "train_prefs-0-of-1.jsonl train_sft-0-of-1.jsonl"],
        ),
        ("train.csv train.jsonl", ["train.csv", "train.jsonl", "train.csv train.jsonl"]),
        ("pairs.csv pairs.csv.gz", ["pairs.csv", "pairs.csv.gz", "pairs.csv pairs.csv.gz"]),
        ("train_v1.csv train_v2.csv", ["train_v1.csv", "train_v2.csv", "train_v1.csv train_v2.csv"]),
        ("batch1.csv train_extra.csv test.csv", ["batch1.csv", "train_extra.csv", "batch1.csv train_extra.csv"]),
        (
            "train-0.csv train-1.csv train_old.csv",
            ["train-0.csv train-1.csv", "train_old.csv", "train-0.csv train-1.csv train_old.csv"],
        ),
    ],
)
def test_each_reading_of_an_unclear_folder_is_offered_and_works(tmp_path, names, readings):
    with pytest.raises((AmbiguousSplitError, MissingSplitError)) as refusal:
        load_pairs(folder_of(tmp_path, names))
    assert [files_read(tmp_path, choice) for choice in refusal.value.choices] == readings


def test_an_unclear_test_split_is_not_taken_for_none(tmp_path):
    folder_of(tmp_path, "train.jsonl test_prefs.jsonl test_sft.jsonl")
    with pytest.raises(RobustRLHFError, match="--dataset_test_split test_prefs"):
        has_split(str(tmp_path), "test")
    assert has_split(str(tmp_path), "test_prefs")
    assert not has_split(str(tmp_path), "validation")


def test_data_that_is_passed_over_is_named_and_statistics_are_not(tmp_path):
    (folder_of(tmp_path, "train.jsonl test.jsonl all.jsonl") / "stats.json").write_text('{"size": 2}')
    report = read_pairs(tmp_path)[1]
    assert (report.files, report.split) == (["train.jsonl"], "train")
    assert report.notes == ["These files name no split, and were not read: all.jsonl."]


def test_our_outputs_are_not_data(tmp_path):
    folder_of(tmp_path, "mine.jsonl crome/pairs.jsonl run/raw/train_log.jsonl")
    add_to_manifest(tmp_path / "crome/pairs.jsonl")
    stamps = {"result.json": "CheckResult", "crome/result.json": "CromeResult", "run/raw/stage.json": "Stage"}
    for name, kind in stamps.items():
        (tmp_path / name).write_text(json.dumps({"format": kind, "format_version": 1}))
    for name in ("config.json", "model.safetensors", "trainer_state.json"):
        (tmp_path / "rm").mkdir(exist_ok=True)
        (tmp_path / "rm" / name).write_text("{}")
    assert files_read(tmp_path) == "mine.jsonl"
    assert load_pairs(tmp_path / "crome")["prompt"][:] == ["crome/pairs.jsonl"]


@pytest.mark.parametrize("indent", [None, 2])
def test_the_splits_of_a_json_file_are_its_keys(tmp_path, indent):
    path = tmp_path / "all.json"
    path.write_text(json.dumps({"version": 2, "test": rows_of("held"), "train": rows_of("seen")}, indent=indent))
    for source in (path, tmp_path):
        assert [load_pairs(source, split=split)[0]["prompt"] for split in (None, "test")] == ["seen", "held"]
        assert (has_split(str(source), "test"), has_split(str(source), "dev")) == (True, False)
    with pytest.raises(RobustRLHFError, match="no list of rows for the split 'dev'"):
        load_pairs(path, split="dev")


def test_a_json_file_wraps_one_list_or_is_asked_about(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"data": rows_of("one")}))
    assert (load_pairs(path)[0]["prompt"], has_split(str(path), "test")) == ("one", False)
    path.write_text(json.dumps(rows_of("row")[0] | {"items": [{"x": 1}]}))
    assert load_pairs(path)[0]["prompt"] == "row"
    path.write_text(json.dumps({"data": rows_of("one"), "rows": rows_of("two")}))
    with pytest.raises(RobustRLHFError, match=r"several lists.*'data', 'rows'"):
        load_pairs(path)
    assert load_pairs(path, split="rows")[0]["prompt"] == "two"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_column_may_mark_the_splits(tmp_path, name):
    marks = ["Testing", "train", "val2", ""]
    table = pd.DataFrame([rows_of(f"Row {at}")[0] | {"Split": mark} for at, mark in enumerate(marks)])
    path = tmp_path / name
    table.to_csv(path, index=False) if ".csv" in name else table.to_json(path, orient="records", lines=True)
    for source in (path, tmp_path):
        read = [load_pairs(source, split=split)["prompt"][:] for split in (None, "dev", "test")]
        assert read == [["Row 1", "Row 3"], ["Row 2"], ["Row 0"]]
        assert has_split(str(source), "test")
    assert read_pairs(path)[1].ignored == {"rows marked as test": 1, "rows marked as validation": 1}


def test_held_out_rows_are_read_only_when_asked_for_or_alone(tmp_path):
    plain, test, validation = (rows_of("p")[0] | mark for mark in ({}, {"split": "test"}, {"split": "validation"}))
    assert len(load_pairs([plain, test])) == 1
    with pytest.raises(MissingSplitError, match="'test', 'validation'"):
        load_pairs([test, validation])
    path = write_jsonl(tmp_path / "a.jsonl", [test, test])
    assert (len(load_pairs(path)), has_split(str(path), "test")) == (2, False)
