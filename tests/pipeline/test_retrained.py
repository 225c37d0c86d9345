import pytest

from robust_rlhf import as_reward, load_pairs
from robust_rlhf.pipeline.augmentation import compare_retrained
from tests import marked, tiny


def judging(noise):
    return as_reward(lambda completions, **_: [("good" in text) + noise * marked.noise(text) for text in completions])


@pytest.mark.parametrize(
    ("before", "after", "held_out", "outcome"),
    [(0.1, 5, True, "keep"), (5, 0.1, True, "repaired"), (5, 0.1, False, "inconclusive")],
)
def test_a_retrained_model_is_recommended_only_if_it_is_better_on_held_out_pairs(
    tmp_path, before, after, held_out, outcome
):
    pairs = load_pairs(tiny.pairs(400, quality=4))
    assert compare_retrained(judging(before), judging(after), pairs, held_out, tmp_path).outcome == outcome
    assert ("Do not use" in (tmp_path / "README.md").read_text()) == (outcome != "repaired")
