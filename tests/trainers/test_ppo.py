import importlib.util

import numpy as np
import peft
import pytest
import transformers
from datasets import Dataset

import robust_rlhf
from robust_rlhf import DriftCallback, RewardModel, RobustRLHFError, load_pairs, shape
from robust_rlhf.drift.judges import score_answers
from robust_rlhf.scoring.texts import TextStates
from tests import tiny

HAS_PPO = importlib.util.find_spec("trl.experimental.ppo") is not None
needs_ppo = pytest.mark.skipif(not HAS_PPO, reason="this TRL has no PPO")

TEXTS = [f"Q{number}?" + " and" * (number % 7) for number in range(32)]


def trainer_of(folder, reward, tokenizer=None, data=None, extra=None, **options):
    """The trainer, and the list that each step's rollouts are added to."""
    options = {
        "total_episodes": 24,
        "per_device_train_batch_size": 8,
        "response_length": 12,
        "temperature": 1.0,
    } | options
    args = tiny.args(robust_rlhf.RobustPPOConfig, folder, stop_token="eos", num_ppo_epochs=1, **options)
    data = data or Dataset.from_dict({"prompt": TEXTS})
    trainer = robust_rlhf.RobustPPOTrainer(
        args, tokenizer or tiny.tokenizer(), tiny.policy(), None, reward, data, **extra or {}
    )
    rollouts = []
    trainer.rollout_observers.append(lambda prompts, answers, _: rollouts.append((prompts, answers)))
    return trainer, rollouts


def shaped_by(method, path):
    pairs = load_pairs(tiny.pairs(300, seed=1))
    return shape(RewardModel.from_pretrained(path), pairs, method=method, alpha=1, max_questions=3)[0]


@pytest.mark.skipif(HAS_PPO, reason="this TRL has PPO")
def test_on_newer_trl_it_gives_the_install_command_and_points_to_grpo():
    with pytest.raises(RobustRLHFError, match=r"pip install 'trl==1\.12.*grpo"):
        _ = robust_rlhf.RobustPPOTrainer


@needs_ppo
@pytest.mark.parametrize("method", ["projection", "leace", "penalty"])
def test_ppos_own_scores_are_the_shaped_rewards_of_an_encoder(tmp_path, biased_path, method):
    shaped_by(method, biased_path).save_pretrained(tmp_path / "shaped")
    trainer, rollouts = trainer_of(tmp_path / "ppo", str(tmp_path / "shaped"))
    trainer.train()
    assert {prompt for prompts, _ in rollouts for prompt in prompts} <= set(TEXTS)
    models = [RewardModel.from_pretrained(path) for path in (tmp_path / "shaped", biased_path)]
    shaped, raw = (np.array([score_answers(model, *step).mean() for step in rollouts]) for model in models)
    assert tiny.logged(trainer, "objective/scores") == pytest.approx(shaped, abs=1e-4)
    assert tiny.logged(trainer, "shaping/raw_reward") == pytest.approx(raw, abs=1e-4)
    assert tiny.logged(trainer, "shaping/difference") == pytest.approx(shaped - raw, abs=1e-4)
    assert np.abs(shaped - raw).max() > 0.01


@needs_ppo
def test_a_stock_reward_model_with_a_permuted_vocabulary_reads_text_and_not_ids(tmp_path):
    path = tiny.saved(tmp_path / "rm", tiny.classifier(), tiny.tokenizer(permuted=True, template=None))
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    data = Dataset.from_dict({"input_ids": tiny.tokenizer()(TEXTS)["input_ids"]})
    trainer, rollouts = trainer_of(
        tmp_path, stock, data=data, extra={"value_model": tiny.classifier(), "eval_dataset": data}
    )
    trainer.train()
    own, misread = (RewardModel(stock, tiny.tokenizer(permuted=permuted, template=None)) for permuted in (True, False))
    assert tiny.logged(trainer, "objective/scores") == pytest.approx(
        [score_answers(own, *step).mean() for step in rollouts], abs=1e-4
    )
    assert tiny.logged(trainer, "objective/scores")[0] != pytest.approx(
        score_answers(misread, *rollouts[0]).mean(), abs=1e-3
    )


@needs_ppo
def test_missing_eos_and_overlong_rollouts_are_logged_and_the_penalty_works_when_pad_is_eos(tmp_path, biased_path):
    reward = RewardModel.from_pretrained(biased_path, max_length=16)
    trainer, _ = trainer_of(
        tmp_path, reward, tiny.tokenizer(pad_token="</s>"), missing_eos_penalty=10.0, response_length=6
    )
    trainer.train()
    missing, shaped = (np.array(tiny.logged(trainer, f"shaping/{name}")) for name in ("missing_eos", "shaped_reward"))
    assert 0 < missing.mean() < 1
    assert 0 < np.mean(tiny.logged(trainer, "shaping/overlong")) < 1
    assert tiny.logged(trainer, "objective/scores") == pytest.approx(shaped - 10 * missing, abs=1e-4)
    trainer.save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).pad_token == "</s>"


@needs_ppo
@pytest.mark.parametrize("method", ["leace", "penalty"])
def test_a_refit_takes_length_out_of_the_rollouts_and_keeps_their_mean_and_spread(tmp_path, biased_path, method):
    options = {
        "refit_steps": 4,
        "refit_method": method,
        "refit_features": ["length"],
        "per_device_train_batch_size": 32,
    }
    trainer, rollouts = trainer_of(tmp_path, biased_path, total_episodes=128, **options)
    stale = trainer.reward
    trainer.train()
    texts = TextStates.of_completions(stale, *([item for step in rollouts for item in step[part]] for part in (0, 1)))
    before, after, length = texts.rewards(stale), texts.rewards(trainer.reward), texts.features(["length"])["length"]
    assert abs(np.corrcoef(after, length)[0, 1]) < 0.01 < 0.2 < abs(np.corrcoef(before, length)[0, 1])
    assert (after.mean(), after.std()) == pytest.approx((before.mean(), before.std()), abs=1e-3)


@needs_ppo
def test_lora_trains_with_chat_prompts_under_watch(tmp_path, classifier_path):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    extra = {
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM"),
        "callbacks": [DriftCallback(num_prompts=8, pushback_questions=4)],
    }
    trainer, rollouts = trainer_of(
        tmp_path, classifier_path, data=Dataset.from_dict({"prompt": chats}), extra=extra, learning_rate=0.01
    )
    trainer.train()
    assert all(prompt in chats for prompt in rollouts[0][0])
    assert tiny.logged(trainer, "drift/kl")[0] == 0 < tiny.logged(trainer, "drift/kl")[-1]
    assert all(
        "lora" in name or "score" in name for name, weight in trainer.model.named_parameters() if weight.requires_grad
    )


@needs_ppo
def test_an_alarm_stops_ppo(tmp_path, biased_path):
    options = {"total_episodes": 32 * 40, "per_device_train_batch_size": 32, "learning_rate": 0.01, "kl_coef": 0.0}
    trainer, _ = trainer_of(tmp_path, biased_path, missing_eos_penalty=20.0, **options)
    watch = DriftCallback(every_steps=4, stop_on_alarm=True, pushback_questions=0).attach(trainer)
    trainer.train()
    assert trainer.state.global_step == watch.alarms[0].step < 40
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best").generation_config.eos_token_id == 2
    assert (tmp_path / "drift.json").exists()
