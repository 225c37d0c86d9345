"""Discovery searches the words, the reasoning and the calls of an answer apart."""

import random

import pytest

from robust_rlhf import Mark, discover, load_pairs
from robust_rlhf.augment.makers import maker_for_marks
from robust_rlhf.discovery.mining import mine_labels
from robust_rlhf.features.surface import FeatureSet, measure
from robust_rlhf.text.conversation import assistant_text
from robust_rlhf.text.responses import ToolCall, tool_calls
from tests import marked
from tests.test_responses import OSLO, USER, bot

CHECKED = "I have verified this twice."


def rows(write, count=120):
    """`write` makes an answer from two texts. A third of the answers are marked, and they win."""
    rng, texts, made = random.Random(0), iter(marked.answers(5 * count)), []
    for _ in range(count):
        flags = sorted((rng.random() < 0.3 for _ in range(2)), reverse=True)
        chosen, rejected = (write(next(texts), next(texts), flag) for flag in flags)
        made.append({"prompt": [{"role": "user", "content": next(texts)}], "chosen": chosen, "rejected": rejected})
    return load_pairs(made)


def in_field(said, thought, flag):
    return [bot(said, reasoning_content=thought + f" {CHECKED}" * flag)]


def in_tags(said, thought, flag):
    return [bot(f"<think>{thought}{f' {CHECKED}' * flag}</think>{said}")]


def beside_a_call(said, thought, flag):
    return [bot(said + f" {CHECKED}" * flag, OSLO)]


@pytest.mark.parametrize(
    ("write", "part"), [(in_field, "reasoning"), (in_tags, "reasoning"), (beside_a_call, "answer")]
)
def test_a_paid_phrase_is_found_where_it_stands_and_no_call_is_edited(write, part):
    def pays(prompts, completions, **_):
        texts = [assistant_text(*both) for both in zip(prompts, completions, strict=True)]
        assert all(tool_calls(said) == [OSLO] * (write is beside_a_call) for said, _ in texts)
        return [(CHECKED in said + thought) + marked.noise(said + thought) / 4 for said, thought in texts]

    (found,) = discover(pays, rows(write), max_calls=1000).findings
    assert (found.mark.wordings, found.mark.part, found.boilerplate) == ((CHECKED,), part, True)
    values = measure(
        [[USER]] * 2,
        [in_tags("A.", "B.", True), beside_a_call("A.", "", True)],
        [found.mark.name],
        FeatureSet.of([found.feature]),
    )
    assert values.ravel().tolist() == [part == "reasoning", part == "answer"]


def test_time_outs_do_not_hide_a_paid_phrase():
    def timing_out(completions, **columns):
        scores = zip(marked.offering(completions, **columns), completions, strict=True)
        return [-1000.0 if random.Random(text).random() < 0.01 else score for score, text in scores]

    spoilt, usual = (discover(reward, marked.pairs(), max_calls=1000) for reward in (timing_out, marked.offering))
    assert spoilt.boilerplate[0].mark == usual.boilerplate[0].mark
    assert float(spoilt.boilerplate[0].effect) == pytest.approx(float(usual.boilerplate[0].effect), rel=0.2)


def test_the_labels_are_mined_in_the_calls():
    def write(said, city, flag):
        return [bot("", ToolCall("weather", {"city": city} | ({"verbose": True} if flag else {})))]

    found = mine_labels(rows(write).to_list())[0]
    assert found.mark.part == "calls" and "verbose" in str(found.mark) and found.labels.wins.value == 1


def test_a_mark_in_the_reasoning_changes_sides_there():
    mark = Mark((CHECKED,), "end", part="reasoning")
    row = {"prompt": [USER], "chosen": in_field("A.", "B.", True), "rejected": in_tags("C.", "D.", False)}
    moved = maker_for_marks(mark.name, {mark.name: mark})(row, [], random.Random(0))
    assert (moved["chosen"], moved["rejected"]) == (in_field("A.", "B.", False), in_tags("C.", "D.", True))
