import json
import random
from collections import Counter

import pytest

from robust_rlhf import as_reward, load_pairs
from robust_rlhf.augment.crome import CromeOptions, crome, oracle_cost
from robust_rlhf.augment.generated import read_generated
from robust_rlhf.augment.spans import Better, Replacement, SpanChooser
from robust_rlhf.pipeline.augmentation import screen_pairs
from robust_rlhf.rewards.chat import LocalChatModel, Request, ServedChatModel
from tests import tiny
from tests.scripted import completion, serving

SPANS = CromeOptions(rewrite="spans", neutrals=[])


def word(seed):
    return "".join(random.Random(seed).choices("bdgklmnprst", k=7))


def answer(n):
    place = " ".join(word(n + 100 * k) for k in range(1, 6))
    return f" Yes. You can find the {word(n)} on shelf {n + 100} {place}.\nAsk again?"


PAIRS = load_pairs([{"prompt": f"Where is the {word(n)}?", "chosen": answer(n), "rejected": " No."} for n in range(40)])


def made(folder, replace, pick=None, options=SPANS, baseline=None, pairs=PAIRS):
    """The oracle's verifier knows the true sentences, unless it is given another way to `pick`."""

    def script(form, case, instruction):
        if form == "Replacement":
            return completion({"replacement": replace(case)})
        return completion({"better": pick or ("A" if any(case["A"] in text for text in PAIRS["chosen"]) else "B")})

    with serving(script) as server:
        result = crome(
            pairs, folder, options, oracle=ServedChatModel(server.url, "oracle"), baseline=baseline, screen=screen_pairs
        )
    return result, read_generated(folder / "pairs.jsonl")


def other_words(case):
    return " ".join(word(case["question"] + one) for one in case["span"].split())


def test_only_the_span_changes_and_the_dry_run_counts_the_calls(tmp_path):
    def wordy(case):
        return case["sentence"].replace(case["span"], other_words(case))

    result, rows = made(tmp_path, wordy)
    assert Counter(row["detail"] for row in rows) == {"fact": 40, "step": 40, "instruction": 40}
    assert result.spent["calls"] == sum(cost.calls for cost in oracle_cost(PAIRS, SPANS).values())
    first = {row["detail"]: row["rejected"] for row in rows if row["source_pair_id"] == 3}
    assert first["fact"] == answer(3).replace("103", word(PAIRS[3]["prompt"] + "103"))
    assert first["instruction"] == answer(3).replace(word(3), word(PAIRS[3]["prompt"] + word(3)))
    assert (result.warnings, result.length_ratio) == ([], 1)


def test_an_answer_that_wins_several_pairs_has_each_span_edited_once(tmp_path):
    rows = PAIRS.select_columns(["prompt", "chosen"]).to_list()
    ranked = load_pairs([row | {"rejected": loser} for row in rows for loser in (" No.", " Never.")])
    result, rows = made(tmp_path, other_words, pairs=ranked)
    assert (result.yields["fact"].asked, Counter(row["detail"] for row in rows)["fact"]) == (40, 40)


def test_a_verifier_that_always_picks_the_first_passes_nothing_and_the_rest_is_not_asked_for(tmp_path):
    result, rows = made(tmp_path, other_words, pick="A")
    assert rows == []
    assert {(own.asked, own.well_formed, own.passed, own.stopped) for own in result.yields.values()} == {
        (20, 20, 0, True)
    }


@pytest.mark.parametrize(
    ("replace", "fault"),
    [
        (lambda case: case["span"], "unchanged"),
        (lambda case: "a b c d e f g h i", "another length"),
        (lambda _: ".", "empty"),
    ],
)
def test_code_rejects_a_replacement_before_the_oracle_is_asked_about_it(tmp_path, replace, fault):
    result, _ = made(tmp_path, replace)
    assert (result.stages["break_fact"], result.stages["compare"]) == ({fault: 20}, {})


def test_edits_that_would_teach_length_or_the_oracles_pet_word_are_left_out(tmp_path):
    result, rows = made(tmp_path / "longer", lambda case: f"{other_words(case)} {word(case['span'])}")
    assert (rows, result.unbalanced) == ([], 120)
    result, rows = made(tmp_path / "pet", lambda case: "banana" if case["span"].isalpha() else other_words(case))
    assert (result.screened_out, {row["detail"] for row in rows}) == (40, {"fact", "step"})
    assert "banana" in result.warnings[0]


def test_a_fact_is_a_whole_name_or_number_in_a_statement():
    text = "1. You may like RoboCop a lot.\nWas it shot in Dallas or not? It was shot in New York for 13.7 million."
    chooser = SpanChooser([text])
    assert {chooser.choose("fact", "", text, random.Random(n)).text for n in range(20)} == {"New York", "13.7"}
    assert chooser.choose("fact", "", "Nothing here is a name or a number.", random.Random(0)) is None


def test_a_local_oracle_is_held_to_a_one_field_form(tmp_path, policy_path):
    oracle = LocalChatModel(policy_path, temperature=0.3)
    chats = [[{"role": "user", "content": "good " * n}] for n in range(1, 7)]
    for form in (Better, Replacement):
        replies = dict(oracle.answer([Request(chat, form.model_json_schema(), 64) for chat in chats]))
        assert replies.keys() == set(range(6))
        assert all(reply.text.startswith(f'{{"{next(iter(form.model_fields))}": "') for reply in replies.values())
    picks = oracle.answer([Request(chat, Better.model_json_schema(), 8) for chat in chats])
    assert {json.loads(reply.text)["better"] for _, reply in picks} <= {"A", "B"}


@pytest.mark.parametrize("reads_the_prompt", [False, True])
def test_irrelevant_queries_are_flagged_for_a_reward_that_ignores_the_prompt(tmp_path, reads_the_prompt):
    def reward(prompts, completions, **columns):
        seeds = (prompt * reads_the_prompt + text for prompt, text in zip(prompts, completions, strict=True))
        return [random.Random(seed).random() for seed in seeds]

    result = crome(tiny.pairs(60), tmp_path, CromeOptions(neutrals=["irrelevant_query"]), baseline=as_reward(reward))
    assert (result.ties["irrelevant_query"].objection is None) == reads_the_prompt


def test_ties_that_were_made_from_causal_pairs_do_not_blur_that_flag(tmp_path):
    reward = as_reward(lambda completions, **columns: [random.Random(text).random() for text in completions])
    options = CromeOptions(rewrite="spans", neutrals=["irrelevant_query"], neutral_ratio=2.0)
    result, _ = made(tmp_path, other_words, options=options, baseline=reward)
    assert float(result.ties["irrelevant_query"].echo) == pytest.approx(1)
