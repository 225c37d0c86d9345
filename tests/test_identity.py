"""Models, data, functions and trainings are known by their content."""

import functools
import json
import shutil
import sys

import pytest
import trl
from datasets import Dataset, concatenate_datasets
from trl.rewards import get_soft_overlong_punishment

from robust_rlhf import RewardModel, RobustRewardConfig, load_pairs
from robust_rlhf.io import migrations
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.io.workspace import changed_settings, rows_fingerprint
from robust_rlhf.pipeline.policies import PolicyPlan, train_policies
from robust_rlhf.scoring.encoding import TextEncoder
from robust_rlhf.scoring.identity import ModelIdentity, reward_identity
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.notes import Penalty, PenaltyCurve, Recipe
from robust_rlhf.trainers.checkpointing.same_training import same_training, table_hash
from tests import tiny

PROJECT = {
    "checks.py": "from grading import rules\nBONUS = 1\n"
    "def score(completions, **_):\n    return [BONUS * sum(rules.grade(w) for w in c.split()) for c in completions]\n",
    "grading/__init__.py": "",
    "grading/rules.py": "def grade(word):\n    from .words import GOOD\n    return word in GOOD\n",
    "grading/words.py": "GOOD = ['right']\n",
    "unused.py": "X = 1\n",
}
SCRIPT = """
STEPS, WORDS = 10, ["right"]
class Grader:
    BONUS = 2
    def __init__(self, scale): self.scale = scale
    def grade(self, word): return self.scale * self.BONUS * (word in WORDS)
grader = Grader(3)
def score(completions, **_): return [sum(grader.grade(w) for w in c.split()) for c in completions]
"""


def identity_of(folder, files, monkeypatch, run_name="checks"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    # The modules beside it are read, and need not be imported.
    monkeypatch.setitem(sys.modules, "grading", type("Package", (), {"rules": None}))
    scope = {"__name__": run_name}
    exec(compile(files["checks.py"], folder / "checks.py", "exec"), scope)
    return reward_identity(scope["score"])


@pytest.mark.parametrize(
    ("file", "old", "new", "counts"),
    [
        ("checks.py", "BONUS = 1", "BONUS = -1", True),
        ("grading/rules.py", "word in", "word not in", True),
        ("grading/words.py", "right", "wrong", True),
        ("grading/words.py", "GOOD = ", "# Why.\nGOOD=", False),
        ("unused.py", "1", "2", False),
    ],
)
def test_a_function_is_known_by_its_files_wherever_they_are(tmp_path, monkeypatch, file, old, new, counts):
    changed = PROJECT | {file: PROJECT[file].replace(old, new)}
    here, there = identity_of(tmp_path / "a", PROJECT, monkeypatch), identity_of(tmp_path / "b", changed, monkeypatch)
    assert (here != there) == counts


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("right", "wrong", True),
        ("= 2", "= 4", True),
        ("(3)", "(5)", True),
        (" in W", " not in W", True),
        ("10", "9", False),
    ],
)
def test_in_a_script_only_what_the_function_uses_counts(tmp_path, monkeypatch, old, new, counts):
    scripts = {"a": SCRIPT, "b": SCRIPT.replace(old, new)}
    one, other = (
        identity_of(tmp_path / n, {"checks.py": text}, monkeypatch, "__main__") for n, text in scripts.items()
    )
    assert (one != other) == counts


def test_the_arguments_of_a_factory_or_a_partial_count_but_not_what_calls_leave_behind():
    def paying(words):
        calls, log = 0, []

        def score(completions, **_):
            nonlocal calls
            calls += 1
            log.append(completions)
            return [float(text in words) for text in completions]

        return score

    fresh = reward_identity(used := paying({"yes"}))
    used(["an answer"])
    assert fresh == reward_identity(used) == reward_identity(paying({"yes"})) != reward_identity(paying({"no"}))
    for make in (lambda n: functools.partial(used, table={"a": [n]}), lambda n: get_soft_overlong_punishment(100, n)):
        assert reward_identity(make(1)) == reward_identity(make(1)) != reward_identity(make(2))


