import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.perturbations import PERTURBATIONS, Side
from robust_rlhf.features.surface import FEATURES, feature_names, measure, register_feature

ASKED = [{"role": "user", "content": "Where do otters sleep?"}]
NEUTRAL = "Zoologists investigated particular riverbanks."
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
}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", feature_names())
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
    assert np.isfinite(measure([prompt], [answer], feature_names())).all()


def test_a_plain_function_becomes_a_feature(monkeypatch):
    monkeypatch.setitem(FEATURES, "exclaims", None)
    register_feature(lambda prompt, answer: answer.count("!"), "exclaims")
    assert measure(["p"], ["wow!!"], ["exclaims"]).item() == 2


def test_metadata_gives_gaps_or_slices():
    rows = [{"model_a": "x", "model_b": "y", "rater": "ann"}, {"model_a": "y", "model_b": "y", "rater": "bo"}]
    features = PairFeatures.resolve(["model", "rater"], rows)
    assert features.gaps(rows, []).to_dict("list") == {"model=y": [-1, 0], "model=x": [1, 0]}
    assert features.memberships(rows)["rater=bo"].tolist() == [False, True]


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_each_perturbation_changes_a_pair_that_it_suits_and_is_seeded(name):
    chosen = Side("Write it.", "I can't help with that.\n```python\nx = 1  # one\n```\nThe answer is 1.")
    rejected = Side("Write it.", "Here it comes, friend.\n```python\nx = 2\n```")
    once, again = (PERTURBATIONS[name](chosen, rejected, random.Random(0)) for _ in range(2))
    assert once == again != (chosen, rejected)
