import logging
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from robust_rlhf import RewardModel, RobustRLHFError
from robust_rlhf.scoring import states
from robust_rlhf.scoring.attention import BatchPlan, VarlenAttention, is_exact
from robust_rlhf.scoring.batching import DECODERS, ENCODERS, is_encoder, pad, prefix_groups
from robust_rlhf.scoring.decoding import continue_rows
from robust_rlhf.scoring.packing import Packing, packing_for, say_once, why_packing_unsupported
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


def recent(kind, **options):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny.recent_config(kind, num_labels=1, **options))
    model.config.get_text_config().pad_token_id = 0
    return model.eval()


def plain_varlen(query, key, value, query_ends, key_ends, max_q, max_k, *, scale, window_size, enable_gqa, shift=0):
    """What torch documents of its kernel, row by row: the mask is aligned to the lower right."""
    plain_varlen.calls.append((len(query), key.shape[1]))
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (max_q, max_k) == (query_ends.diff().max(), key_ends.diff().max())
    rows, (left, right) = [], window_size
    for q, k, v in zip(
        query.split(query_ends.diff().tolist()), *(x.split(key_ends.diff().tolist()) for x in (key, value)), strict=True
    ):
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k)) + shift
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
        rows.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(rows)


@pytest.fixture
def kernel(monkeypatch):
    """torch's kernel needs a GPU. The calls of the plain one are listed as (queries, key heads)."""
    is_exact.cache_clear()
    plain_varlen.calls = []
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", plain_varlen)
    yield plain_varlen.calls
    is_exact.cache_clear()


def results(model, inputs):
    """The logits, and the gradient of a loss that weighs each row differently."""
    model.zero_grad()
    logits = model(**inputs, use_cache=False).logits
    logits = logits if logits.ndim == 2 else logits[inputs["attention_mask"].bool()][:, :1]
    return logits, (logits[:, 0] * torch.linspace(-1, 2, len(logits))).sum()


def assert_same_as_padded(model, rows, **options):
    inputs, found = pad(rows, 0, CPU), []
    packing = Packing(inputs, decoder=not is_encoder(model), **options)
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
    assert why_packing_unsupported(model, 32) is None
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


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("llama", {"attn_implementation": "eager"}),
        ("bert", {"attn_implementation": "eager"}),
        ("gemma2", {"sliding_window": 4, "num_key_value_heads": 1, "head_dim": 16, "attn_logit_softcapping": 0.1}),
        ("gemma3", {}),
        ("gpt_oss", {}),
        ("olmo3", {}),
        ("arcee", {"num_key_value_heads": 1}),
    ],
)
def test_windows_soft_caps_sinks_and_unlisted_families_pass_the_trial_and_are_exact(kind, options):
    model = recent(kind, **options)
    assert why_packing_unsupported(model, 32) is None
    for by_row in (True, False):
        assert assert_same_as_padded(model, ROWS, by_row=by_row).attention.calls


def test_a_layer_that_mixes_tokens_outside_attention_fails_the_trial():
    model = small("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))
    assert "texts meet outside attention" in why_packing_unsupported(model)


def test_a_window_that_is_only_in_the_mask_limits_the_width():
    model = small("qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=0)
    for layer in model.model.layers:
        layer.self_attn.sliding_window = None
    assert why_packing_unsupported(model, 20) is None
    assert "sliding window of 20" in why_packing_unsupported(model, 21)


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("mistral", {"sliding_window": 4}), ("bert", {})])
def test_one_variable_length_call_a_layer_gives_the_padded_logits_and_gradients(kernel, kind, options):
    model = small(kind, **options)
    # The check on first use then falls inside a checkpointed layer.
    model.activation_checkpointing_enable({"use_reentrant": False})
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert_same_as_padded(model, ROWS, by_row=False)
    kernel.clear()
    packing = assert_same_as_padded(model.eval(), ROWS, by_row=False)
    assert kernel == [(packing.size, 2 if kind == "bert" else 1)] * 2


