import re
from pathlib import Path

import pytest
import transformers
import trl

from robust_rlhf import DriftCallback, RobustDPOTrainer, RobustRewardTrainer, RobustRLHFError
from robust_rlhf.trainers import trl_private
from robust_rlhf.trainers.trl_private import PRIVATE_METHODS
from tests import tiny
from tests.trainers.test_drift_callback import SMALL, longer, online


def test_every_private_method_that_we_use_is_checked():
    used = set(re.findall(r"\b_[a-z]\w+", Path(trl_private.__file__).read_text().partition("class TrlHooks")[2]))
    theirs = {
        name for name in used if any(hasattr(getattr(trl, kind, trl.DPOTrainer), name) for kind in PRIVATE_METHODS)
    }
    # Only TRL 1.12 has the Liger loss, and we only ask whether it is there.
    assert theirs - {"_compute_loss_liger"} == {name for names in PRIVATE_METHODS.values() for name in names}


@pytest.mark.parametrize(
    ("ours", "stock", "name"),
    [
        (RobustRewardTrainer, trl.RewardTrainer, "_prepare_dataset"),
        (RobustDPOTrainer, trl.DPOTrainer, "_prepare_dataset"),
        (RobustRewardTrainer, transformers.Trainer, "_remove_unused_columns"),
        (RobustDPOTrainer, transformers.Trainer, "_run_epoch"),
    ],
)
def test_a_trainer_is_not_built_on_a_method_that_is_gone(monkeypatch, policy_path, tmp_path, ours, stock, name):
    monkeypatch.delattr(stock, name)
    with pytest.raises(RobustRLHFError, match=f"{stock.__name__} has no {name}"):
        ours(policy_path, args=tiny.args(trl.RewardConfig if ours is RobustRewardTrainer else trl.DPOConfig, tmp_path))


def test_nor_is_a_callback_attached_to_one(monkeypatch, tmp_path):
    trainer = online(tmp_path, longer)
    monkeypatch.delattr(trl.GRPOTrainer, "_calculate_rewards")
    with pytest.raises(RobustRLHFError, match=r"GRPOTrainer has no _calculate_rewards.* earlier trl"):
        DriftCallback(**SMALL).attach(trainer)
