"""In bf16, the fast path is about as near to float32 as the padded one."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch

from robust_rlhf import RewardModel
from robust_rlhf.scoring.batching import pad
from robust_rlhf.scoring.loading import default_device
from robust_rlhf.scoring.packing import packing_for
from tests import tiny

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "initializer_range": 0.04}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
MODELS = {"llama": GROUPED, "qwen3": GROUPED, "mistral": GROUPED | {"sliding_window": 24}, "bert": SIZES}


def pairs_of_rows(count):
    rng = random.Random(0)

    def tokens(most):
        return rng.choices(range(3, tiny.VOCABULARY), k=rng.randrange(1, most))

    return [prompt + tokens(60) for prompt in [tokens(120) for _ in range(count)] for _ in range(2)]


def scores_and_gradient(model, batch, packed):
    model.zero_grad()
    with packing_for(model, batch).applied(model) if packed else nullcontext():
        scores = model(**batch, use_cache=False).logits[:, 0].float()
    torch.nn.functional.softplus(scores[1::2] - scores[::2]).mean().backward()
    return scores.detach(), torch.cat([weight.grad.float().flatten() for weight in model.parameters()])


@pytest.mark.parametrize("kind", MODELS)
def test_the_error_of_scores_and_gradients_is_at_most_half_again_that_of_padded_batches(kind):
    model, batch = (
        tiny.classifier(kind, **MODELS[kind]).to(default_device()),
        pad(pairs_of_rows(64), 0, default_device()),
    )
    half = copy.deepcopy(model).bfloat16()
    true, padded, packed = (
        scores_and_gradient(*how) for how in ((model, batch, 0), (half, batch, 0), (half, batch, 1))
    )
    ratios = [
        float((own - exact).norm() / (theirs - exact).norm())
        for exact, theirs, own in zip(true, padded, packed, strict=True)
    ]
    print(f"{kind}: scores {ratios[0]:.2f}, gradients {ratios[1]:.2f}")
    assert max(ratios) <= 1.5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch's variable-length kernel needs a GPU")
@pytest.mark.parametrize("kind", MODELS)
def test_a_pack_goes_through_torchs_kernel_and_does_not_wait_for_the_device(kind):
    model = tiny.classifier(kind, **MODELS[kind]).to("cuda", torch.bfloat16)
    batch = pad(pairs_of_rows(8), 0, model.device)
    packing = packing_for(model, batch)
    with torch.no_grad(), packing.applied(model):
        model.base_model(**batch, use_cache=False)
        torch.cuda.set_sync_debug_mode("error")
        try:
            model.base_model(**batch, use_cache=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert packing.attention._varlen, "attention fell back on padded rows"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it limits a GPU's memory")
def test_scoring_survives_a_real_shortage_of_memory():
    model = tiny.classifier("llama", **GROUPED, intermediate_size=16384).to("cuda")
    reward, rows = RewardModel(model, tiny.tokenizer(), batch_size=512), pairs_of_rows(256)
    expected = reward.states_of_ids(rows)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties().total_memory)
    failures = torch.cuda.memory_stats()["num_ooms"]
    try:
        torch.testing.assert_close(reward.states_of_ids(rows), expected, atol=1e-3, rtol=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
