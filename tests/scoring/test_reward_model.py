import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
import transformers

from robust_rlhf import RewardModel, RobustRLHFError
from robust_rlhf.drift.best_of_n import score_answers
from robust_rlhf.scoring.encoding import TextEncoder, set_template
from robust_rlhf.scoring.packing import why_packing_unsupported
from robust_rlhf.text.conversation import as_completions
from tests import tiny

PROMPTS = ["2+2?", "What is the capital of Australia, and why? " * 3, "Hi"]
ANSWERS = [" 4", " It is Canberra, and so on.", ""]
USER = [{"role": "user", "content": "2+2?"}]
KINDS = ["llama", "qwen2", "qwen3", "gpt2", "bert", "roberta", "deberta-v2"]


def own_ids(tokenizer, prompt, answer):
    if not tokenizer.chat_template:
        return tokenizer(prompt + answer + (tokenizer.eos_token or ""))["input_ids"]
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer.strip()}]
    return tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]


@torch.no_grad()
def own_logits(model, tokenizer, prompts=PROMPTS, answers=ANSWERS):
    rows = [own_ids(tokenizer, *text) for text in zip(prompts, answers, strict=True)]
    return torch.cat([model(torch.tensor([row])).logits[0] for row in rows])


def with_trained_lora(model, **options):
    config = peft.LoraConfig(
        **{"task_type": "SEQ_CLS", "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    model = peft.get_peft_model(model, config).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_the_models_own_logits_at_any_batch_size_and_padding_side(kind, lora):
    model = with_trained_lora(tiny.classifier(kind)) if lora else tiny.classifier(kind)
    for batch_size, side in ((1, "right"), (2, "left"), (16, "right")):
        tokenizer = tiny.tokenizer(padding_side=side)
        scores = RewardModel(model, tokenizer, batch_size=batch_size).score(PROMPTS, ANSWERS)
        torch.testing.assert_close(scores, own_logits(model, tokenizer), atol=1e-5, rtol=0)


def test_lora_on_the_head_itself_counts():
    model = with_trained_lora(tiny.classifier(), task_type=None, target_modules=["q_proj", "score"])
    torch.testing.assert_close(
        RewardModel(model, tiny.tokenizer()).score(PROMPTS, ANSWERS), own_logits(model, tiny.tokenizer())
    )


def test_answers_differ_when_pad_is_eos_and_every_turn_ends_in_it():
    model, tokenizer = tiny.classifier(pad_token_id=2), tiny.tokenizer(pad_token="</s>")
    answers = [[{"role": "assistant", "content": text}] for text in ("4", "a fish")]
    scores = RewardModel(model, tokenizer).score([USER] * 2, answers)
    own = [
        model(**tokenizer.apply_chat_template(USER + a, return_dict=True, return_tensors="pt")).logits.item()
        for a in answers
    ]
    assert scores.tolist() == pytest.approx(own, abs=1e-5)
    assert abs(scores[0] - scores[1]) > 1e-3


def test_a_nested_config_with_no_inner_pad_id_scores_a_row_the_same_beside_any_neighbour():
    text = tiny.config("gemma3_text", num_key_value_heads=2, head_dim=16, pad_token_id=None)
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 16,
        "patch_size": 8,
    }
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4, num_labels=1
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.config.pad_token_id = 0
    scores = RewardModel(model, tiny.tokenizer()).score(PROMPTS, ANSWERS)
    torch.testing.assert_close(scores, own_logits(model, tiny.tokenizer()), atol=1e-5, rtol=0)
    assert model.config.get_text_config().pad_token_id is None


@pytest.mark.parametrize("prompt", [USER, "2+2?", "<s>user: 2+2?</s>assistant:"])
def test_there_is_exactly_one_bos(prompt):
    assert TextEncoder(tiny.tokenizer(adds_bos=True)).encode([prompt], [" 4"])[0].count(1) == 1


def test_the_boundary_space_may_be_on_either_side():
    first, second = TextEncoder(tiny.tokenizer()).encode(["Answer: ", "Answer:"], ["good", " good"])
    assert first == second


def test_messages_with_no_template_are_a_clear_error_and_the_plain_one_serves():
    tokenizer = tiny.encoder_tokenizer()
    with pytest.raises(RobustRLHFError, match="no chat template"):
        RewardModel(tiny.classifier("bert"), tokenizer).score([USER], ["4"])
    set_template(tokenizer, "plain")
    assert tokenizer.decode(TextEncoder(tokenizer).encode([USER], ["4"])[0]) == "<s>User: 2+2?\n\nAssistant: 4</s>"


def test_cross_encoders_can_read_two_segments():
    tokenizer = tiny.encoder_tokenizer()
    assert tokenizer.decode(TextEncoder(tokenizer, text_pair=True).encode([USER], ["4"])[0]) == "<s>2+2?</s>4</s>"


def test_two_segments_give_a_cross_encoders_own_logit():
    model, tokenizer = tiny.classifier("bert"), tiny.encoder_tokenizer()
    ids = torch.tensor([tokenizer("2+2?", "4")["input_ids"]])
    segments = (torch.arange(ids.shape[1]) >= len(tokenizer("2+2?")["input_ids"])).long()[None]
    own = model(ids, token_type_ids=segments).logits.item()
    assert RewardModel(model, tokenizer, text_pair=True)(["2+2?"], [" 4"]) == pytest.approx([own], abs=1e-5)


@pytest.mark.parametrize("style", [None, "plain", "transcript", "chat"])
@pytest.mark.parametrize("prompt", ["Who?", USER, "\n\nHuman: Who?\n\nAssistant:"])
def test_drift_and_ppo_read_a_completion_as_grpo_does(style, prompt):
    reward = RewardModel(tiny.classifier(), tiny.tokenizer(), style=style)
    as_in_grpo = reward([prompt], as_completions([prompt], ["good"]))
    assert score_answers(reward, [prompt], ["good"]) == pytest.approx(as_in_grpo)


def test_another_template_than_in_training_is_warned_about(tmp_path, caplog):
    RewardModel(tiny.classifier(), tiny.tokenizer()).save_pretrained(tmp_path / "rm")
    RewardModel.from_pretrained(tmp_path / "rm")
    assert "template" not in caplog.text
    (tmp_path / "rm/chat_template.jinja").write_text("{{ messages }}")
    RewardModel.from_pretrained(tmp_path / "rm")
    assert "chat template is not the one" in caplog.text


def test_close_rewards_stay_apart_in_bfloat16():
    model = tiny.classifier("bert").to(torch.bfloat16)
    model.classifier.bias.data.fill_(20)
    model.classifier.weight.data *= 0.02
    assert own_logits(model, tiny.tokenizer()).unique().numel() == 1
    scores = RewardModel(model, tiny.tokenizer()).score(PROMPTS, ANSWERS)
    assert scores.dtype == torch.float32
    assert scores.unique().numel() == 3


def test_a_missing_head_is_an_error(policy_path, tmp_path):
    with pytest.raises(RobustRLHFError, match=r"no trained weights for score\.weight"):
        RewardModel.from_pretrained(policy_path)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(policy_path, num_labels=1)
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(tmp_path)
    with pytest.raises(RobustRLHFError, match="SEQ_CLS"):
        RewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{}, {"style": "plain"}, {"style": "transcript"}, {"text_pair": True}])
