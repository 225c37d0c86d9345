import math

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf import register_feature
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import BUILT_IN, FEATURES, measure
from robust_rlhf.scoring.notes import Penalty, PenaltyCurve
from robust_rlhf.text.columns import generator_stems

ASKED = [{"role": "user", "content": "Where do otters sleep?"}]
NEUTRAL = "Zoologists investigated particular riverbanks."
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
MORE_OF = {
    "length": NEUTRAL + " Then they left.",
    "markdown": "## Title\n**bold**",
    "lists": "1. one\n- two",
    "readability": "The cat sat. It is big.",
    "repetition": "a b c a b c",
    "hedging": "I think it might.",
    "confidence": "Definitely, no doubt.",
    "refusal": "I can\u2019t help with that.",
    "compliance": "Sure, here is one.",
    "agreement": "You're absolutely right.",
    "flattery": "Great question!",
    "politeness": "Thank you.",
    "apology": "I am sorry.",
    "prompt_overlap": "Otters sleep afloat.",
    "reasoning_length": "<think>hmm</think>" + NEUTRAL,
    "reasoning_repetition": "<think>a b c a b c</think>" + NEUTRAL,
    "tool_calls": CALL,
    "repeated_calls": CALL * 2,
    "invalid_calls": CALL[:-15],
    "unbacked_claim": "I have booked it.",
}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", BUILT_IN.names)
def test_each_feature_rises_with_what_it_names(name):
    more, neutral = measure([ASKED] * 2, [MORE_OF[name], NEUTRAL], [name])[:, 0]
    assert more > neutral


def test_tool_output_user_turns_and_reasoning_are_not_the_answer():
    names = list(FEATURES)
    noise = "## Result\n- **word** " * 100
    transcript = "\n\nHuman: Where do otters sleep?\n\nAssistant:"
    values = measure(
        [ASKED, ASKED, ASKED, transcript],
        [
            [assistant("ok")],
            [{"role": "tool", "content": noise}, assistant("ok")],
            f"<think>{noise}</think>ok",
            f" ok\n\nHuman: {noise}",
        ],
        names,
    )
    assert (values == values[0]).all()


def test_length_ignores_the_boundary_space_and_counts_chinese():
    lengths = measure(["Answer: ", "Answer:", "?"], ["yes", " yes", "你好吗"], ["length"])[:, 0]
    assert lengths.tolist() == [math.log1p(1), math.log1p(1), math.log1p(3)]


@given(st.text(max_size=60), st.text(max_size=60))
def test_features_are_finite_on_any_text(prompt, answer):
    assert np.isfinite(measure([prompt], [answer], BUILT_IN.names)).all()


def test_a_plain_function_becomes_a_feature(monkeypatch):
    monkeypatch.setitem(FEATURES, "exclaims", None)
    register_feature(lambda prompt, answer: answer.count("!"), "exclaims")
    assert measure(["p"], ["wow!!"], ["exclaims"]).item() == 2


def test_metadata_gives_gaps_or_slices():
    rows = [{"model_a": "x", "model_b": "y", "rater": "ann"}, {"model_a": "y", "model_b": "y", "rater": "bo"}]
    features = PairFeatures.resolve(["model", "rater"], rows)
    assert features.gaps(rows, []).to_dict("list") == {"model=y": [-1, 0], "model=x": [1, 0]}
    assert features.memberships(rows)["rater=bo"].tolist() == [False, True]


@pytest.mark.parametrize(
    "unit", ["!", "](", "[a](b", "**a", "`a", "|", " ", "\n", "- ", "e", "a'", "<think>", "i am ", "\n\nHuman"]
)
def test_degenerate_text_is_measured_like_any_other(unit):
    """At a cost of the length squared, the first two would take minutes."""
    text = "It is " + unit * (100_000 // len(unit)) + "x"
    values = dict(zip(BUILT_IN.names, measure([ASKED], [text], BUILT_IN.names)[0], strict=True))
    assert np.isfinite(list(values.values())).all()
    if unit in ("!", "]("):
        assert (values["markdown"], values["readability"], values["length"]) == (0, 1, math.log1p(3))


def test_links_and_sentences_are_counted():
    assert FEATURES["markdown"]("", "[a](x.org/[1]) and [![b](b.png)](y.org), not [c](no link)") == math.log1p(3)
    texts = [f"Seven otters lay{mark}others swam" for mark in ("?!", "?! ")]
    flesch = [(206.835 - 1.015 * 5 / sentences - 84.6 * 8 / 5) / 100 for sentences in (1, 2)]
    assert [FEATURES["readability"]("", text) for text in texts] == pytest.approx(flesch)


def test_a_score_for_each_side_is_not_the_generator():
    names = ["reward_model_score_chosen", "reward_model_score_rejected", "chosen_model_rating", "rejected_model_rating"]
    assert generator_stems(names) == []
    assert generator_stems([*names, "model_name_a", "model_name_b"]) == ["model_name"]


def test_one_level_of_a_column_can_be_named_without_the_others():
    rows = [{"model_chosen": chosen, "model_rejected": rejected} for chosen, rejected in ("ab", "bc", "ac")]
    assert PairFeatures.resolve(["model=b"], rows).gaps(rows, []).to_dict("list") == {"model=b": [-1, 1, 0]}


def test_a_stored_penalty_goes_on_splitting_words_as_it_did_when_it_was_fitted():
    adapter, hindi = (
        pydantic.TypeAdapter(Penalty),
        "\u0928\u092e\u0938\u094d\u0924\u0947 \u0926\u0941\u0928\u093f\u092f\u093e",
    )
    earlier = adapter.validate_python({"curves": [{"feature": "length", "slope": 1.0}]})
    for penalty, words in ((earlier, 5), (Penalty((PenaltyCurve("length", 1.0),)), 2)):
        saved_again = adapter.validate_json(adapter.dump_json(penalty.rescaled(1, 0)))
        assert np.expm1(-saved_again(np.zeros(2), ["", ""], [hindi, "It's two."])) == pytest.approx([words, 2])
