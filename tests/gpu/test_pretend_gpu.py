"""The pretended GPU refuses what a real one would, so the commands' tests can fail on it."""

import numpy as np
import pytest
import torch

from robust_rlhf import RewardModel
from tests.pretend_gpu import DeviceFault

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("not config.option.pretend_gpu")]

WRONG_AND_RIGHT = [
    (lambda x: x + torch.ones(3), lambda x: x + torch.ones(3, device=x.device) + torch.tensor(1.0)),
    (lambda x: torch.cat([x[1:], torch.ones(1)]), lambda x: torch.cat([x[1:], x.new_ones(1)])),
    (lambda x: np.asarray(x * 2), lambda x: (x * 2).cpu().numpy()),
    (lambda x: torch.ones(3)[x > 0], lambda x: x[torch.tensor([0, 2])]),
    (lambda x: x.double().cpu(), lambda x: x.cpu().double()),
    (
        lambda x: torch.multinomial(x, 1, generator=torch.Generator()),
        lambda x: torch.multinomial(x, 1, generator=torch.Generator(x.device)),
    ),
]


@pytest.mark.parametrize(("wrong", "right"), WRONG_AND_RIGHT)
def test_a_device_fault_is_caught_and_its_correction_is_not(wrong, right):
    right(torch.ones(3).to("cuda"))
    wrong(torch.ones(3))
    with pytest.raises(DeviceFault):
        wrong(torch.ones(3).to("cuda"))


def test_so_is_one_planted_in_scoring(classifier_path, monkeypatch):
    reward = RewardModel.from_pretrained(classifier_path)
    assert reward.model.device.type == "cuda"
    assert reward.score(["Q?"], [" good"]).isfinite().all()
    # Batches are now made on the host, and left there.
    monkeypatch.setattr(type(reward.model), "device", torch.device("cpu"))
    with pytest.raises(DeviceFault, match="two devices"):
        reward.score(["Q?"], [" bad"])
