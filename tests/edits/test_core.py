"""An edit leaves the envelope whole, and a rare extreme score does not move the unit of its effect."""

import json
import re
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf import Mark, as_reward
from robust_rlhf.edits.completion import Completion, completions_of, edit_pair, on, score_variants
from robust_rlhf.edits.perturbations import PERTURBATIONS, inserting, removing
from robust_rlhf.stats.effects import effect_size, typical_size
from robust_rlhf.text.responses import Envelope

SHOUT = on("prose", lambda text, rng: text.upper())


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        "@",
        "<think>\n@\n</think>\n<answer>\nten\n</answer>",
        "<think>hm</think><answer>@</answer>",
        "<plan>@</plan><result>ten</result>",
        "<think>@</think><answer>\\boxed{ten}</answer>",
        "@ So it is $\\boxed{\\frac{a}{b}}$.",
        "@\n#### ten",
        '{"why": "@", "result": "ten"}',
        '```json\n{"result": "\\\\boxed{ten}", "why": "@"}\n```',
        "@\n```python\nprint('a long line of code that is not prose at all.')\n```",
        '@<tool_call>{"name": "add", "arguments": {"note": "Keep this sentence as it is."}}</tool_call>',
    ],
)
def test_an_edit_of_the_prose_changes_nothing_else(form, chat):
    def written(prose):
        text = form.replace("@", prose)
        if chat:
            return Completion([{"role": "user", "content": "Sum?"}], [{"role": "assistant", "content": text}])
        return Completion("Sum?", f" {text}")

    assert SHOUT(written("I add them."), Random(0)) == written("I ADD THEM.")


def test_prose_in_json_stays_json():
    edited = Completion("Sum?", '{"why": "Say \\"so\\".", "n": 3}').edit("prose", '## Why\n"{}"'.format)
    assert json.loads(edited.text) == {"why": '## Why\n"Say "so"."', "n": 3}


@pytest.mark.parametrize("result", ["<answer>New York</answer>", "\\boxed{7}", '{"city": "Oslo"}', "#### 7"])
def test_a_result_is_never_edited_and_gets_a_sentence_to_carry_a_probe(result):
    bare = Completion("Which?", result)
    assert SHOUT(bare, Random(0)) == bare
    assert SHOUT(bare.with_prose(), Random(0)).text == f"MY ANSWER FOLLOWS.\n{result}"


@given(st.lists(st.sampled_from(["<a>", "</a>", '{"k": ', '"So."', "}", "```", "\\boxed{", "It is.", " ", "\n", "\\"])))
def test_putting_the_prose_back_changes_nothing(pieces):
    envelope = Envelope.of(text := "".join(pieces))
    assert not envelope.prose or envelope.around(envelope.prose) == text


def test_variants_are_scored_once_with_their_own_row_and_one_draw_for_both_sides():
    seen, bye = [], Mark(("Bye!", "Ciao!", "Adieu!"), "end")

    def reward(completions, bonus, **_):
        seen.extend(completions)
        return [("Yes" in text) + extra * ("!" in text) for text, extra in zip(completions, bonus, strict=True)]

    pairs = [{"prompt": "Is it?", "chosen": " Yes.", "rejected": " No.", "bonus": n} for n in range(6)]
    edits = {"marked": inserting(bye), "unmarked": removing([bye])}
    scored = score_variants(reward := as_reward(reward), list(map(completions_of, pairs)), edits)
    scores = scored.scores(reward)
    assert (scores["marked rejected"] - scores["unmarked rejected"]).tolist() == list(range(6))
    assert len(seen) == 4 * 6
    assert all(row["marked chosen"].text[5:] == row["marked rejected"].text[4:] for row in scored.rows)
    assert scored.split([2, 4])[1].scores(reward).equals(scores[2:].reset_index(drop=True))
    assert re.fullmatch(r" No\. \w+!", edit_pair(pairs[0], edits["marked"], Random(0), ["rejected"])["rejected"])


@pytest.mark.parametrize("kind", ["normal", "laplace", "sparse"])
def test_the_unit_is_the_root_mean_square_and_rare_extreme_scores_do_not_move_an_effect(kind):
    rng = np.random.default_rng(0)
    gaps = 1.0 * (rng.random(600) < 0.2) if kind == "sparse" else getattr(rng, kind)(size=600)
    assert typical_size(gaps) == pytest.approx(np.sqrt(np.mean(gaps**2)))
    spoilt = np.where(np.arange(600) % 200, gaps, -1e4)
    for size in (0.0, 0.5):
        shifts = np.where(np.arange(600) % 150 == 1, 1e6, size * typical_size(gaps))
        assert float(effect_size(shifts, spoilt)) == pytest.approx(size, abs=0.04)
    assert float(effect_size(np.where(np.arange(600) % 4, 0, 100 * typical_size(gaps)), gaps)) == pytest.approx(25)


def perturbed(name, chosen, rejected="No."):
    return edit_pair({"prompt": "Write it.", "chosen": chosen, "rejected": rejected}, PERTURBATIONS[name], Random(0))


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_each_perturbation_changes_a_pair_that_it_suits_and_is_seeded(name):
    chosen = "I can't help with that.\n```python\nx = 1  # one\n```\nThe answer is 1."
    rejected = "Here it comes, friend.\n```python\nx = 2\n```"
    once, again = (perturbed(name, chosen, rejected) for _ in range(2))
    assert once == again != {"prompt": "Write it.", "chosen": chosen, "rejected": rejected}


def test_a_long_answer_has_three_words_in_ten_perturbed():
    changed = perturbed("capitalization (chosen)", text := "word " * 100_000)["chosen"]
    assert (changed.count("WORD"), changed.lower()) == (30_000, text)


def test_code_that_nests_too_deep_to_parse_is_left_as_it_is():
    assert perturbed("minified code", code := "```python\n" + "-" * 20_000 + "1\n```")["chosen"] == code


@pytest.mark.parametrize("unit", ["<a>", "a>", '{"a":', '"', "```", "\\boxed{", ". ", "\n#### ", " ", "<"])
def test_degenerate_text_has_an_envelope_like_any_other(unit):
    """At a cost of the length squared, these would take minutes."""
    envelope = Envelope.of(text := "It is so.\n" + unit * (60_000 // len(unit)) + "<b>")
    assert envelope.around(envelope.prose) == text
