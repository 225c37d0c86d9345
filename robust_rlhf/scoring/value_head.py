"""A language model with a value head, as TRL, LLaMA-Factory and OpenRLHF save one, read as a sequence classifier."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.adapters import optional_file

_PREFIXES = ("v_head.summary", "value_head", "v_head")


def attach_value_head(model: PreTrainedModel, name: str, revision: str | None, unread: Collection[str]) -> set[str]:
    """Make the checkpoint's value head, if it has one, the `score` layer of `model`. Returns the keys that it used.

    `unread` are the checkpoint's keys for which `model` had no module.
    """
    prefixes = list(filter(None, (getattr(model.config, "value_head_prefix", None), *_PREFIXES)))
    prefixes = [prefix for prefix in prefixes if prefix != "score"]
    weights = read_weights(name, revision, {f"{p}.{part}" for p in prefixes for part in ("weight", "bias")})
    prefix = next((prefix for prefix in prefixes if f"{prefix}.weight" in weights), None)
    if prefix is None:
        if any(f"{prefix}.weight" in unread for prefix in prefixes) or optional_file(name, "value_head.bin", revision):
            raise ModelError(f"The value head of {name} is in a pickle, which we do not load. Save it as safetensors.")
        return set()
    weight, layer = weights[f"{prefix}.weight"], getattr(model, "score", None)
    if not isinstance(layer, nn.Linear) or weight.shape != (1, layer.in_features):
        raise ModelError(
            f"The value head of {name}, {prefix} with shape {list(weight.shape)}, does not fit {type(model).__name__}. "
            "We read one linear output on a decoder's last state. Wrap any other in a reward function."
        )
    layer.weight, layer.out_features = nn.Parameter(weight.to(layer.weight)), 1
    _set_bias(layer, weights.get(f"{prefix}.bias"))
    model.num_labels = model.config.num_labels = 1
    pool_last_token(model)
    return {key for key in weights if key.startswith(f"{prefix}.")}


def pool_last_token(model: PreTrainedModel) -> None:
    """A value head reads the last token. With a pad id that is also EOS, a classifier would read the one before it."""
    model.config.get_text_config().pad_token_id = None


def restore_score_bias(model: PreTrainedModel, name: str, revision: str | None, variant: str | None) -> None:
    """A value head that we saved again is a `score` layer with a bias, for which `transformers` has no place."""
    _set_bias(model.score, read_weights(name, revision, {"score.bias"}, variant).get("score.bias"))


def read_weights(
    name: str, revision: str | None, keys: Collection[str], variant: str | None = None
) -> dict[str, Tensor]:
    """Those of `keys` that the checkpoint's safetensors files hold."""
    found: dict[str, Tensor] = {}
    for path in _files(name, revision, keys, f".{variant}" if variant else ""):
        with safe_open(path, "pt") as file:
            for stored in list(file.keys()):
                if (key := stored.removeprefix("base_model.model.")) in keys:
                    found.setdefault(key, file.get_tensor(stored).clone())
    return found


def _files(name: str, revision: str | None, keys: Collection[str], variant: str) -> Iterator[str]:
    index = optional_file(name, f"model.safetensors.index{variant}.json", revision)
    shard_of = json.loads(Path(index).read_bytes())["weight_map"] if index else {}
    shards = sorted({shard_of[key] for key in keys if key in shard_of})
    for file in ("value_head.safetensors", "adapter_model.safetensors", f"model{variant}.safetensors", *shards):
        if path := optional_file(name, file, revision):
            yield path


def _set_bias(layer: nn.Linear, bias: Tensor | None) -> None:
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.to(layer.weight)))
