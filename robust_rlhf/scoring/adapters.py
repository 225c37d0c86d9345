"""PEFT adapters: finding one in a checkpoint, and loading it so that none of its weights is lost."""

import warnings
from collections.abc import Collection
from typing import Any

from peft import PeftConfig, PeftModel
from transformers.utils import cached_file

from robust_rlhf.errors import ModelError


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