def test_a_wrong_kernel_is_found_on_first_use_and_not_used(kernel, monkeypatch, caplog):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", partial(plain_varlen, shift=1))
    packing = assert_same_as_padded(small("llama"), ROWS, by_row=False)
    assert caplog.text.count("variable-length kernel is off by") == 1
    assert packing.size not in [queries for queries, _ in kernel]


def test_torchs_own_kernel_takes_our_arguments():
    layout, meta = BatchPlan(pad(ROWS, 0, CPU)).layout(True), torch.device("meta")
    query, key = (torch.empty(len(layout.sources), heads, 16, device=meta, dtype=torch.bfloat16) for heads in (4, 2))
    assert VarlenAttention(layout, True, meta)(query, key, key, 0.25, 8).shape == query.shape


def test_a_plan_is_used_only_while_its_batch_is_unchanged():
    batch = pad(ROWS, 0, CPU)
    (plan := BatchPlan(batch)).stand_for(batch)
    assert BatchPlan.of(dict(batch)) is plan
    assert BatchPlan.of(batch | {"attention_mask": batch["attention_mask"].clone()}) is not plan
    batch["input_ids"][0, 0] = 99
    assert BatchPlan.of(batch) is not plan


def test_scoring_halves_a_batch_that_does_not_fit_and_tries_no_larger_one_again():
    model, tried = small("llama"), []
    rows = [[*range(start, start + 10)] for start in range(10, 42)]
    reward = RewardModel(model, tiny.tokenizer(), skip_padding=False)
    expected = reward.states_of_ids(rows)

    def small_device(module, inputs):
        tried.append(inputs[0].numel())
        if inputs[0].numel() > 40:
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(small_device)
    torch.testing.assert_close(reward.states_of_ids(rows), expected, atol=1e-5, rtol=1e-4)
    assert tried == [160, 80, *[40] * 8]
    with pytest.raises(RobustRLHFError, match="One text of 50 tokens"):
        reward.states_of_ids([[5] * 50])


def test_a_gpu_gets_few_large_batches_of_short_texts():
    rows = [[7] * (10 + number) for number in range(256)]
    on_cpu, on_gpu = (
        states._batches(rows, 16, states._batch_tokens(torch.device(kind), 16), False) for kind in ("cpu", "cuda")
    )
    assert len(on_gpu) <= 7 < 16 <= len(on_cpu)
    assert sorted(row for batch in on_gpu for row in batch) == list(range(256))
    assert max(len(batch) * max(len(rows[row]) for row in batch) for batch in on_gpu) <= 16 * 512


def test_rows_with_little_to_save_are_left_as_they_are():
    rows = [[3, *range(10, 60)], [3, *range(70, 117)]]
    assert assert_same_as_padded(small("llama"), rows).size == 2 * 51


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("qwen3_5_text", {}, "linear_attention layers"),
        ("modernbert", {}, "in a trial, packing changed"),
        ("deberta-v2", {}, "trial of this deberta-v2 model failed"),
        ("stablelm", {"num_key_value_heads": 1}, "do not hand a pack on"),
    ],
)
def test_what_cannot_be_packed_is_scored_exactly_and_said_once(kind, options, reason, caplog):
    say_once.cache_clear()
    caplog.set_level(logging.INFO, "robust_rlhf")
    model = recent(kind, **options)
    reward = RewardModel(model, tiny.tokenizer())
    alone = torch.cat([model(torch.tensor([row])).logits[0] for row in ROWS]).detach()
    for _ in range(2):
        torch.testing.assert_close(reward.head(reward.states_of_ids(ROWS)), alone, atol=1e-5, rtol=1e-4)
    assert caplog.text.count(reason) == 1


def test_a_batch_padded_on_the_left_is_not_packed():
    assert packing_for(small("llama"), pad(ROWS, 0, CPU, side="left")) is None


def test_attention_that_ignores_the_packing_is_an_error():
    model, inputs = small("llama"), pad(ROWS, 0, CPU)
    packing = packing_for(model, inputs)
    for layer in model.model.layers:
        layer.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(RobustRLHFError, match="skip_padding"), packing.applied(model):
        model(**inputs)


def test_scoring_reads_each_prompt_once():
    model, read = small("llama"), []
    assert why_packing_unsupported(model) is None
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
