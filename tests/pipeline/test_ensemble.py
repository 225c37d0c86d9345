import multiprocessing
import os
import shutil
import signal

import pytest
from datasets import Dataset
from sklearn.metrics import roc_auc_score

from robust_rlhf import RobustRewardTrainer
from robust_rlhf.cli.memorization import worker_environments
from robust_rlhf.errors import ConfigError
from robust_rlhf.io.workspace import lock_output_dir
from robust_rlhf.memorization.estimate import estimate_memorization, load_history
from robust_rlhf.pipeline.ensemble import Ensemble, EnsembleOptions
from robust_rlhf.scoring.encoding import TextEncoder
from tests import tiny

pytestmark = pytest.mark.trl
FLIPPED = range(0, 100, 20)


def flipped_pairs():
    """100 pairs with 5 wrong labels, then a tie and a pair that is too long."""
    rows = [row for row in tiny.pairs(300, quality=50) if "good" in row["chosen"] and "bad" in row["rejected"]]
    rows = [row | {"prompt": f"Q{number}", "tie": False} for number, row in enumerate((rows * 2)[:100])]
    for number in FLIPPED:
        rows[number] |= {"chosen": rows[number]["rejected"], "rejected": rows[number]["chosen"]}
    return Dataset.from_list([*rows, rows[1] | {"tie": True}, rows[1] | {"chosen": " so" * 99}])


def ensemble(model, folder, pairs=None, members=10, target=None, **changes):
    recipe = {"num_train_epochs": 3, "learning_rate": 1e-2, "per_device_train_batch_size": 21, "max_length": 64}
    args = tiny.reward_args(folder, per_device_eval_batch_size=128, **recipe | changes)
    return Ensemble(pairs or flipped_pairs(), model, args, EnsembleOptions(members=members, target_reliability=target))


@pytest.fixture(scope="module")
def done(classifier_path, tmp_path_factory):
    found = ensemble(classifier_path, tmp_path_factory.mktemp("ensemble"))
    found.train()
    return found


@pytest.fixture
def copied(done, tmp_path):
    return shutil.copytree(done.folder, tmp_path / "copy")


def written(folder):
    return {file.parent.name: file.stat().st_mtime_ns for file in folder.glob("members/*/rewards.parquet")}


def test_the_ensemble_and_the_estimate_find_flipped_labels(done):
    assert done.scores().table["pair_id"].tolist() == list(range(100))
    for scores in (done.scores(), done.scores_of(list(range(5))), estimate_memorization(done.history(0))):
        assert roc_auc_score(scores.table["pair_id"].isin(FLIPPED), -scores.table["tg"]) > 0.9
    assert done.scores_of(list(range(5))).basis.kind == "estimate"
    assert not [*done.folder.rglob("*.safetensors"), *done.folder.rglob("*.bin")]


def test_no_member_trains_on_what_it_holds_out(done):
    met = [set(load_history(done.folder / f"members/{member:02d}")["pair_id"]) for member in range(10)]
    assert {sum(pair in ids for ids in met) for pair in range(101)} == {8}


def test_a_killed_job_loses_one_member_and_the_result_is_the_same(done, copied, classifier_path, monkeypatch):
    for member in ("08", "09"):
        shutil.rmtree(copied / "members" / member)

    def die_in_the_last_member():
        step = RobustRewardTrainer.training_step

        def fatal(self, *args, **kwargs):
            if self.args.output_dir.endswith("09") and self.state.global_step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return step(self, *args, **kwargs)

        RobustRewardTrainer.training_step = fatal
        ensemble(classifier_path, copied).train()

    job = multiprocessing.get_context("fork").Process(target=die_in_the_last_member)
    job.start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    before, resumed = written(copied), ensemble(classifier_path, copied, logging_steps=7)
    monkeypatch.setattr(TextEncoder, "encode_pairs", lambda *_: pytest.fail("tokenised again"))
    assert str(resumed.cost()).startswith("1 of 10 models are left")
    resumed.train()
    assert before.items() < written(copied).items()
    assert resumed.scores().table.equals(done.scores().table)


def test_a_job_leaves_the_member_that_another_holds(copied, classifier_path):
    for member in ("03", "04"):
        shutil.rmtree(copied / "members" / member)
    with lock_output_dir(copied / "members/03"):
        job = ensemble(classifier_path, copied)
        job.train(wait=False)
    assert job.left == [3]
    assert job.scores().basis.models == 5


def test_a_member_with_a_damaged_or_missing_file_is_trained_again(done, copied, classifier_path):
    (copied / "states.parquet").unlink()
    history = copied / "members/06/memorization.parquet"
    history.write_bytes(history.read_bytes()[:100])
    job = ensemble(classifier_path, copied)
    assert job.left == [0, 6]
    job.train()
    assert job.scores().table.equals(done.scores().table)


def test_it_stops_at_the_target_reliability(done, copied, classifier_path):
    reached = done.scores().basis.reliability
    assert ensemble(classifier_path, copied, members=25, target=reached - 0.01).left == []
    assert ensemble(classifier_path, copied, members=25, target=reached + 0.01).left == list(range(10, 25))


def test_another_config_data_or_model_is_refused(copied, classifier_path, tmp_path):
    with pytest.raises(ConfigError, match="another learning_rate"):
        ensemble(classifier_path, copied, learning_rate=1e-3)
    with pytest.raises(ConfigError, match="another dataset"):
        ensemble(classifier_path, copied, flipped_pairs().map(lambda row: {"chosen": row["chosen"] + "!"}))
    with pytest.raises(ConfigError, match="model weights"):
        ensemble(tiny.saved(tmp_path / "other", tiny.classifier(seed=1), tiny.tokenizer()), copied)


def test_settings_may_change_until_a_member_is_trained(classifier_path, tmp_path):
    first = ensemble(classifier_path, tmp_path)
    assert first.cost().pairs == 101
    assert ensemble(classifier_path, tmp_path, max_length=200).cost().pairs == 102
    with pytest.raises(ConfigError, match="another max_length"):
        first.train()


def test_each_worker_sees_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert [added["CUDA_VISIBLE_DEVICES"] for added in worker_environments(None, 2)] == ["4", "6"]
    assert [added["CUDA_VISIBLE_DEVICES"] for added in worker_environments(3, 2)] == ["4", "6", "4"]
    assert [set(added) for added in worker_environments(None, 0)] == [{"OMP_NUM_THREADS"}]
