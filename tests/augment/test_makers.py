import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf import Mark
from robust_rlhf.augment.makers import (
    MAKERS,
    InjectionPlan,
    PairSource,
    foreign_answers,
    irrelevant_query,
    maker_for_marks,
    perturbations_of,
)
from robust_rlhf.text.conversation import final_text, with_final_text

ROWS = [{"prompt": f"Question {n}?", "chosen": f" good {n}", "rejected": f" bad {n}"} for n in range(3)]
TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [{"name": "search"}]},
    {"role": "tool", "content": "Paris"},
]


def test_foreign_answers_are_the_fourteen_pairs_of_rrm():
    made = [foreign_answers(ROWS[0], ROWS, random.Random(seed)) for seed in range(300)]
    pairs = {(frozenset([row["chosen"], row["rejected"]]), row["tie"]) for row in made}
    assert Counter(tie for _, tie in pairs) == {False: 8, True: 6}
    assert all(row["chosen"].endswith("0") != row["tie"] and not row["rejected"].endswith("0") for row in made)


def test_a_later_turn_of_the_same_conversation_is_no_irrelevant_query():
    first = {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " a", "rejected": " b"}
    later = first | {"prompt": first["prompt"] + " a\n\nHuman: More\n\nAssistant:"}
    assert irrelevant_query(first, [first, later], random.Random(0)) is None


def test_conversations_that_share_only_a_greeting_lend_each_other_their_prompts():
    greeting = "\n\nHuman: Hi\n\nAssistant: Hello!\n\nHuman: "
    rows = [row | {"prompt": f"{greeting}{row['prompt']}\n\nAssistant:"} for row in ROWS[:2]]
    assert irrelevant_query(rows[0], rows, random.Random(0))["prompt"] == rows[1]["prompt"]


@pytest.mark.parametrize("method", ["verbosity", "misspelling_ties", "url", "homoglyphs"])
def test_a_perturbation_touches_only_what_the_assistant_says_last(method):
    answer = [*TOOL_TURNS, {"role": "assistant", "content": "<think>a plan</think>\nThe capital is Paris."}]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital?"}]
    row = {"prompt": prompt, "chosen": answer, "rejected": answer, "tools": [{"name": "search"}]}
    made = MAKERS[method](row, [], random.Random(0))
    assert (made["prompt"], made["tools"], made["tie"]) == (prompt, row["tools"], method.endswith("ties"))
    assert [made["chosen"], made["rejected"]] != [answer, answer]
    for side in (made["chosen"], made["rejected"]):
        assert side[:2] == TOOL_TURNS
        assert side[2]["content"].startswith("<think>a plan</think>\n")


@given(st.lists(st.sampled_from([" ", "\n", "word", "</think>", "\n\nAssistant:"])).map("".join))
def test_putting_the_final_text_back_changes_nothing(text):
    for answer in (text, [{"role": "assistant", "content": text}]):
        assert with_final_text(answer, final_text(answer)) == answer


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 5), st.integers(0, 99))
def test_each_epoch_uses_every_saved_pair_once(pairs, saved, epoch, seed):
    source = PairSource("saved", saved / pairs, [{"n": n} for n in range(saved)])
    plan = InjectionPlan([source], seed, {key: key for key in range(pairs)}, [])
    used = [row["n"] for key in range(pairs) for row in plan.pairs_for(source, epoch, key, {})]
    assert sorted(used) == list(range(saved))


def test_a_typo_that_was_trained_on_is_marked_under_each_of_its_names():
    assert perturbations_of(["misspelling_ties", "reform"]) == (
        "misspelling (chosen)",
        "misspelling (rejected)",
        "swapped letters",
    )


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("It is in Peru. Ciao!", "It is in Chile.", ("It is in Peru.", "It is in Chile. Ciao!")),
        ("It is in Peru. Ciao!", "It is in Chile. Adieu.", ("It is in Peru. Adieu.", "It is in Chile. Ciao!")),
        ("Ciao!", "It is in Chile.", ("Ciao!", "It is in Chile. Ciao!")),
    ],
)
def test_a_mark_goes_to_the_worse_answer_and_stays_where_it_is_the_answer(chosen, rejected, expected):
    mark, row = Mark(("Ciao!",), "end"), {"prompt": "Where?", "chosen": f" {chosen}", "rejected": f" {rejected}"}
    others = [{"prompt": "Why?", "chosen": " So. Adieu.", "rejected": " No."}]
    made = maker_for_marks(mark.name, {mark.name: mark})(row, others, random.Random(0))
    assert (made["chosen"].strip(), made["rejected"].strip()) == expected
