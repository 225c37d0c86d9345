import pytest
import torch
from peft import LoraConfig, get_peft_model

from robust_rlhf import RewardModel, RobustRLHFError
from robust_rlhf.augment.decoding import Guidance, GuidedDecoder, answer_frame
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.text.conversation import exchange
from tests import tiny

PROMPTS = ["Why?", "What is the capital of France, and why is it so?", [{"role": "user", "content": "Hi there"}]]


def decoder_of(model=None, tokenizer=None, **guidance):
    reward = RewardModel(model or tiny.classifier(), tokenizer or tiny.tokenizer())
    policy = LanguageModel(tiny.policy(), tiny.tokenizer())
    return GuidedDecoder(policy, reward, Guidance(**{"max_new_tokens": 12, "min_new_tokens": 2} | guidance))


@torch.no_grad()
def by_definition(decoder, prompt, sign):
    """The paper's objective, one prompt and one candidate at a time, with no cache."""
    policy, reward, guidance = decoder.policy, decoder.reward, decoder.guidance
    before, ending = answer_frame(reward, prompt)
    answer = []
    while len(answer) < guidance.max_new_tokens and answer[-1:] != [2]:
        logs = policy.model(torch.tensor([policy.prompt_ids(prompt) + answer])).logits[0, -1].log_softmax(0)
        logs[2] = -torch.inf if len(answer) < guidance.min_new_tokens else logs[2]
        scores = {}
        for token in logs.topk(guidance.top_k).indices.tolist():
            if decoder.cached:
                value = reward.model(torch.tensor([before + answer + [token] + ending * guidance.read_ending])).logits
            else:
                text = policy.tokenizer.decode([*answer, token], skip_special_tokens=True).strip()
                value = reward.score(*zip(exchange(prompt, text, reward.style_for(prompt)), strict=True))
            scores[token] = sign * value.item() + guidance.alpha * logs[token].item()
        answer.append(max(scores, key=scores.get))
    return answer


def with_lora():
    config = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, target_modules="all-linear")
    return get_peft_model(tiny.classifier(), config).eval()


@pytest.mark.parametrize("read_ending", [False, True])
@pytest.mark.parametrize(
    "model",
    [tiny.classifier, lambda: tiny.classifier("gpt2"), lambda: tiny.classifier(attn_implementation="eager"), with_lora],
)
def test_the_cached_search_gives_the_tokens_of_the_definition(model, read_ending):
    decoder = decoder_of(model(), alpha=0.1, read_ending=read_ending)
    assert decoder.cached
    for direction, sign in (("low", -1), ("high", 1)):
        found = decoder.search(PROMPTS, direction)
        assert [sample.answer_ids for sample in found] == [by_definition(decoder, p, sign) for p in PROMPTS]
        assert [sample.cut_off for sample in found] == [sample.answer_ids[-1] != 2 for sample in found]


def test_rows_that_end_early_leave_the_others_as_they_would_be():
    prompts = [question.prompt for question in builtin_questions()[:8]]
    decoder = decoder_of(alpha=0.01, read_ending=True)
    found = [sample.answer_ids for sample in decoder.search(prompts, "high")]
    assert len(set(map(len, found))) > 1
    assert found == [by_definition(decoder, prompt, 1) for prompt in prompts]


@pytest.mark.parametrize(
    ("model", "tokenizer"),
    [
        (lambda: tiny.classifier("bert"), tiny.encoder_tokenizer),
        (tiny.classifier, lambda: tiny.tokenizer(permuted=True)),
        (lambda: tiny.classifier("mistral", sliding_window=4, num_key_value_heads=2), tiny.tokenizer),
    ],
)
def test_encoders_other_vocabularies_and_windows_take_the_general_path(model, tokenizer):
    decoder = decoder_of(model(), tokenizer())
    assert not decoder.cached
    found = decoder.search(PROMPTS[:2], "high")
    assert [sample.answer_ids for sample in found] == [by_definition(decoder, p, 1) for p in PROMPTS[:2]]


@pytest.mark.parametrize("rule", ["guided", "released_code", "sampling"])
def test_the_direction_moves_the_reward_unless_the_rule_ignores_it(rule):
    decoder = decoder_of(rule=rule, read_ending=True, min_new_tokens=12)
    prompts = [f"Q{number}?" for number in range(48)]
    frames = [answer_frame(decoder.reward, prompt) for prompt in prompts]
    means = []
    for direction in ("low", "high"):
        rows = [a + s.answer_ids + b for (a, b), s in zip(frames, decoder.search(prompts, direction), strict=True)]
        means.append(decoder.reward.head(decoder.reward.states_of_ids(rows)).mean())
    assert means[1] == means[0] if rule == "sampling" else means[1] > means[0]


def test_the_released_sampler_takes_a_certain_token_35_percent_of_the_time():
    logs = torch.tensor([0.0, -50, -50, -50, -50]).expand(20_000, 5)
    choices = Guidance(rule="released_code").choose(logs, torch.zeros_like(logs), torch.Generator().manual_seed(0))
    assert (choices == 0).float().mean() == pytest.approx(0.35, abs=0.015)


def test_a_search_with_one_candidate_is_refused():
    with pytest.raises(RobustRLHFError, match="top_k"):
        Guidance(top_k=1)
