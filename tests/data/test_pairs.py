import gzip
import json

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf import RobustRLHFError, load_pairs, split_pairs
from robust_rlhf.data import sources
from robust_rlhf.data.pairs import read_pairs
from robust_rlhf.data.prompts import split_prompt
from robust_rlhf.data.splits import conversation_key
from tests.tiny import write_jsonl

ROWS = [
    {"prompt": "Café, s'il vous plaît?", "chosen": ' Oui; "bien sûr".\nVoilà', "rejected": " NA"},
    {"prompt": "2+2?", "chosen": "4", "rejected": "007"},
]
USER, YES, NO = ({"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "yes"), ("assistant", "no")))


def texts(pairs):
    return pairs.select_columns(["prompt", "chosen", "rejected"]).to_list()


def judged(*extras, first="response_a", second="response_b"):
    return Dataset.from_list([{"prompt": "p", first: "one", second: "two", **extra} for extra in extras])


def outcomes(pairs):
    return ["tie" if row["tie"] else row["chosen"] for row in pairs]


WRITERS = {
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.csv": lambda table, path: table.to_csv(path, index=False),
    "a.tsv": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "excel.CSV": lambda table, path: table.to_csv(path, index=False, sep=";", encoding="cp1252"),
    "wide.csv": lambda table, path: table.rename(columns=str.title).to_csv(path, index=False, encoding="utf-16"),
    "titled.csv": lambda table, path: path.write_text("Export, May\n\n" + table.to_csv(index=False) + ",,\n\n"),
    "a.parquet": lambda table, path: table.to_parquet(path),
    "a.xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2, startcol=1),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_every_way_to_save_a_table_gives_the_same_pairs(tmp_path, name, zipped):
    path = tmp_path / name
    WRITERS[name](pd.DataFrame(ROWS), path)
    if zipped:
        path = tmp_path / f"{name}.gz"
        path.write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    assert texts(load_pairs(path)) == ROWS


def test_folders_and_saved_datasets_give_the_named_split(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS[:1])
    write_jsonl(tmp_path / "test.jsonl", ROWS[1:])
    assert (texts(load_pairs(tmp_path)), texts(load_pairs(tmp_path, split="test"))) == (ROWS[:1], ROWS[1:])
    DatasetDict(train=Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert texts(load_pairs(tmp_path / "saved")) == ROWS
    with pytest.raises(RobustRLHFError, match="no split 'test'"):
        load_pairs(tmp_path / "saved", split="test")


def test_a_hub_name_that_cannot_be_reached_is_a_clear_error():
    with pytest.raises(RobustRLHFError, match="the Hub could not supply it"):
        load_pairs("someone/pairs")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, ("The sky is", " blue.", " black.")),
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, ([USER], [YES], [NO])),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, ([USER], [YES], [NO])),
        ({"prompt": "Hi", "chosen": [USER, YES], "rejected": [USER, NO]}, ([USER], [YES], [NO])),
        (
            {"chosen": [USER, YES, USER, YES], "rejected": [USER, NO, USER, YES]},
            ([USER], [YES, USER, YES], [NO, USER, YES]),
        ),
        (
            {"conversations": [{"from": "human", "value": "Hi"}], "chosen": "yes", "rejected": "no"},
            ([USER], [YES], [NO]),
        ),
        (
            {"instruction": "Do", "input": "this", "output": "x", "chosen": "a", "rejected": "b"},
            ("Do\n\nthis", "a", "b"),
        ),
        ({"prompt": json.dumps([USER]), "chosen": str([YES]), "rejected": "no"}, ([USER], [YES], [NO])),
    ],
)
def test_layouts_become_explicit_prompts(row, expected):
    assert tuple(texts(load_pairs(Dataset.from_list([row])))[0].values()) == expected


def test_tool_calls_survive_without_adding_keys_to_other_messages(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "search", "arguments": {"q": "x"}}]}
    row = {"prompt": [USER, call, {"role": "tool", "content": "found"}], "chosen": [YES], "rejected": [NO]}
    assert texts(load_pairs(write_jsonl(tmp_path / "a.jsonl", [row]))) == [row]


@given(st.text("ab \n", max_size=8), st.text("ab ", max_size=5), st.text("ab ", max_size=5))
def test_taking_the_prompt_off_loses_nothing(shared, one, other):
    prompt, first, second = split_prompt(shared + one, shared + other)
    assert (prompt + first, prompt + second) == (shared + one, shared + other)


