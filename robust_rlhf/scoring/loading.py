"""Loading models by name, with any adapter or value head, and refusing weights that would be random."""

import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from peft import PeftConfig, PeftModel
from peft.utils import load_peft_weights
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.scoring.notes import CheckpointNotes
from robust_rlhf.scoring.sharding import never_sharded


class AdapterMismatchError(ModelError):
    """An adapter was trained on a model with other modules."""


def adapter_config(name: str, revision: str | None) -> Any:
    """The config of the adapter in the checkpoint `name`, or None if it holds a whole model."""
    found = optional_file(name, "adapter_config.json", revision)
    return PeftConfig.from_pretrained(name, revision=revision) if found else None


def attach_adapter(base: Any, name: str, config: Any, revision: str | None, used: Collection[str] = ()) -> PeftModel:
    """`base` under the adapter `name`. `used` names weights in its file that the caller has already put in place."""

    def mismatch(fault: str) -> AdapterMismatchError:
        return AdapterMismatchError(
            f"The adapter {name} does not fit {type(base).__name__} from {config.base_model_name_or_path}: {fault}. "
            "Correct base_model_name_or_path in its adapter_config.json, or merge it into the model that it was "
            "trained on and pass the merged checkpoint."
        )

    try:
        with warnings.catch_warnings(record=True) as warned:
            model = PeftModel.from_pretrained(base, name, config=config, revision=revision)
            # Only `load_adapter` returns the keys that found no module, in every release of PEFT that we support.
            renamed = {} if config.is_prompt_learning else getattr(base, "_checkpoint_conversion_mapping", {})
            result = model.load_adapter(name, "default", revision=revision, key_mapping=renamed, torch_device="cpu")
    except KeyError as error:
        raise mismatch(f"it has no weights for {error}") from error
    except (ValueError, RuntimeError) as error:
        raise mismatch(" ".join(str(error).split())[:300].rstrip(".")) from error
    # A prompt's embeddings have a key with no dot, and go to no module of the model.
    lost = [key for key in result.unexpected_keys if "." in key and key.removeprefix("base_model.model.") not in used]
    if lost:
        raise mismatch(f"{len(lost)} of its weights find no module, such as {lost[0]}")
    for warning in {str(warning.message): warning for warning in warned}.values():
        warnings.warn(warning.message, stacklevel=2)
    return model


def optional_file(name: str, file: str, revision: str | None = None) -> str | None:
    """The local path of a file of a checkpoint on disk or on the Hub, or None if it has none."""
    return cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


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


_HEAD_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


def default_device() -> torch.device:
    """This process's accelerator, or the CPU."""
    return PartialState().device if torch.accelerator.is_available() else torch.device("cpu")


def placement(device: Any, device_map: Any, quantisation: Any) -> dict[str, Any]:
    """The options that put a model in its place as it is loaded. With none, it is moved afterwards."""
    if device is not None and device_map is not None:
        raise ConfigError("Give a device or a device_map, not both.")
    if quantisation is None:
        return {} if device_map is None else {"device_map": device_map}
    return {"device_map": device_map or {"": device or default_device()}, "quantization_config": quantisation}


def four_bits(dtype: Any) -> Any:
    if find_spec("bitsandbytes") is None:
        raise ConfigError("Loading in 4 bits needs the package bitsandbytes. Install it with pip.")
    precision = None if dtype == "auto" else dtype
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=precision)


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    with loading(name):
        if not optional_file(name, "tokenizer_config.json", revision) and (adapter := adapter_config(name, revision)):
            name, revision = adapter.base_model_name_or_path, adapter.revision
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def load_config(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    with loading(name):
        if adapter := adapter_config(name, revision):
            name, revision = adapter.base_model_name_or_path, adapter.revision
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)


def load_classifier(name: str, tokenizer: PreTrainedTokenizerBase, **options: Any) -> Any:
    model, untrained = load_weights(classifier_class(name, options), name, tokenizer, **options)
    if untrained:
        raise ModelError(
            f"{name} has no trained weights for {', '.join(untrained[:4])}, so its scores would be random. Train it "
            'as a reward model first; with LoRA, set task_type="SEQ_CLS" or list these layers in modules_to_save.'
        )
    return model


def classifier_class(name: str, options: dict[str, Any]) -> Any:
    """Without `trust_remote_code`, `transformers` would put its own class in the place of the checkpoint's."""
    revision, trusted = options.get("revision"), options.get("trust_remote_code", False)
    config = load_config(name, revision, trusted)
    for kind in (AutoModelForSequenceClassification, AutoModel):
        own = (getattr(config, "auto_map", None) or {}).get(kind.__name__, "").rpartition(".")[2]
        if own in (config.architectures or ()) and not hasattr(transformers, own):
            if trusted:
                return kind
            raise ModelError(
                f"{name} computes its scores with code of its own ({own}). If you trust that code, pass "
                "trust_remote_code=True (--trust_remote_code)."
            )
    return AutoModelForSequenceClassification


