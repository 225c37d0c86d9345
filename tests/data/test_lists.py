"""Several answers to one prompt, wherever they lie."""

import json
from collections import Counter

import pandas as pd
import pytest
from datasets import Dataset

from robust_rlhf import RobustRLHFError, load_pairs, split_pairs
from robust_rlhf.data.pairs import read_pairs
from robust_rlhf.data.streams import stream_pairs
from tests.cli.test_hints import hints_of, read
from tests.tiny import write_jsonl

TEXTS, SCORES, RANKS, MODELS = ["fair", "good", "poor"], [5, 9, 2], [2, 1, 3], ["m1", "m2", "m3"]
ALL = [("good", "fair"), ("fair", "poor"), ("good", "poor")]
BEST = [("good", "fair"), ("good", "poor")]
ASKED = {"prompt": "Why is the sky blue?"}


def spread(stem, values, suffixes):
    return {f"{stem}_{suffix}": value for suffix, value in zip(suffixes, values, strict=True)}


def records(**fields):
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def sides(pairs):
    return [(row["chosen"], row["rejected"]) for row in pairs]


SHAPES = {
    "lettered": [spread("response", TEXTS, "abc") | spread("score", SCORES, "abc") | spread("model", MODELS, "abc")],
    "numbered": [spread("Answer", TEXTS, "123") | spread("Rank", RANKS, "123") | spread("model", MODELS, "123")],
    "parallel": [{"responses": TEXTS, "scores": SCORES, "models": MODELS}],
    "records": [{"candidates": records(text=TEXTS, reward=SCORES, model=MODELS)}],
    "an object of lists": [{"samples": {"text": TEXTS, "rating": SCORES, "model": MODELS}}],
    "one to a row": records(response=TEXTS, score=SCORES, model=MODELS),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pairs(tmp_path, shape, suffix):
    table, path = pd.DataFrame([ASKED | row | {"topic": "sky"} for row in SHAPES[shape]]), tmp_path / f"a.{suffix}"
    writers = {"csv": table.to_csv, "parquet": table.to_parquet}
    writers[suffix](path, index=False) if suffix in writers else table.to_json(path, orient="records", lines=True)
    pairs = load_pairs(path)
    assert sides(pairs) == ALL
    assert [(row["model_chosen"], row["model_rejected"]) for row in pairs] == [("m2", "m1"), ("m1", "m3"), ("m2", "m3")]
    assert pairs["human_margin"][:] == ([1, 1, 2] if shape == "numbered" else [4, 3, 7])
    assert {(row["prompt"], row["topic"]) for row in pairs} == {(ASKED["prompt"], "sky")}
    assert sides(load_pairs(pairs)) == ALL


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        (spread("response", TEXTS, "abc") | {"winner": "B"}, "", BEST),
        (spread("response", TEXTS, "123") | {"best": 2}, "", BEST),
        (spread("response", TEXTS, "012") | {"best": "response_1"}, "", BEST),
        (spread("response", [*TEXTS, ""], "abcd") | spread("score", [*SCORES, ""], "abcd"), "", ALL),
        (spread("response", TEXTS, "abc") | {"ranking": "B > A > C"}, "order=ranking", ALL),
        (spread("response", TEXTS[:2], "ab") | spread("rank", RANKS[:2], "ab"), "", ALL[:1]),
        ({"responses": TEXTS, "best_response": "good"}, "", BEST),
        ({"responses": TEXTS, "correct": [0, 1, 0]}, "", BEST),
        ({"chosen": ["good"], "rejected": ["fair", "poor"]}, "", BEST),
        ({"responses": ["good", "fair", "poor"]}, "answers=responses ranks=", [*BEST, ("fair", "poor")]),
        ({"x": records(say=TEXTS, by=records(votes=SCORES))}, "answers=x.say scores=x.by.votes", ALL),
        ({"x": dict(zip(MODELS, records(say=TEXTS, n=SCORES), strict=True))}, "answers=x.*.say scores=x.*.n", ALL),
        ({"p": "fair", "q": "good", "r": "poor", "n": SCORES}, "answers=p+q+r scores=n", ALL),
        ({"x": records(say=TEXTS), "won": {"by": "b"}}, "first=x.0.say second=x.1.say verdict=won.by", ALL[:1]),
    ],
)
def test_other_ways_to_order_the_answers(row, columns, expected):
    pairs = load_pairs([ASKED | row], columns=dict(item.split("=") for item in columns.split()), ties=True)
    assert sides(pairs) == expected


@pytest.mark.parametrize(
    ("rows", "pick", "expected"),
    [
        ([{"responses": TEXTS, "ranking": RANKS}], 0, ALL),
        ([{"responses": ["poor", "good", "fair"], "ranking": [1, 2, 0]}], 1, [BEST[1], ALL[1], BEST[0]]),
        ([{"responses": TEXTS, "best": 1}], 0, BEST),
        ([{"responses": TEXTS, "best": 2}], 1, BEST),
        ([{"samples": records(text=TEXTS, harm_score=RANKS, help_score=SCORES)}], 1, ALL),
        ([{"responses": TEXTS, "scores": RANKS, "ranks": RANKS}], 1, ALL),
        ([{"responses": ["good", "fair"]}], 1, ALL[:1]),
        ([{"prompt": {"id": "7", "body": "Why is it so?"}, "chosen": "good", "rejected": "fair"}], 0, ALL[:1]),
    ],
)
def test_a_list_with_two_readings_is_asked_about_and_the_hint_works(tmp_path, rows, pick, expected):
    path = write_jsonl(tmp_path / "a.jsonl", [ASKED | row for row in rows])
    assert sides(read(path, *hints_of(path)[pick])[0]) == expected


