"""Rows that are easy to misread."""

import json

import pandas as pd
import pytest
from datasets import Dataset

from robust_rlhf import RobustRLHFError, load_pairs
from robust_rlhf.data.cells import as_number
from robust_rlhf.data.pairs import read_pairs
from robust_rlhf.data.prompt_sets import load_prompts
from robust_rlhf.text.conversation import display
from robust_rlhf.trainers.preparation import in_trl_form


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def texts(row, **options):
    pair = load_pairs([row], **options)[0]
    return pair["prompt"], pair["chosen"], pair["rejected"]


def as_csv(folder, rows):
    pd.DataFrame(rows).to_csv(folder / "a.csv", index=False)
    return folder / "a.csv"


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_of_turns_become_a_conversation(tmp_path, write):
    turns = {"prompt": ["Hi", "More?"], "response_a": ["No.", "None."], "response_b": ['A "fig"\n🙂', "Pear."]}
    path = as_csv(tmp_path, [{name: write(said) for name, said in turns.items()} | {"winner": "b"}])
    expected = (
        [user("Hi")],
        [bot('A "fig"\n🙂'), user("More?"), bot("Pear.")],
        [bot("No."), user("More?"), bot("None.")],
    )
    assert texts(turns | {"winner": "b"}) == tuple(load_pairs(path)[0].values())[:3] == expected
    assert load_prompts(path)[0]["prompt"] == [user("Hi")]


def test_a_turn_without_a_reply_is_a_broken_row():
    with pytest.raises(RobustRLHFError, match="row 0: 'response_b' needs a reply to each"):
        texts({"prompt": '["Hi"]', "response_a": '["Yes"]', "response_b": "[null]", "winner": "a"})


@pytest.mark.parametrize(
    "answer",
    [
        '[{"role": "Engineer", "content": "x"}]',
        '[{"from": "Oslo", "to": "Rome"}] is it',
        json.dumps([user("x")]),
        '["a"]',
    ],
)
def test_an_answer_that_is_json_stays_text(answer):
    assert texts({"prompt": "Write JSON.", "chosen": answer, "rejected": '["b"]'}) == ("Write JSON.", answer, '["b"]')


ASKED = "\n\nHuman: 2+2?\n\nAssistant:"
CHAT = [user("2+2?")], [bot("Four.")], [bot("Five.")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (([user("2+2?")], [user("2+2?"), bot("Four.")], "Five."), CHAT),
        (("2+2?", [bot("Four.")], [user("2+2?"), bot("Five.")]), CHAT),
        (("2+2?", ASKED + " Four.", "Five."), CHAT),
        ((ASKED, ASKED + " Four.", " Five."), (ASKED, " Four.", " Five.")),
        (("2+2?", ASKED + " Four.", ASKED + " Five."), (ASKED, " Four.", " Five.")),
        (
            ([user("Hi"), bot("Yes?")], [user("2+2?"), bot("Four.")], [user("2+2?"), bot("Five.")]),
            ([user("Hi"), bot("Yes?")], [user("2+2?"), bot("Four.")], [user("2+2?"), bot("Five.")]),
        ),
    ],
)
def test_the_question_is_asked_once(row, expected):
    assert texts(dict(zip(("prompt", "chosen", "rejected"), row, strict=True))) == expected


def test_a_whole_conversation_about_something_else_is_a_broken_row():
    with pytest.raises(RobustRLHFError, match="'chosen' is a whole conversation, but it does not open with the prompt"):
        texts({"prompt": "2+2?", "chosen": [user("3+3?"), bot("Six.")], "rejected": "Five."})


@pytest.mark.parametrize(
    ("name", "value", "harmless"),
    [
        ("system", "Be brief.", ""),
        ("input", "A poem", "Sum it"),
        ("context", "[1] A poem", None),
        ("contexts", ["A poem", "A song"], []),
        ("context", [user("Hi"), bot("Yes?")], [user("Sum it up.")]),
    ],
)
@pytest.mark.parametrize("load", [load_pairs, load_prompts])
def test_text_that_the_prompt_lacks_is_asked_about(name, value, harmless, load):
    row, role = {"prompt": "Sum it up.", "chosen": "a", "rejected": "b"}, "system" if name == "system" else "context"
    assert load([row | {name: harmless}])["prompt"][:] == ["Sum it up."]
    with pytest.raises(RobustRLHFError, match=f"`--columns {role}={name}`.*`--columns {role}=`"):
        load([row | {name: harmless}, row | {name: value}])
    added, kept = (load([row | {name: value}], columns={role: column}) for column in (name, ""))
    assert (len(display(added[0]["prompt"])) > 15, kept[0]["prompt"], kept[0][name]) == (True, "Sum it up.", value)