def load_policy(name: str, **options: Any) -> tuple[Any, Any]:
    """A causal language model on this process's device, of the class that TRL would train, and its tokenizer."""
    source = name, options.get("revision"), options.get("trust_remote_code", False)
    tokenizer, kind = load_tokenizer(*source), policy_class(load_config(*source))
    options.setdefault("dtype", "auto" if torch.accelerator.is_available() else torch.float32)
    try:
        model, untrained = load_weights(kind, name, tokenizer, **options)
    except AdapterMismatchError as mismatch:
        # An adapter may have been trained on the text half of a multimodal model, whose modules have other names.
        try:
            model, untrained = load_weights(AutoModelForCausalLM, name, tokenizer, **options)
        except ModelError:
            raise mismatch from None
    if untrained or not model.can_generate():
        raise ModelError(f"{name} is not a trained causal language model, so it cannot serve as a policy.")
    return model.to(default_device()), tokenizer


def policy_class(config: PreTrainedConfig) -> Any:
    """TRL builds the class that the config names. For a multimodal model, `AutoModelForCausalLM` builds another."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is None and AutoModelForImageTextToText.__name__ in (getattr(config, "auto_map", None) or {}):
        return AutoModelForImageTextToText
    return (
        named if named is not None and named.can_generate() and not config.is_encoder_decoder else AutoModelForCausalLM
    )


def load_weights(
    auto_class: Any, name: str, tokenizer: PreTrainedTokenizerBase, **options: Any
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that neither its checkpoint nor its adapter holds."""
    revision = options.pop("revision", None)
    options.setdefault("trust_remote_code", False)
    with loading(name), never_sharded(), torch.random.fork_rng(devices=[]):
        if adapter := adapter_config(name, revision):
            return _load_with_adapter(auto_class, name, revision, adapter, tokenizer, options)
        model, untrained = _load_checkpoint(auto_class, name, revision, options)
        return model, sorted(untrained)


def _load_checkpoint(kind: Any, name: str, revision: str | None, options: dict[str, Any]) -> tuple[Any, set[str]]:
    classifier = kind is AutoModelForSequenceClassification
    notes = CheckpointNotes.find(name, revision)
    variant = notes.variant if notes else None
    model, info = kind.from_pretrained(
        name, revision=revision, variant=variant, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    if classifier and not notes and hasattr(model.config, "value_head_prefix"):
        pool_last_token(model)
    untrained = set(info["missing_keys"])
    resized = {key: shape for key, shape, _ in info["mismatched_keys"]}
    if "num_labels" in options:
        # An adapter's head may take the place of one with another size.
        return model, untrained | resized.keys()
    if classifier and (rows := [resized[key][0] for key in _HEAD_WEIGHTS if key in resized]):
        # OpenRLHF saves a head of one row under a config that still has the default of two labels.
        del model
        return _load_checkpoint(kind, name, revision, options | {"num_labels": rows[0]})
    if resized:
        raise ModelError(f"In {name}, {', '.join(sorted(resized)[:4])} do not have the shapes that its config gives.")
    if classifier and untrained and attach_value_head(model, name, revision, info["unexpected_keys"]):
        untrained.discard("score.weight")
    elif classifier and "score.bias" in info["unexpected_keys"] and hasattr(model, "score"):
        restore_score_bias(model, name, revision, variant)
    return model, untrained


def _load_with_adapter(
    kind: Any,
    name: str,
    revision: str | None,
    adapter: Any,
    tokenizer: PreTrainedTokenizerBase,
    options: dict[str, Any],
) -> tuple[Any, list[str]]:
    classifier = kind is AutoModelForSequenceClassification
    saved = load_peft_weights(name, "cpu", revision=revision)
    weights = {key.removeprefix("base_model.model."): weight for key, weight in saved.items()}
    # A head under any other name is known by its single row.
    rows = [len(weights[key]) for key in _HEAD_WEIGHTS if key in weights]
    rows += [1 for key, weight in weights.items() if "lora_" not in key and weight.shape[:-1] == (1,)]
    if classifier and rows:
        options = options | {"num_labels": rows[0]}
    base, untrained = _load_checkpoint(kind, adapter.base_model_name_or_path, adapter.revision, options)
    # An adapter does not store the config, and the trainer pooled by the tokenizer's pad id.
    if tokenizer.pad_token_id is not None:
        base.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        # Training added tokens. If the adapter holds the grown embeddings, they give the size.
        grown = [len(weight) for key, weight in weights.items() if "embed" in key and len(weight) >= len(tokenizer)]
        # A tokenizer may also list tokens that the model never had, and a policy would sample their random rows.
        if grown or classifier or getattr(adapter, "trainable_token_indices", None):
            base.resize_token_embeddings(max(grown, default=len(tokenizer)), mean_resizing=False)
    untrained -= weights.keys()
    value_head = attach_value_head(base, name, revision, weights) if classifier and untrained else set()
    if value_head:
        untrained.discard("score.weight")
        # The adapter was made for the language model, and PEFT's wrapper for one does not take a classifier.
        adapter.task_type = None
    if untrained:
        return base, sorted(untrained)
    return attach_adapter(base, name, adapter, revision, used=value_head), []


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failed load into a short error. The library's load report is muted, since we act on it ourselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except ModelError:
        raise
    except SafetensorError as error:
        raise ModelError(
            f"Cannot load {name}: a file of its weights is damaged ({error}). Delete it, and download it again or run "
            "the command that wrote it again."
        ) from error
    except (OSError, ValueError) as error:
        if Path(name).is_dir() and not any(Path(name).glob("[!.]*")):
            raise ModelError(f"Cannot load {name}: the folder is empty.") from error
        raise ModelError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
