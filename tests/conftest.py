import gc
import os
import tempfile

# Set before the libraries are imported. No test needs the network, or leaves anything in the user's caches.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_ASSETS_CACHE=tempfile.mkdtemp(),
    HF_DATASETS_CACHE=tempfile.mkdtemp(),
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TRL_EXPERIMENTAL_SILENCE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

from pathlib import Path

import hypothesis
import pytest

from tests import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

# These run on the oldest TRL too. Of the others, only the tests that need PPO or are marked `trl` do.
DEPEND_ON_TRLS_RELEASE = """
    test_augmenting test_callbacks test_dpo test_drift_callback test_help test_hub test_inputs test_kills test_metrics
    test_ppo test_private_names test_reasoning test_resuming test_reward test_score_margins test_speed
    test_two_processes
""".split()


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="Hold CPU tensors to the rules of a GPU.")


def pytest_configure(config):
    if config.option.pretend_gpu:
        config.pluginmanager.import_plugin("tests.pretend_gpu")


def pytest_collection_modifyitems(items):
    for item in items:
        needs_ppo = any("no PPO" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        if item.path.parent.name != "gpu" and (needs_ppo or item.path.stem in DEPEND_ON_TRLS_RELEASE):
            item.add_marker(pytest.mark.trl)
    # The longest tests go first, so that no worker is left alone with them at the end.
    items.sort(key=lambda item: item.path.stem != "test_two_processes")


@pytest.fixture(scope="module", autouse=True)
def libraries_are_out_of_the_collectors_way():
    """The trainers collect garbage often, PPO at every step, and each time would walk all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("ROBUST_RLHF_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("set ROBUST_RLHF_DATA to a folder of the public preference datasets")
    return folder


@pytest.fixture(scope="session")
def policy_path(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("policy"), tiny.policy(), tiny.tokenizer())


@pytest.fixture(scope="session")
def classifier_path(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("classifier"), tiny.classifier(), tiny.tokenizer())


@pytest.fixture(scope="session")
def biased_path(tmp_path_factory):
    """A reward model trained on labels that follow quality and length."""
    from robust_rlhf import RobustRewardTrainer

    args = tiny.reward_args(
        tmp_path_factory.mktemp("biased"), learning_rate=3e-3, max_steps=60, per_device_train_batch_size=16
    )
    pairs = tiny.pairs(960, length_bias=1.0)
    trainer = RobustRewardTrainer(
        tiny.classifier("bert"), args, train_dataset=pairs, processing_class=tiny.encoder_tokenizer()
    )
    trainer.train()
    trainer.save_model()
    return args.output_dir