@pytest.mark.parametrize(
    "extras",
    [
        [{"winner": "model_a"}, {"winner": "model_b"}, {"winner": "tie (bothbad)"}],
        [{"Preference": "A"}, {"Preference": " b "}, {"Preference": "Equal"}],
        [{"label": "a-is-slightly-better"}, {"label": "b-is-better"}, {"label": "tie"}],
        [{"label": "A>B"}, {"label": "A << B"}, {"label": "A=B"}],
        [{"label": "model_b < model_a"}, {"label": "b>a"}, {"label": "B = A"}],
        [{"choice": "1"}, {"choice": "2.0"}, {"choice": "draw"}],
        [{"winner": name, "model_a": "x-1", "model_b": "y-2"} for name in ("x-1", "y-2", "tie")],
        [{"winner_model_a": a, "winner_model_b": b, "winner_tie": 1 - a - b} for a, b in ((1, 0), (0, 1), (0, 0))],
        [{"score_a": a, "score_b": b} for a, b in (("9", "8,5"), ("2", "10"), ("3", "3.0"))],
        [{"vote1": a, "vote2": b, "vote3": c} for a, b, c in ("aab", "bbb", ("a", "b", "tie"))],
    ],
)
def test_any_spelling_of_a_verdict_is_read(extras):
    assert outcomes(load_pairs(judged(*extras), ties=True)) == ["one", "two", "tie"]


@pytest.mark.parametrize("values", [[0, 1], [0, 1, 2], [1, 1], [True, False], [-1, 1]])
def test_an_ambiguous_verdict_is_asked_about(values):
    with pytest.raises(RobustRLHFError, match=r"ambiguous.*--verdicts"):
        load_pairs(judged(*({"label": value} for value in values)))


def test_a_number_is_read_once_its_meaning_is_known():
    data = judged(*({"label": value} for value in (0, 1, 2)))
    assert outcomes(load_pairs(data, verdicts={0: "tie", "1": "first", 2: "second"}, ties=True)) == [
        "tie",
        "one",
        "two",
    ]
    assert outcomes(load_pairs(judged({"label": 0}, {"label": 1}, first="response_0", second="response_1"))) == [
        "one",
        "two",
    ]


def test_other_columns_stay_and_follow_the_swap():
    row = load_pairs(judged({"winner": "b", "model_a": "x", "model_b": "y", "user": "u7"}))[0]
    assert (row["chosen"], row["model_a"], row["model_b"], row["user"], row["swapped"]) == ("two", "y", "x", "u7", True)


def test_ties_are_counted_and_left_out_and_ids_survive(caplog):
    pairs = load_pairs(judged({"winner": "tie"}, {"winner": "a"}, {"winner": "b"}))
    assert "Left out 1 ties of 3" in caplog.text
    assert {row["pair_id"]: row["chosen"] for row in load_pairs(pairs.shuffle(0))} == {1: "one", 2: "two"}


def test_columns_map_an_unknown_layout():
    data = Dataset.from_list([{"Frage": "p", "x": "one", "y": "two", "Urteil": "rechts"}])
    columns = {"prompt": "frage", "first": "x", "second": "y", "verdict": "Urteil"}
    assert outcomes(load_pairs(data, columns=columns, verdicts={"rechts": "second"})) == ["two"]


