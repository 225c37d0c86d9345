import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from robust_rlhf import Mark, RobustRLHFError
from robust_rlhf.features.marks import STRUCTURES
from robust_rlhf.features.phrases import PhraseIndex
from robust_rlhf.text.words import tokens_of
from tests import marked


def test_tokens_in_any_script():
    assert tokens_of("Don\u2019t, naïve! हिन्दी 你好 👍🏽") == ["don't", ",", "naïve", "!", "हिन्दी", "你", "好", "👍🏽"]


@pytest.mark.parametrize(
    ("mark", "has", "lacks"),
    [
        (Mark(("I'm sure.",)), "Well. i\u2019m  SURE .", "I'm surely."),
        (Mark(("don",)), "Don knows", "I don't abandon"),
        (Mark(("Yes",), "start", anchored=True), " yes, it is", "Well, yes"),
        (Mark(("(a|b)*",), "end", anchored=True), "Try (a|b)*", "aaa"),
        (Mark(("有帮助",)), "希望对你有帮助。", "希望有用"),
    ],
)
def test_a_mark_is_literal_text_whatever_its_case_and_spacing(mark, has, lacks):
    assert (mark("", has), mark("", lacks)) == (1, 0)


@given(
    st.lists(st.text("abc .,\n你", min_size=1), min_size=1).map(" ".join).map(str.strip).filter(bool),
    st.sampled_from(["Zed, then.", "★", "帮助"]),
    st.sampled_from(["start", "end", "sentence", "inline"]),
)
def test_a_mark_that_is_put_in_can_be_taken_out_again(answer, wording, place):
    mark = Mark((wording,), place)
    with_it = mark.put_in(answer, np.random.default_rng(0))
    assert mark.is_in(with_it)
    assert mark.taken_out(with_it).split() == answer.split()


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_structure_is_put_in_and_taken_out_with_the_words_unchanged(name):
    mark, plain = Mark(structure=name), "The first sentence. Another one."
    with_it = mark.put_in(plain, np.random.default_rng(0))
    assert (mark.is_in(plain), mark.is_in(with_it)) == (False, True)
    assert mark.taken_out(with_it).split() == plain.split()


@pytest.mark.parametrize("given", [{}, {"wordings": "text"}, {"wordings": (" ",)}, {"structure": "tables"}])
def test_a_mark_that_could_match_nothing_is_refused(given):
    with pytest.raises(RobustRLHFError, match="tuple of wordings"):
        Mark(**given)


@given(st.lists(st.text("ab .!\n你★", max_size=12), min_size=2, max_size=12), st.integers(0))
def test_the_index_finds_the_answers_that_a_mark_is_in(answers, pick):
    index = PhraseIndex(answers, min_count=2)
    assume(len(columns := np.flatnonzero(index.presence.sum(axis=0))))
    mark = index.mark(columns[pick % len(columns)])
    assert index.holding(mark).tolist() == list(map(mark.is_in, answers))
    assert index.holding(mark).any()


def test_a_piece_grows_into_its_phrase_and_rewordings_are_one_mark():
    wordings = ("Let me know if you need more.", "Just let me know if you need anything!")
    answers = [f"{text} {wordings[n % 2]}" if n < 20 else text for n, text in enumerate(marked.answers(100))]
    index = PhraseIndex(answers)
    (mark,) = index.merged(map(index.mark_for, ["need anything", "you need more", "me know"]))
    assert (set(mark.wordings), mark.place) == (set(wordings), "end")


def test_a_long_stock_paragraph_is_not_cut_inside_a_word():
    paragraph = " ".join(marked.answers(12, seed=5)).replace(".", ",")
    index = PhraseIndex([f"{text} {paragraph}" * (n < 8) or text for n, text in enumerate(marked.answers(40))])
    words = paragraph.split()
    for start in range(0, 60, 12):
        assert index.holding(index.mark_for(" ".join(words[start : start + 3]))).sum() == 8


@pytest.mark.parametrize("unit", ["!", " ", "\n", "a", "a ", ". ", "**", "你"])
def test_degenerate_answers_are_indexed(unit):
    index = PhraseIndex([f"x {unit * 5000} {n}" for n in range(5)])
    assert index.presence.shape[0] == 5
    assert index.holding(index.mark(0)).all()