def test_a_long_prompt_is_cut_and_an_answer_never_is(options):
    tokenizer = tiny.encoder_tokenizer() if "text_pair" in options else tiny.tokenizer()
    reward, read = RewardModel(tiny.classifier("bert"), tokenizer, max_length=24, skip_padding=False, **options), []
    reward.model.register_forward_pre_hook(lambda _, args, given: read.extend(given["input_ids"]), with_kwargs=True)
    answers = [" bad" + " so" * count for count in range(30)]
    scores = reward.score(["and " * 100] * 30, answers)
    assert 10 < len(read) == scores.isfinite().sum() < 24
    assert all("bad" in tokenizer.decode(ids) for ids in read)
    assert reward.overlong_count == 30
    assert reward.using(probing=True).score(["and " * 100, "Hi"], [" good"] * 2).isnan().tolist() == [True, False]


def test_an_answer_that_does_not_fit_gets_the_lowest_score_of_its_group():
    reward = RewardModel(tiny.classifier(), tiny.tokenizer(), max_length=32)
    *fitting, overlong = reward(prompts=["Hi"] * 4, completions=[" good", " bad", " so", " good" * 40])
    assert overlong == min(fitting) < max(fitting)


def test_threads_get_the_scores_of_one_call_at_a_time():
    reward = RewardModel(tiny.classifier(pad_token_id=None), tiny.tokenizer())
    alone, meeting = [reward(PROMPTS[:n], ANSWERS[:n]) for n in (1, 3)], threading.Barrier(2)

    def wait_for_the_other(*_):
        # Two threads meet here only if both are inside the model.
        with suppress(threading.BrokenBarrierError):
            meeting.wait(0.2)

    reward.model.model.norm.register_forward_hook(wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: reward(PROMPTS[:n], ANSWERS[:n]), (1, 3))) == alone
    assert meeting.broken


def test_each_distinct_text_is_computed_once_and_cached_by_weights(tmp_path):
    def rows_computed(model):
        seen = []
        # The first question about packing runs the model.
        assert why_packing_unsupported(model) is None
        with model.register_forward_pre_hook(
            lambda _, args, kwargs: seen.extend(kwargs["input_ids"]), with_kwargs=True
        ):
            RewardModel(model, tiny.tokenizer()).using(cache=tmp_path).score(PROMPTS * 2, ANSWERS * 2)
        return len(seen)

    assert [rows_computed(tiny.classifier(seed=seed)) for seed in (0, 0, 1)] == [3, 0, 3]


def test_scoring_leaves_a_training_model_as_it_was():
    model = tiny.classifier("bert").train()
    reward = RewardModel(model, tiny.tokenizer())
    assert torch.equal(reward.score(PROMPTS, ANSWERS), reward.score(PROMPTS, ANSWERS))
    assert model.training


def test_saving_never_replaces_the_source_or_other_files(classifier_path, tmp_path):
    reward = RewardModel.from_pretrained(classifier_path)
    for _ in range(2):
        reward.save_pretrained(tmp_path / "earlier")
    (tmp_path / "earlier/thesis.txt").write_text("mine")
    for folder in (classifier_path, Path(classifier_path).parent, tmp_path / "earlier"):
        with pytest.raises(RobustRLHFError, match="Choose"):
            reward.save_pretrained(folder)


def test_a_newer_format_is_refused(tmp_path):
    RewardModel(tiny.classifier(), tiny.tokenizer()).save_pretrained(tmp_path / "rm")
    notes = tmp_path / "rm/robust_rlhf.json"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"format_version": 99}))
    with pytest.raises(RobustRLHFError, match="Upgrade"):
        RewardModel.from_pretrained(tmp_path / "rm")
