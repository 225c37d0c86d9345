"""Loading models by name, with or without an adapter, and refusing weights that would be random."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from peft.utils import load_peft_weights
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.scoring.adapters import AdapterMismatchError, adapter_config, attach_adapter, optional_file
from robust_rlhf.scoring.checkpoint_metadata import CheckpointNotes
from robust_rlhf.scoring.sharding import never_sharded
from robust_rlhf.scoring.value_head import attach_value_head, pool_last_token, restore_score_bias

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
