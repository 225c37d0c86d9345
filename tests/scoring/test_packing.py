import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from robust_rlhf import RewardModel, RobustRLHFError
from robust_rlhf.scoring.batching import pad, prefix_groups
from robust_rlhf.scoring.decoding import continue_rows
from robust_rlhf.scoring.packing import DECODERS, ENCODERS, Packing, obstacle, say_once
from tests import tiny

PROMPT = list(range(10, 22))
ROWS = [[*PROMPT, 30, 31], [5, 6, 7], [*PROMPT, 30, 40, 41, 2], PROMPT, [5, *range(50, 70)], [5, 6, 7], [9]]
CPU = torch.device("cpu")


def small(kind, **options):
    sizes = {"num_key_value_heads": 1} if kind not in {"gpt2", "gpt_neox", *ENCODERS} else {}
    sizes |= {"head_dim": 16} if kind in ("gemma", "gemma3_text", "glm4", "qwen3_moe") else {}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} if kind == "qwen3_moe" else {}
    if kind in ("cohere", "granite"):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(tiny.config(kind, **sizes | options)).eval()
    return tiny.classifier(kind, **sizes | options)


def results(model, inputs):
    """The logits, and the gradient of a loss that weighs each row differently."""
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits
    logits = logits if logits.ndim == 2 else logits[inputs["attention_mask"].bool()][:, :1]
    return logits, (logits[:, 0] * torch.linspace(-1, 2, len(logits))).sum()


def assert_same_as_padded(model, rows, **options):
    inputs, found = pad(rows, 0, CPU), []
    packing = Packing(**inputs, decoder=model.config.model_type in DECODERS, **options)
    for models in ([], [model]):
        with packing.applied(*models):
            logits, loss = results(model, inputs)
        loss.backward()
        found.append((logits, [weight.grad for weight in model.parameters() if weight.grad is not None]))
    assert found[0][1]
    torch.testing.assert_close(*found, atol=3e-5, rtol=1e-3)
    return packing


@pytest.mark.parametrize("kind", sorted(DECODERS | ENCODERS))
def test_every_listed_architecture_gives_the_padded_logits_and_gradients(kind):
    model = small(kind)
    assert obstacle(model, 32) is None
    for by_row in (True, False):
        packing = assert_same_as_padded(model, ROWS, by_row=by_row)
    distinct = {tuple(row[:end]) for row in ROWS for end in range(1, len(row) + 1)}
    assert packing.size == (len(distinct) if kind in DECODERS else sum(map(len, ROWS)))


@given(st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=9), min_size=1, max_size=7), st.booleans())
def test_any_tree_of_rows_is_exact(rows, by_row):
    assert_same_as_padded(small("llama", num_hidden_layers=1), rows, by_row=by_row)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_adapter_under_activation_checkpointing_is_exact(kind, reentrant):
    model = small(kind)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    config = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    model = get_peft_model(model, config).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert_same_as_padded(model, ROWS)


def test_rows_with_little_to_save_are_left_as_they_are():
    rows = [[3, *range(10, 60)], [3, *range(70, 117)]]
    assert assert_same_as_padded(small("llama"), rows).size == 2 * 51


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("mistral", {"sliding_window": 4}, "sliding window"),
        ("llama", {"attn_implementation": "eager"}, "back end is eager"),
        ("deberta-v2", {}, "deberta-v2 models"),
    ],
)
def test_what_cannot_be_packed_is_scored_exactly_and_said_once(kind, options, reason, caplog):
    say_once.cache_clear()
    caplog.set_level(logging.INFO, "robust_rlhf")
    model = tiny.classifier(kind, **options | ({"num_key_value_heads": 1} if kind == "mistral" else {}))
    reward = RewardModel(model, tiny.tokenizer())
    alone = torch.cat([model(torch.tensor([row])).logits[0] for row in ROWS]).detach()
    for _ in range(2):
        torch.testing.assert_close(reward.head(reward.states_of_ids(ROWS)), alone, atol=1e-5, rtol=1e-4)
    assert caplog.text.count(reason) == 1


def test_a_batch_padded_on_the_left_is_not_packed():
    assert Packing.of(small("llama"), **pad(ROWS, 0, CPU, side="left")) is None


def test_attention_that_ignores_the_packing_is_an_error():
    model, inputs = small("llama"), pad(ROWS, 0, CPU)
    packing = Packing.of(model, **inputs)
    model.set_attn_implementation("eager")
    with pytest.raises(RobustRLHFError, match="skip_padding"), packing.applied(model):
        model(**inputs)


def test_scoring_reads_each_prompt_once():
    model, read = small("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))
    rows = [[*range(start, start + 40), answer, 2] for answer in range(300, 306) for start in (10, 60, 110)]
    packed = RewardModel(model, tiny.tokenizer(), batch_size=8).states_of_ids(rows)
    assert sum(read) == 3 * (40 + 6 * 2)
    plain = RewardModel(model, tiny.tokenizer(), skip_padding=False).states_of_ids(rows)
    torch.testing.assert_close(packed, plain, atol=1e-5, rtol=1e-4)


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=30), st.integers(1, 6))
def test_groups_hold_every_row_once(rows, limit):
    groups = prefix_groups(rows, limit)
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    assert all(0 < len(group) <= limit for group in groups)


@pytest.mark.parametrize("kind", sorted(DECODERS))
@torch.no_grad()
def test_cold_sampling_is_the_greedy_continuation_of_each_row_alone(kind):
    model = AutoModelForCausalLM.from_config(small(kind).config).eval()
    rows, alone = [PROMPT, [5, 6, 7], PROMPT, [9]], []
    for row in rows:
        ids = list(row)
        for _ in range(4):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        alone.append(ids[len(row) :])
    stop = alone[1][1]
    expected = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in alone]
    assert continue_rows(model, rows, range(4), stops=[stop], limit=4, temperature=1e-6) == expected


@torch.no_grad()
def test_sampling_follows_the_models_probabilities_whatever_the_batch():
    model, options = tiny.policy(), {"stops": [2], "temperature": 0.7}
    drawn = torch.tensor(continue_rows(model, [PROMPT] * 4000, range(4000), limit=1, **options))
    chances = (model(torch.tensor([PROMPT])).logits[0, -1] / 0.7).softmax(-1)
    assert (torch.bincount(drawn[:, 0], minlength=len(chances)) / 4000 - chances).abs().max() < 0.025
    together = continue_rows(model, ROWS, range(len(ROWS)), limit=9, **options)
    assert together == [continue_rows(model, [row], [seed], limit=9, **options)[0] for seed, row in enumerate(ROWS)]
