import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf.shaping.fitting import Comparisons, Contrast, fit_penalty, hinge_contrasts, leace_edit, projection_edit


def random_case(seed):
    torch.manual_seed(seed)
    states = torch.randn(200, 12) @ torch.randn(12, 12)
    return states, states[:, :2] + torch.randn(200, 2), torch.randn(12)


@given(st.integers(0, 1000))
def test_leace_leaves_no_correlation_with_any_bias(seed):
    states, gaps, weight = random_case(seed)
    shaped = weight - leace_edit(weight, [Contrast(states, gap) for gap in gaps.T])
    assert (states @ shaped @ gaps).abs().max() < 1e-3 * (states @ weight).norm() * gaps.norm()


def test_leace_with_hinge_terms_leaves_no_u_shape():
    rng = np.random.default_rng(0)
    length, quality = rng.normal(size=(2, 4000))
    states = torch.from_numpy(
        np.stack([quality, length, np.maximum(length, 0), np.maximum(length - 0.7, 0), np.minimum(length, -0.7)], 1)
    )
    weight, gaps = torch.tensor([1.0, 0, 3, 0, 0]), states[:2000] - states[2000:]
    line, *hinges = hinge_contrasts(gaps, length, lambda values: values[:2000] - values[2000:])
    left = [
        np.corrcoef(states.float() @ (weight - leace_edit(weight, c)), np.abs(length))[0, 1]
        for c in ([line], [line, *hinges])
    ]
    assert abs(left[1]) < 0.1 < 0.5 < left[0]


def test_projection_is_the_papers_formula_and_cleaning_spares_correctness():
    states, gaps, weight = random_case(0)
    bias, correctness = (Contrast(states, gap) for gap in gaps.T)
    direction = bias.direction.float()
    projected = states - torch.outer(states @ direction, direction)
    torch.testing.assert_close(
        states @ (weight - projection_edit(weight, [bias])), projected @ weight, atol=1e-4, rtol=0
    )
    along_correctness = [
        abs(projection_edit(weight, [bias], c).double() @ correctness.direction) for c in (None, correctness)
    ]
    assert along_correctness[1] < 1e-6 < along_correctness[0]


def test_four_slots_remove_three_directions_and_no_noise():
    torch.manual_seed(0)
    slots = torch.randn(4, 50, 16)
    contrasts = [Contrast(slots[k] - (slots.sum(0) - slots[k]) / 3, torch.ones(50)) for k in range(4)]
    removed = torch.stack([projection_edit(axis, contrasts) for axis in torch.eye(16)])
    assert removed.trace().item() == pytest.approx(3, abs=1e-4)


def test_a_penalty_follows_a_bend_and_leaves_quality():
    rng = np.random.default_rng(0)
    length, quality = rng.normal(size=(2, 4000))
    rewards = quality + np.where(length > 0, 3 * length, 0)
    penalty = fit_penalty(
        [Comparisons(rewards, {"length": length}, lambda values: values[:2000] - values[2000:])], ["length"]
    )
    assert np.corrcoef(penalty.apply(rewards, {"length": length}), quality)[0, 1] > 0.99
