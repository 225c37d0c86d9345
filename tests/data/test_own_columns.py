"""A reward function reads the user's other columns, so they come through as they were written."""

import json

import pandas as pd
import pytest

from robust_rlhf import load_pairs, load_questions
from robust_rlhf.data.prompt_sets import load_prompts
from robust_rlhf.data.questions import questions_from_pairs
from robust_rlhf.features.gaps import PairFeatures
from tests.tiny import write_jsonl

OWN = {
    "answer": ["7", "012", "1.50"],
    "hint": ["", None, " "],
    "empty": [None, None, None],
    "truth": ["18", 18, [18, "18"]],
    "limits": [{"words": 30, "share": 0.3}, {"tone": "true", "words": None}, {}],
    "cases": [[{"in": [1, 2], "out": 3}], [{"in": "x", "out": 0.1 + 0.2}], []],
    "flag": [True, 0, "null"],
    "n": [1, 2, 3],
    "N": [4, 5, 6],
}
READERS = {
    "pairs": load_pairs,
    "prompts": load_prompts,
    "questions": lambda path: [question.columns for question in load_questions(path)],
    "questions from pairs": lambda path: [question.columns for question in questions_from_pairs(load_pairs(path))],
}


@pytest.mark.parametrize("reader", READERS)
def test_other_columns_are_untouched(tmp_path, reader):
    texts = {"prompt": "How many?", "chosen": " Seven.", "rejected": " Six."}
    rows = [texts | {name: cells[at] for name, cells in OWN.items()} for at in range(3)]
    read = list(READERS[reader](write_jsonl(tmp_path / "a.jsonl", rows)))
    assert json.dumps({name: [row[name] for row in read] for name in OWN}) == json.dumps(OWN)


def test_verls_rows_are_prompts_and_questions(tmp_path):
    row = {
        "data_source": "sums",
        "prompt": [{"role": "system", "content": "Add."}, {"role": "user", "content": "1,000 and 200?"}],
        "reward_model": {"ground_truth": "1,200", "style": "rule"},
        "extra_info": {"answer": "Add them: 1200", "index": 4, "split": "test", "tools": None},
    }
    pd.DataFrame([row]).to_parquet(path := tmp_path / "train.parquet")
    (question,) = load_questions(path)
    assert load_prompts(path)[0] == {name: question.columns[name] for name in row} == row
    assert (question.prompt, question.right) == (row["prompt"], "The answer is 1200.")


def test_a_question_is_asked_with_its_passage_once():
    rows = [
        {"question": asked, "context": "I have 3.", "answer": "3"} for asked in ("How many?", "I have 3. How many?")
    ]
    assert [question.prompt for question in load_questions(rows)] == ["How many?\n\nI have 3.", "I have 3. How many?"]


def test_a_tables_numbers_still_give_a_gap():
    rows = [
        {"cost_a": "3", "cost_b": "1.5", "by_a": "7", "by_b": "x"},
        dict.fromkeys(["cost_a", "cost_b", "by_a", "by_b"], ""),
    ]
    gaps = PairFeatures.resolve(["cost", "by"], rows).gaps(rows, [])
    assert gaps.to_dict("list") == {"cost": [1.5, 0], "by=7": [1, 0], "by=x": [-1, 0]}
