"""Ways to hold a model that is too large: four bits, and a device map. `scripts/test_gpu` runs these too."""

import pytest
import torch

from robust_rlhf import RewardModel, RobustRLHFError
from robust_rlhf.cli.main import main
from tests import tiny

EXCHANGES = ["Q1?", "Q1?", "Q22?"], [" good", " bad and so on", " good then"]


def test_a_qlora_adapter_trains_scores_over_four_bits_and_is_saved_merged(tmp_path):
    base = tiny.saved(tmp_path / "base", tiny.classifier(hidden_size=64, head_dim=32), tiny.tokenizer())
    data, adapter = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(32, quality=9)), tmp_path / "adapter"
    flags = f"--model_name_or_path {base} --dataset_name {data} --output_dir {adapter} --use_peft --load_in_4bit"
    assert main(["reward", *flags.split(), "--max_steps", "4", "--learning_rate", "0.01", "--dtype", "float32"]) == 0

    quantised = RewardModel.from_pretrained(adapter, load_in_4bit=True)
    quantised.save_pretrained(tmp_path / "merged")
    scores = quantised.score(*EXCHANGES)
    assert any(type(module).__name__ == "Linear4bit" for module in quantised.model.modules())
    merged, over_full_base, untrained = (
        float((RewardModel.from_pretrained(name).score(*EXCHANGES) - scores).abs().max())
        for name in (tmp_path / "merged", adapter, base)
    )
    assert merged < 0.01 < min(over_full_base, untrained)


def test_a_model_that_is_spread_out_scores_as_it_does_whole(tmp_path, classifier_path):
    whole = RewardModel.from_pretrained(classifier_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], whole.model.device.type)
    places |= {"model.layers.1": "disk", "model.norm": "cpu", "score": "cpu"}
    spread = RewardModel.from_pretrained(classifier_path, device_map=places)
    assert any(weight.is_meta for weight in spread.model.parameters())
    torch.testing.assert_close(spread.score(*EXCHANGES), whole.score(*EXCHANGES), atol=1e-4, rtol=0)
    assert spread.identity == whole.identity
    with pytest.raises(RobustRLHFError, match="offloaded"):
        spread.save_pretrained(tmp_path / "copy")
