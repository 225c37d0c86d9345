"""Adapters for training: completing a new one's config, and loading a saved one over its base."""

import copy
import logging
import re
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING, load_peft_weights
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TrainingArguments,
    set_seed,
)
from transformers.pytorch_utils import Conv1D

from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.head import head_layer
from robust_rlhf.scoring.loading import adapter_config, load_config, loading
from robust_rlhf.scoring.sharding import never_sharded
from robust_rlhf.trainers.trl_private import load_as_trl_does

logger = logging.getLogger(__name__)

_HEADS = ("score", "classifier")
# Layers before the head that these families' base checkpoints lack.
_NEW_POOLERS = {"deberta": "pooler", "deberta-v2": "pooler", "distilbert": "pre_classifier"}
# A layer's name, from the innermost attention module around it.
_IN_ATTENTION = re.compile(r".*\.(\w*(?:attn|attention)\..+)")
_NOT_TEXT = r".*(vision|visual|audio).*"


def with_target_modules(peft_config: PeftConfig | None, model_config: PreTrainedConfig) -> Any:
    """A copy. If it is LoRA with no targets, and PEFT has no default, it targets the text model's attention."""
    peft_config = copy.deepcopy(peft_config)
    if (
        isinstance(peft_config, LoraConfig)
        and not (peft_config.target_modules or peft_config.target_parameters)
        and model_config.model_type not in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    ):
        text_config = model_config.get_text_config()
        peft_config.target_modules = _attention_projections(text_config) or "all-linear"
        if text_config is not model_config:
            # Text gives the other towers no gradient, and their layers have the same names.
            peft_config.exclude_modules = peft_config.exclude_modules or _NOT_TEXT
        named = sorted(peft_config.target_modules) if isinstance(peft_config.target_modules, set) else "all-linear"
        logger.info("PEFT has no default LoRA targets for %s, so they are %s.", model_config.model_type, named)
    return peft_config


def saving_new_layers(peft_config: PeftConfig, model_config: PreTrainedConfig, options: dict[str, Any]) -> Any:
    """A copy for a reward model. A layer that starts random and is not saved would be random again when loaded.

    Args:
        options: `revision`, `token` and the like, with which the base checkpoint is found.
    """
    peft_config = copy.deepcopy(peft_config)
    saved = list(peft_config.modules_to_save or ())
    if peft_config.task_type != "SEQ_CLS" and not set(_HEADS) & set(saved):
        logger.warning('Setting the adapter\'s task_type to "SEQ_CLS", so that the reward head is trained and saved.')
        peft_config.task_type = "SEQ_CLS"
    if unsaved := [layer for layer in _new_layers(model_config, options) if not _is_within(layer, saved)]:
        peft_config.modules_to_save = saved + unsaved
    return peft_config


def require_new_layers_saved(model: PeftModel) -> None:
    """For a reward model that comes with its adapter already in place."""
    saved = list(model.active_peft_config.modules_to_save or ())
    layers = [head_layer(model.get_base_model())[0], *_new_layers(model.config, {})]
    if unsaved := [layer for layer in layers if not _is_within(layer, saved)]:
        raise ModelError(f"This adapter would be saved without {unsaved}. List them in its modules_to_save.")


def _attention_projections(config: PreTrainedConfig) -> set[str]:
    """As `self_attn.q_proj`. The feed-forward layers are left alone, since PEFT takes their names for experts."""
    try:
        with never_sharded(), torch.random.fork_rng(devices=[]), torch.device("meta"):
            skeleton = AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False)
    except ValueError:
        return set()
    names = (name for name, layer in skeleton.named_modules() if isinstance(layer, nn.Linear | Conv1D))
    return {found[1] for name in names if (found := _IN_ATTENTION.fullmatch(name))}


def _new_layers(config: PreTrainedConfig, options: dict[str, Any]) -> list[str]:
    """The layers of the classifier, other than its head, for which the base checkpoint has no weights."""
    layers = [_NEW_POOLERS[config.model_type]] if config.model_type in _NEW_POOLERS else []
    # A decoder's classifier adds only its head, which spares the largest models a second reading.
    if _is_decoder(config) or not config.name_or_path:
        return layers
    where = {name: options[name] for name in ("revision", "token", "cache_dir", "subfolder") if name in options}
    try:
        with loading(config.name_or_path), never_sharded(), torch.random.fork_rng(devices=[]):
            _, info = AutoModelForSequenceClassification.from_pretrained(
                config.name_or_path,
                trust_remote_code=options.get("trust_remote_code") or False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **where,
            )
    except ModelError as error:
        logger.warning("Could not check that the base holds every layer that the adapter leaves out. %s", error)
        return layers
    missing = sorted({key.rpartition(".")[0] for key in info["missing_keys"]})
    return layers + [layer for layer in missing if not _is_within(layer, [*_HEADS, *layers])]


def _is_decoder(config: PreTrainedConfig) -> bool:
    """BERT and its kin have a causal class too."""
    kind = type(config.get_text_config())
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return causal and kind not in MODEL_FOR_MASKED_LM_MAPPING


def _is_within(layer: str, modules: list[str]) -> bool:
    return any(f".{module}." in f".{layer}." for module in modules)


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
