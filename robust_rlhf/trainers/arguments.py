"""What a TRL trainer is built with: copies of the caller's configs, and a model that it can load and adapt."""

import copy
import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from peft import PeftModel
from transformers import AutoProcessor, PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig
from trl.chat_template_utils import add_response_schema, parse_response

from robust_rlhf.scoring.decoding import Parser
from robust_rlhf.scoring.loading import load_config, load_tokenizer
from robust_rlhf.trainers.adapters import (
    is_adapter,
    load_trainable,
    require_new_layers_saved,
    saving_new_layers,
    with_target_modules,
)

logger = logging.getLogger(__name__)

Arguments = dict[str, Any]


def by_name(stock: Any, positional: Sequence[Any], named: Mapping[str, Any]) -> Arguments:
    """The arguments of a call to the trainer class `stock`, each under its name."""
    return dict(inspect.signature(stock).bind(*positional, **named).arguments)


def own_copy(args: TrainingArguments) -> Any:
    """A training config that TRL may change. A deep copy would also copy DeepSpeed's and accelerate's live state."""
    copied = copy.copy(args)
    vars(copied).update({name: _copied(value) for name, value in vars(args).items()})
    return copied


def loading_options(args: TrainingArguments) -> Arguments:
    """What TRL hands to `from_pretrained`."""
    trusted = getattr(args, "trust_remote_code", False)
    return {"trust_remote_code": trusted, **(getattr(args, "model_init_kwargs", None) or {})}


def config_of(model: Any, args: TrainingArguments) -> Any:
    if not isinstance(model, str):
        return model.config
    options = loading_options(args)
    return load_config(model, options.get("revision"), options["trust_remote_code"])


def completed(given: Arguments, default_config: Any, classifier: bool = False, **tokenizer_options: Any) -> Arguments:
    """A trainer's arguments, with our own copies of `args` and `peft_config`, and any adapter folder loaded.

    Args:
        default_config: the class of `args`, for when an adapter is to be loaded and there are none.
        tokenizer_options: attributes that the trainer gives to a tokenizer that it loads itself.
    """
    given, model = dict(given), given["model"]
    if given.get("args") is not None:
        given["args"] = own_copy(given["args"])
    options, config = loading_options(given.get("args")), config_of(model, given.get("args"))
    source = options.get("revision"), options["trust_remote_code"]
    adapter = isinstance(model, str) and is_adapter(model, source[0])
    name = model if isinstance(model, str) else config.name_or_path
    if given.get("processing_class") is None and (adapter or (not classifier and _lacks_processor(config, *source))):
        given["processing_class"] = load_tokenizer(name, *source)
        for attribute, value in tokenizer_options.items():
            setattr(given["processing_class"], attribute, value)
    if adapter:
        given["args"] = given.get("args") or default_config(f"{model.rstrip('/').rpartition('/')[2]}-trained")
        return _with_adapter_loaded(given, options, classifier)
    if config.get_text_config() is not config and given.get("args") is not None and not given.get("peft_config"):
        _expect_unused_weights(given["args"])
    if classifier and isinstance(model, PeftModel):
        require_new_layers_saved(model)
    if given.get("peft_config") is not None:
        peft_config = with_target_modules(given["peft_config"], config)
        given["peft_config"] = saving_new_layers(peft_config, config, options) if classifier else peft_config
    return given


def tokenizer_of(trainer: Trainer) -> Any:
    """For a multimodal model, TRL's `processing_class` is a processor, which holds the tokenizer."""
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def say_adapter_goes_on(name: str, with_peft_config: bool) -> None:
    unused = " The settings for a new adapter are not used." if with_peft_config else ""
    logger.warning(
        "%s is an adapter, so training goes on with that adapter and leaves its base frozen.%s To train all the "
        "weights, or a new adapter, merge it first.",
        *(name, unused),
    )


def _with_adapter_loaded(given: Arguments, options: Arguments, classifier: bool) -> Arguments:
    name, args = given["model"], given["args"]
    say_adapter_goes_on(name, given.pop("peft_config", None) is not None)
    if (quantization := given.pop("quantization_config", None)) is not None:
        options = options | {"quantization_config": quantization}
    if args.distributed_state.distributed_type in ("MULTI_GPU", "DEEPSPEED"):
        options = options | {"device_map": None}
    # They have been used, and TRL would warn that they were not.
    args.model_init_kwargs = None
    tokenizer = getattr(given["processing_class"], "tokenizer", given["processing_class"])
    return given | {"model": load_trainable(name, tokenizer, args, options, classifier)}


def _lacks_processor(config: Any, revision: str | None, trusted: bool) -> bool:
    """For a multimodal model TRL loads a processor, which needs files and packages that training on text does not."""
    if config.get_text_config() is config or not config.name_or_path:
        return False
    try:
        AutoProcessor.from_pretrained(config.name_or_path, revision=revision, trust_remote_code=trusted)
    except (OSError, ImportError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        logger.warning("Training with the tokenizer alone, since the model's processor does not load: %s", reason)
        return True
    return False


def _expect_unused_weights(args: TrainingArguments) -> None:
    """Text gives a vision tower no gradient, and DDP would wait for one. It cannot look under reentrant recomputing."""
    reentrant = (getattr(args, "gradient_checkpointing_kwargs", None) or {}).get("use_reentrant")
    if args.ddp_find_unused_parameters is None and not reentrant:
        args.ddp_find_unused_parameters = True


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copied, value))
    return copy.deepcopy(value) if isinstance(value, AcceleratorConfig) else value


def response_parser(tokenizer: PreTrainedTokenizerBase) -> Parser | None:
    """None for a template that has no schema. `tokenizer` is not changed, since GRPO acts on its schema."""
    if not any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
        try:
            tokenizer = add_response_schema(copy.copy(tokenizer))
        except ValueError:
            return None
    return partial(parse_response, tokenizer)
