"""A saved adapter as the model to train. It goes on training over its base, so what is saved loads on that base."""

from functools import partial
from typing import Any

from peft import PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import load_peft_weights
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerBase,
    TrainingArguments,
    set_seed,
)

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.adapters import adapter_config
from robust_rlhf.scoring.loading import load_config, loading
from robust_rlhf.trainers.lora import saving_new_layers
from robust_rlhf.trainers.trl_private import load_as_trl_does


def is_adapter(name: str, revision: str | None) -> bool:
    with loading(name):
        return adapter_config(name, revision) is not None


def load_trainable(
    name: str, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments, options: dict[str, Any], classifier: bool
) -> PeftModel:
    """`options` are for loading the base, but for `revision`, which is the adapter's.

    As a `classifier`, the adapter of a language model gets a new reward head and loses its output layer.
    """
    with loading(name):
        config = adapter_config(name, options.get("revision"))
        weights = load_peft_weights(name, "cpu", revision=options.get("revision"))
    config.inference_mode = False
    options = options | {"revision": config.revision}
    set_seed(args.seed)
    base = _load_base(config.base_model_name_or_path, weights, options, classifier)
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        grown = [len(weight) for key, weight in weights.items() if "embed" in key and len(weight) >= len(tokenizer)]
        base.resize_token_embeddings(max(grown, default=len(tokenizer)), mean_resizing=False)
    if classifier:
        config = saving_new_layers(config, base.config, options)
        weights = {key: weight for key, weight in weights.items() if ".lm_head." not in key}
    # ZeRO-3 needs one precision for all the weights that it shards together.
    sharded = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    try:
        model = get_peft_model(base, config, autocast_adapter_dtype=not sharded, revision=config.revision)
        # PEFT wants a saved value for every layer that it saves whole, so a new one keeps the value that it has.
        own = get_peft_model_state_dict(model, save_embedding_layers=False)
        new = {key: own[key] for key in own if any(f".{layer}." in key for layer in config.modules_to_save or ())}
        lost = [key for key in set_peft_model_state_dict(model, new | weights).unexpected_keys if "." in key]
    except (ValueError, RuntimeError, KeyError) as error:
        raise _misfit(name, base, " ".join(str(error).split())[:200].rstrip(".")) from error
    if lost:
        raise _misfit(name, base, f"{len(lost)} of its weights find no module, such as {lost[0]}")
    # TRL adds a frozen copy as the reference, which is no part of the result.
    model.save_pretrained = partial(model.save_pretrained, selected_adapters=["default"])
    # A run is known by the model that it started from. The saved adapter still names the base.
    model.config.name_or_path = name
    return model


def _load_base(name: str, adapter_weights: dict[str, Any], options: dict[str, Any], classifier: bool) -> Any:
    config = load_config(name, options["revision"], options["trust_remote_code"])
    if classifier:
        kind, options = AutoModelForSequenceClassification, options | {"num_labels": 1}
    else:
        # An adapter may have been trained on the text half of a multimodal model, whose modules have other names.
        text_half = config.get_text_config() is not config and not any("language_model" in k for k in adapter_weights)
        kind = AutoModelForCausalLM if text_half else None
    with loading(name):
        return load_as_trl_does(name, kind, **options)


def _misfit(name: str, base: Any, fault: str) -> ModelError:
    return ModelError(
        f"The adapter {name} does not fit {type(base).__name__}: {fault}. Merge it into the model that it was trained "
        "on, with PEFT's merge_and_unload, and train from that checkpoint."
    )