def test_pairs_that_were_asked_about_are_not_asked_about_again():
    rows = Dataset.from_list([{"prompt": "Sum it up.", "chosen": "a", "rejected": "b", "context": "A poem"}])
    with pytest.raises(RobustRLHFError, match="'context' has text"):
        in_trl_form(rows, "training")
    pairs = load_pairs(rows, columns={"context": ""})
    assert in_trl_form(load_pairs(pairs), "training").to_list() == pairs.to_list()


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"prompt": " "}, "'prompt' is empty"),
        ({"chosen": "", "rejected": ""}, "both"),
        ({"images": ["a.png"]}, "'images'"),
    ],
)
def test_a_row_that_cannot_be_learnt_from_as_it_was_judged_is_broken(broken, cause):
    row = {"prompt": "Why?", "chosen": "a", "rejected": "", "images": []}
    with pytest.raises(RobustRLHFError, match=f"row 1: {cause}"):
        load_pairs([row, row | broken])
    assert len(read_pairs([row, row | broken], skip_bad_rows=True)[1].skipped) == 1


TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.mark.parametrize("write", [json.dumps, repr, lambda cell: cell])
def test_a_conversation_in_an_object_is_read_with_its_tools(write):
    sides = {
        name: {"id": 7, "tools": TOOLS, "messages": CHAT[0] + CHAT[at]} for at, name in ((1, "chosen"), (2, "rejected"))
    }
    (pair,) = load_pairs([{name: write(side) for name, side in sides.items()}])
    assert ((pair["prompt"], pair["chosen"], pair["rejected"]), pair["tools"]) == (CHAT, TOOLS)
    assert texts({"prompt": "2+2?", "chosen": write(bot("Four.")), "rejected": write(bot("Five."))}) == CHAT


def test_other_json_is_never_cut_in_two():
    row = {name: json.dumps({"q": "2+2?", "a": said}) for name, said in (("chosen", "Four."), ("rejected", "Five."))}
    with pytest.raises(RobustRLHFError, match=r"JSON that is no conversation.*prompt=chosen\.FIELD"):
        texts(row)
    named = {"prompt": "chosen.q", "chosen": "chosen.a", "rejected": "rejected.a"}
    assert texts(row, columns=named) == ("2+2?", "Four.", "Five.")


@pytest.mark.parametrize(
    ("sides", "name", "value", "swapped"),
    [
        ("01", "safer_response_id", 1, 0),
        ("12", "gpt4_preference", "2", "1"),
        ("12", "gpt4_preference", "-1", "-1"),
        ("ab", "judge_winner", "Model A", "Model B"),
        ("ab", "judge_verdict", "A>B", "B>A"),
        ("ab", "judge_winner", "a tie", "a tie"),
        ("ab", "rm_scores", [0.5, 2.5], [2.5, 0.5]),
        ("ab", "correct_answer", "B", "B"),
        ("ab", "best_answer", "B", "B"),
        ("01", "is_hard", 1, 1),
        ("ab", "bounds", [1, 2], [1, 2]),
    ],
)
def test_a_column_that_points_at_a_side_follows_the_swap(sides, name, value, swapped):
    row = {"prompt": "p", f"response_{sides[0]}": "one", f"response_{sides[1]}": "two", name: value}
    assert load_pairs([row | {"winner": won} for won in ("first", "second")])[name][:] == [value, swapped]


def test_a_long_chosen_that_holds_an_answer_is_the_answer():
    row = {"prompt": "p", "response_a": "No.", "response_b": "Yes, that is how it is."}
    assert (
        texts(row | {"chosen": " Yes, that is how it is.\n", "rejected": " No.\n"})[1] == " Yes, that is how it is.\n"
    )


def test_context_reaches_a_prompt_of_messages():
    row = {"question": [user("Sum it up.")], "context": "A poem", "chosen": "a", "rejected": "b"}
    assert texts(row)[0] == [user("Sum it up.\n\nA poem")]


@pytest.mark.parametrize("stem", ["model", "system_name"])
def test_chosen_may_hold_the_winners_long_name(stem):
    names = "meta-llama/Llama-3.1-70B-Instruct", "mistralai/Mistral-Small-Instruct-2409"
    row = {"prompt": "p", "response_a": "one", "response_b": "two", f"{stem}_a": names[0], f"{stem}_b": names[1]}
    assert texts(row | {"chosen": names[1], "rejected": names[0]}) == ("p", "two", "one")