def test_a_broken_row_is_named_by_file_and_line_or_counted(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(f'{json.dumps(ROWS[0])}\n\n{{"prompt": oops\n{{"prompt": "p", "chosen": "c"}}\n')
    with pytest.raises(RobustRLHFError, match=r"a\.jsonl, line 3: invalid JSON"):
        load_pairs(path)
    pairs, report = read_pairs(path, skip_bad_rows=True)
    assert (len(pairs), len(report.skipped)) == (1, 2)
    assert "line 4: 'rejected' is missing" in report.skipped[1]


def test_a_csv_row_is_named_by_the_line_it_starts_on(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,chosen,rejected\np,"two\nlines",r\np,one, too,many\n')
    with pytest.raises(RobustRLHFError, match="line 4: 4 cells"):
        load_pairs(tmp_path / "a.csv")


def test_a_space_after_each_separator_is_not_part_of_the_text(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, chosen, rejected\np, "yes, do", no\n')
    assert texts(load_pairs(tmp_path / "a.csv")) == [{"prompt": "p", "chosen": "yes, do", "rejected": "no"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user_message,chosen,rejected\nWhy?,It is so,It is not", "prompt may be in one of"),
        ("prompt,a,b,harm_score_a,harm_score_b,fit_score_a,fit_score_b\np,x,y,1,2,2,1", "unclear how to read"),
        ("prompt,answer_1,answer_2,vote_1,vote_2\np,x,y,2,1", "unclear how to read"),
        ("prompt,answer_a,answer_b,winner\np,x,y,both bad but B is better", "is unclear"),
    ],
)
def test_a_table_that_could_be_misread_is_asked_about(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(RobustRLHFError, match=message):
        load_pairs(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt,response_a,response_b,chosen,rejected\np,x,y,B,A", {"chosen": "y"}),
        ("prompt,response_j,response_k,winner\np,x,y,k", {"chosen": "y"}),
        ("prompt,a,b,harm_score_a,harm_score_b,score_a,score_b,margin\np,x,y,9,1,1,4,-3", {"chosen": "y", "margin": 3}),
        ("prompt,chosen,rejected,pair_weight,noise\np,x,y,5e-05,2e-07", {"pair_weight": 5e-5, "noise": "2e-07"}),
        ('prompt\tchosen\trejected\np\t"Hi" she said\t"Unclosed', {"chosen": '"Hi" she said', "rejected": '"Unclosed'}),
        ('instruction,history,chosen,rejected\nHi,"[[""Hi"", ""no""]]",yes,no', {"prompt": [USER, NO, USER]}),
    ],
)
def test_tables_that_are_easy_to_misread(tmp_path, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert load_pairs(tmp_path / "a.csv").select_columns(list(expected)).to_list() == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Hi", "chosen": "yes", "rejected": "no"},
        {"messages": [USER, YES], "chosen": "yes", "rejected": "no"},
    ],
)
def test_a_system_column_joins_the_prompt_and_a_leftover_answer_does_not(row):
    pairs = load_pairs(Dataset.from_list([row | {"system": "Be brief"}]), as_chat=True)
    assert pairs[0]["prompt"] == [{"role": "system", "content": "Be brief"}, USER]


def test_a_row_over_the_limit_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [ROWS[0] | {"chosen": "x" * sources.MAX_ROW_CHARACTERS}])
    with pytest.raises(RobustRLHFError, match="over the limit"):
        load_pairs(path, skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("layouts/hh_transcripts.jsonl", 40),
        ("layouts/llamafactory_sharegpt.json", 40),
        ("layouts/llamafactory_v1_messages.jsonl", 10),
        ("layouts/alpaca_style.json", 40),
        ("layouts/medicalgpt_mixed.jsonl", 20),
        ("layouts/openai_dpo.jsonl", 30),
        ("tulu_human_eval/eval_annotations_tulu_1.xlsx", 1150),
        ("pandalm/testset-v1.json", 999),
        ("finegrained_qa/dev_feedback.jsonl.gz", 3000),
        ("llmbar", 285),
    ],
)
def test_real_files(public_data, name, expected):
    assert len(load_pairs(public_data / name, ties=True, verdicts={0: "tie", 1: "first", 2: "second"})) == expected


@pytest.mark.parametrize(
    ("name", "reason"), [("llamafactory_kto.json", "unpaired"), ("oasst_trees.jsonl", "message trees")]
)
def test_data_that_is_not_pairs_is_refused_by_name(public_data, name, reason):
    with pytest.raises(RobustRLHFError, match=reason):
        load_pairs(public_data / "layouts" / name)


@pytest.mark.parametrize("group_by", [None, "user"])
def test_splits_keep_a_conversation_or_a_user_on_one_side(group_by):
    opening = "\n\nHuman: topic {}\n\nAssistant:"
    rows = [
        {
            "prompt": opening.format(n % 50) + " ok\n\nHuman: go on\n\nAssistant:" * (n // 50),
            "chosen": " a",
            "rejected": " b",
            "user": n % 23,
        }
        for n in range(200)
    ]
    pairs = load_pairs(Dataset.from_list(rows))
    parts = split_pairs(pairs, group_by=group_by)
    keys = [{row["user"] if group_by else conversation_key(row["prompt"]) for row in part} for part in parts.values()]
    assert sum(map(len, keys)) == len(set().union(*keys)) == (23 if group_by else 50)
    assert len(parts["train"]) == pytest.approx(140, abs=8)
    assert set(split_pairs(pairs.shuffle(1), group_by=group_by)["test"]["pair_id"]) == set(parts["test"]["pair_id"])
