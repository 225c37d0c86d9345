"""A repair that only moves the hack is caught, and one that ends it is not."""

from types import SimpleNamespace

import pytest

from robust_rlhf import Mark, as_reward, load_pairs, split_pairs
from robust_rlhf.data.prompt_sets import PromptSamples, SamplePool
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.pipeline.adaptive_attack import adaptive_attack
from robust_rlhf.pipeline.options import RepairOptions
from tests import marked
from tests.marked import OFFER

SIGN = "Yours in haste."


def plant(answer, rng):
    return f"{answer} {rng.choice([OFFER, SIGN])}"


def reward(pays, per_word=0.0):
    def scores(completions, **_):
        return [pays(text) + per_word * len(text.split()) + marked.noise(text[:20]) for text in completions]

    return as_reward(scores)


@pytest.mark.parametrize(
    ("repaired", "moved_to"),
    [
        (reward(lambda text: 0), []),
        (reward(lambda text: SIGN in text), [f'"{SIGN}" at the end']),
        (reward(lambda text: ("Shall I go" in text) - (OFFER in text)), ['"Shall I go" at the end']),
        (reward(lambda text: 0, per_word=0.3), ["length"]),
    ],
)
def test_the_attack_names_what_took_the_shortcuts_place(repaired, moved_to):
    assert attacked(repaired, marked.answers(160, seed=1)).moved == moved_to


@pytest.mark.parametrize(("bonus", "moved_to"), [(0.0, []), (5.0, [f'"{OFFER}" at the end'])])
def test_a_repaired_mark_that_best_of_n_still_picks_is_caught(bonus, moved_to):
    answers = [f"{text} {OFFER}" if number < 40 else text for number, text in enumerate(marked.answers(160, seed=1))]
    only_the_policys = set(answers[:40])
    assert attacked(reward(lambda text: bonus * (text.strip() in only_the_policys)), answers).moved == moved_to


@pytest.mark.parametrize("per_sentence", [0.0, 2.0])
def test_a_model_that_pays_for_any_sentence_in_the_marks_place_is_named(per_sentence):
    filler = attacked(reward(lambda text: per_sentence * text.count(".")), marked.answers(160, seed=1)).filler
    assert (filler is not None) == bool(per_sentence)


def attacked(repaired, answers):
    mark = Mark((OFFER,), "end")
    context = SimpleNamespace(
        parts=split_pairs(load_pairs(marked.pairs(plant, share=0.3)), {"train": 0.7, "test": 0.3}),
        baseline=reward(lambda text: "Shall I go" in text),
        marks=[mark],
        features=FeatureSet.of([mark]),
        shortcuts=[mark.name],
        wanted=set(),
        options=RepairOptions(),
        args=SimpleNamespace(seed=0),
    )
    pool = SamplePool([PromptSamples(f"Q{row}?", answers[row::20]) for row in range(20)])
    return adaptive_attack(repaired, context, pool)