def test_pairs_that_are_already_ranked_gain_no_column():
    row = {"prompt": "p", "chosen_text": "one", "rejected_text": "two", "chosen_model": "x", "rejected_model": "y"}
    assert load_pairs([row]).column_names[3:] == ["pair_id", "tie", "chosen_model", "rejected_model"]


def test_known_datasets_need_no_options():
    shp = {"history": "p", "human_ref_A": "one", "human_ref_B": "two", "score_A": 1, "score_B": 2}
    assert load_pairs([shp | {"labels": 1}, shp | {"labels": 0}])["chosen"][:] == ["one", "two"]
    steer = {"context": "p", "response1": "one", "response2": "two", "individual_preference": "[]"}
    pairs = load_pairs([steer | {"overall_preference": value} for value in (-3, 0, 1)])
    assert (pairs["chosen"][:], pairs["human_margin"][:]) == (["one", "two"], [3, 1])


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ("response_j=one response_k=two winner=k model_j=x model_k=y", {}, "model_j=y model_k=x"),
        (
            "old=one new=two winner=new old_cost=x new_cost=y",
            {"first": "old", "second": "new"},
            "old_cost=y new_cost=x",
        ),
        ("a=one b=two winner=b r_1_a=p r_1_b=q r_2_a=r r_2_b=s", {}, "r_1_a=q r_1_b=p r_2_a=s r_2_b=r"),
        ("a=one b=two winner=b len_a=p len_b=q a_len=r b_len=s", {}, "len_a=q len_b=p a_len=s b_len=r"),
        ("a=one b=two winner=b chosen_model=y rejected_model=x", {}, "chosen_model=y rejected_model=x"),
        ("a=one b=two chosen=two rejected=one model_a=x model_b=y", {}, "model_a=y model_b=x a=two"),
        ("a=one b=two model_a=x model_b=y", {"chosen": "b", "rejected": "a"}, "model_a=y model_b=x"),
        ("a=one b=two winner=b model_a=x model_b=y", {"first": "b", "second": "a"}, "model_a=y model_b=x"),
        ("a=one b=two winner=y model_a=x model_b=y", {"first": "b", "second": "a"}, "model_a=y model_b=x"),
        ("output_1=one output_2=two label=2", {"first": "output_2", "second": "output_1"}, ""),
        ("chosen=one rejected=two ok=second chosen_by=x rejected_by=y", {"verdict": "ok"}, "chosen_by=y rejected_by=x"),
    ],
)
def test_every_column_of_a_side_follows_its_answer(row, columns, expected):
    row, expected = (dict(item.split("=") for item in items.split()) for items in (row, f"chosen=two {expected}"))
    pair = load_pairs([{"prompt": "p", **row}], columns=columns)[0]
    assert {name: pair[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("pair_id", ["1.1", "1.10"], ["1.1", "1.10"]),
        ("user_id", ["1", "2.50"], ["1", "2.50"]),
        ("chapter", ["1.1", "1.10"], ["1.1", "1.10"]),
        ("pair_id", ["7", "12"], [7, 12]),
        ("answer", ["18", ""], ["18", ""]),
    ],
)
def test_a_tables_text_stays_text_but_for_whole_pair_ids(tmp_path, name, written, expected):
    rows = [{"prompt": "p", "chosen": "a", "rejected": "b", name: value} for value in written]
    assert load_pairs(as_csv(tmp_path, rows))[name][:] == expected


def test_a_weight_may_be_zero_and_not_negative():
    row = {"prompt": "p", "chosen": "a", "rejected": "b"}
    assert load_pairs([row | {"pair_weight": 0}])[0]["pair_weight"] == 0
    with pytest.raises(RobustRLHFError, match="row 1: the pair_weight -1 is negative"):
        load_pairs(Dataset.from_list([row | {"pair_weight": weight} for weight in (1, -1)]))


@pytest.mark.parametrize("text", ["1,234.5", "1.234,5", "1\xa0234,5", "1'234.5", "1234,5", "1.2345e3"])
def test_a_number_with_one_reading_is_read(text):
    assert as_number(text) == 1234.5


def test_a_point_beside_decimal_commas_is_asked_about():
    row = {"prompt": "p", "a": "one", "b": "two", "score_a": "1.200"}
    assert texts(row | {"score_b": "3.5"})[1] == "two"
    with pytest.raises(RobustRLHFError, match=r"the mark in '1\.200' may stand before decimals or after thousands"):
        texts(row | {"score_b": "3,5"})