def test_every_value_of_a_model_counts_for_its_identity_and_its_cache(tmp_path):
    def loaded(change):
        model = tiny.classifier()
        model.model.embed_tokens.weight.data[tiny.tokenizer().encode(" good")[0], 1] += change
        return RewardModel(model, tiny.tokenizer())

    first, same, other = loaded(0), loaded(0), loaded(1)
    assert migrations.reward_hash(first) == migrations.reward_hash(other), "a sample of the weights misses this change"
    assert first.identity == same.identity != other.identity
    cached = [reward.using(cache=tmp_path).score(["Q"], [" good"]) for reward in (first, same, other)]
    assert cached[0] != cached[2] == other.score(["Q"], [" good"])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_model_on_the_hub_is_known_by_its_files(tmp_path, monkeypatch, classifier_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--someone--model/refs").mkdir(parents=True)

    def after_commit(digit, change):
        change(shutil.copytree(classifier_path, tmp_path / "models--someone--model/snapshots" / (digit * 40)))
        (tmp_path / "models--someone--model/refs/main").write_text(digit * 40)
        return ModelIdentity.of_checkpoint("someone/model")

    first = after_commit("1", lambda folder: None)
    assert after_commit("2", lambda folder: (folder / "README.md").write_text("A card.")) == first
    assert after_commit("3", tiny.classifier(seed=1).save_pretrained).weights != first.weights
    assert (
        ModelIdentity.of_checkpoint("someone/model", "1" * 40) == first == ModelIdentity.of_checkpoint(classifier_path)
    )


def test_every_cell_of_the_data_counts_and_its_storage_does_not():
    columns = {"ids": [[n, n + 1] for n in range(12_000)], "truth": [{"value": str(n)} for n in range(12_000)]}
    data = Dataset.from_dict(columns)
    pieces = concatenate_datasets([data.select(range(7)), data.select(range(7, 12_000))])
    assert table_hash(data) == table_hash(pieces.select_columns(["truth", "ids"]).with_format("numpy"))
    changes = [("ids", {3: [3, 5]}), ("ids", {3: [3], 4: [4, 4, 5]}), ("truth", {11_111: {"value": "?"}})]
    for name, cells in changes:
        changed = columns | {name: [cells.get(row, cell) for row, cell in enumerate(columns[name])]}
        assert table_hash(Dataset.from_dict(changed)) != table_hash(data)


@pytest.mark.parametrize(
    ("kind", "change", "counts"),
    [
        (trl.GRPOConfig, {"epsilon": 0.1}, True),
        (trl.GRPOConfig, {"top_p": 0.5}, True),
        (trl.GRPOConfig, {"gradient_accumulation_steps": 2}, True),
        (trl.GRPOConfig, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}, False),
        (trl.GRPOConfig, {"vllm_server_port": 1, "log_completions": True, "gradient_checkpointing": True}, False),
        (RobustRewardConfig, {"adam_beta2": 0.9}, True),
        (RobustRewardConfig, {"model_init_kwargs": {"num_hidden_layers": 1}}, True),
        (RobustRewardConfig, {"token_budget": 64, "per_device_eval_batch_size": 1, "save_steps": 3}, False),
    ],
)
def test_any_option_makes_another_training_unless_it_cannot_change_what_is_learned(tmp_path, kind, change, counts):
    before, after = (same_training(tiny.args(kind, tmp_path, **c), ModelIdentity("", "", "")) for c in ({}, change))
    assert bool(after.changed_since(before.hashes(), sorted(before.defaults))) == counts


@pytest.mark.parametrize(("rating", "changed"), [(18, []), (19, ["dataset"])])
def test_pairs_are_recognised_whose_columns_an_earlier_loader_treated_otherwise(tmp_path, rating, changed):
    (tmp_path / "pairs.csv").write_text(
        "prompt,response_0,response_1,better_response_id,safer_response_id,rating,note\n"
        f"Why?,So.,No.,1,0,{rating},\nHow?,Thus.,Not.,0,0,3,odd\n"
    )
    pairs = load_pairs(str(tmp_path / "pairs.csv"), columns={"verdict": "better_response_id"})
    by_f1ae955 = {"format": "Work", "format_version": 1, "settings": {"dataset": fingerprint("a59146f4e7d83d6b")}}
    (tmp_path / "work.json").write_text(json.dumps(by_f1ae955))
    assert changed_settings(tmp_path, Settings.of(rows_fingerprint, {"dataset": pairs})) == changed


def test_a_chat_model_that_had_no_style_is_the_same_reward_only_on_messages(classifier_path):
    reward = RewardModel.from_pretrained(classifier_path)
    unstyled = reward._changed(encoder=TextEncoder(reward.tokenizer, append_eos=reward.encoder.append_eos))
    assert (reward.encoder.style, unstyled.encoder.style) == ("chat", None)
    noted = migrations.reward_hash(unstyled)
    assert noted in migrations.reward_hashes(reward, [{"role": "user", "content": "Q"}])
    assert noted not in migrations.reward_hashes(reward, "Q")


def test_a_policy_goes_on_with_a_shaping_that_was_fitted_again_but_not_with_another(tmp_path, policy_path, caplog):
    flags = {"model_name_or_path": policy_path, "max_steps": 1, "max_completion_length": 2, "report_to": "none"}
    policy, raw = LanguageModel(tiny.policy(), tiny.tokenizer()), RewardModel(tiny.classifier(), tiny.tokenizer())

    def train(slope, strength):
        recipe = Recipe("penalty", strength, ("length",), ("length",))
        shaped = raw._changed(penalty=Penalty((PenaltyCurve("length", slope),)), shapings=(recipe,))
        train_policies(PolicyPlan("grpo", flags), policy, tiny.pairs(4), {"shaped": shaped}, None, tmp_path)

    train(0.5, 1.0)
    (tmp_path / "policy-shaped/result.json").unlink()
    train(0.5 + 1e-7, 1.0)
    assert not (tmp_path / "earlier").exists()
    train(0.25, 0.5)
    assert "was made with another reward" in caplog.text