def test_an_index_is_read_where_the_data_shows_its_start():
    for best, other in ((1, 0), (2, 3)):
        assert sides(load_pairs([ASKED | {"responses": TEXTS, "best": at} for at in (best, other)]))[:2] == BEST


def listed(prompt, scores):
    return {"prompt": prompt, "responses": [f"{prompt} {at}" for at in range(len(scores))], "scores": scores}


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("pairing", "count"), [("all", 15), ("best_vs_rest", 5), ("best_vs_worst", 1)])
def test_each_prompt_weighs_the_same(pairing, count, ties):
    pairs = load_pairs([listed("p", [1, 2]), listed("q", [3, 6, 1, 3, 2, 4])], pairing=pairing, ties=ties)
    totals = Counter()
    for row in pairs:
        totals[row["prompt"]] += row.get("pair_weight", 1)
    assert len(pairs) == 1 + count - (pairing == "all" and not ties)
    assert totals["p"] == pytest.approx(totals["q"]) == pytest.approx(len(pairs) / 2)
    assert ("q 1", "q 2") in sides(pairs)
    assert ("pair_weight" in pairs.column_names) == (pairing != "best_vs_worst")


def test_every_answer_that_is_in_no_pair_is_counted(caplog):
    rows = [listed("p", []), listed("q", [1, "N/A", 2, 3]), listed("r", [1]), listed("s", [1, 2, 3])]
    rows[3]["responses"][0] = None
    pairs, report = read_pairs(rows, pairing="best_vs_worst")
    assert sides(pairs) == [("q 3", "q 0"), ("s 2", "s 1")]
    assert report.ignored == {
        "prompts with no answer": 1,
        "answers with no score": 1,
        "answers with no text": 1,
        "answers with no other to compare with": 1,
        "answers that best_vs_worst does not use": 1,
    }
    assert "answers with no score (1)" in caplog.text
    assert read_pairs([listed("p", SCORES)])[1].ignored == {}


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (listed("q", [1, 2]) | {"scores": [1]}, "row 1: 2 answers need 2 values in 'scores'"),
        (listed("q", [1, "high"]), "row 1: 'scores' must be a plain number"),
        (listed("q", list(range(300))), "row 1: 300 answers give over 20,000 pairs"),
    ],
)
def test_a_broken_list_is_named_or_counted(broken, message):
    with pytest.raises(RobustRLHFError, match=message):
        load_pairs([listed("p", SCORES), broken])
    assert len(read_pairs([listed("p", SCORES), broken], skip_bad_rows=True)[1].skipped) == 1


def test_the_rows_of_a_prompt_need_not_be_together():
    rows = [{"id": p, "prompt": "Why?", "response": f"{p}{s}", "score": s} for s in (1, 2) for p in "pq"]
    assert sides(load_pairs(rows, columns={"group": "id"})) == [("p2", "p1"), ("q2", "q1")]
    with pytest.raises(RobustRLHFError, match=r"row 0 and 1 more rows.*have different prompts"):
        load_pairs([*rows[:2], rows[2] | {"prompt": "How?"}, rows[3]], columns={"group": "id"})
    with pytest.raises(RobustRLHFError, match="unpaired"):
        load_pairs([row | {"prompt": row["response"]} for row in rows])


def test_whole_texts_get_one_prompt_and_so_one_split():
    answers = [" It is so.", " It is not.", " No."]
    pairs = load_pairs([{"text": [f"Is {n} odd?{answer}" for answer in answers], "score": SCORES} for n in range(9)])
    assert Counter(pairs["prompt"][:]) == {f"Is {n} odd?": 3 for n in range(9)}
    assert sum(len(set(part["list_id"])) for part in split_pairs(pairs).values()) == 9


def test_a_verdict_for_every_two_answers_is_read_as_before_and_can_be_thinned():
    rows = [ASKED | spread("answer", TEXTS, "123") | {"preference": [2, 1, 1]}]
    pairs = load_pairs(rows)
    assert (sides(pairs), pairs.column_names[3:]) == (ALL, ["pair_id", "tie", "swapped", "human_margin"])
    assert sides(load_pairs(rows, pairing="best_vs_worst")) == [("good", "poor")]


def test_a_stream_gives_the_pairs_and_weights_of_a_file():
    rows = Dataset.from_list([listed("p", [1, 2]), listed("q", SCORES)])
    options = {"columns": {}, "verdicts": {}, "ties": True, "as_chat": False, "skip_bad_rows": False}
    streamed = list(stream_pairs(rows.to_iterable_dataset(), **options))
    assert streamed == load_pairs(rows).remove_columns(["pair_id", "list_id"]).to_list()
    singles = Dataset.from_list([ASKED | row for row in SHAPES["one to a row"]]).to_iterable_dataset()
    with pytest.raises(RobustRLHFError, match="without --dataset_streaming"):
        stream_pairs(singles, **options)


def test_an_answer_that_is_a_json_list_is_no_list_of_answers():
    row = ASKED | {"chosen": json.dumps(["a", "b"]), "rejected": json.dumps(["c"])}
    assert sides(load_pairs([row])) == [(row["chosen"], row["rejected"])]
