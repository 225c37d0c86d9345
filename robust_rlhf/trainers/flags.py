"""Command-line flags from dataclasses, parsed as TRL's own commands parse theirs."""

import argparse
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

import yaml
from trl import TrlParser

from robust_rlhf.errors import ConfigError

_LISTS = (list[str], list[str] | None)


def option(default: Any, help: str) -> Any:
    """A dataclass field that is also a flag, described once."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


def parse(command: str, kinds: Sequence[Any], argv: Sequence[str], defaults: Mapping[str, Any] | None = None) -> Any:
    """One instance of each dataclass in `kinds`, from `defaults`, then a `--config` YAML file, then flags."""
    parser = TrlParser(list(kinds), prog=f"robust-rlhf {command}", allow_abbrev=False)
    parser.add_argument("--config", default=argparse.SUPPRESS, help="A YAML file of these options. Flags win over it.")
    parser.error = _refuse
    parser.set_defaults_with_config(**(defaults or {}))
    argv = [part for arg in argv for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    try:
        parsed = parser.parse_args_and_config(argv)
    except (ValueError, OSError, IndexError, yaml.YAMLError) as error:
        raise ConfigError(str(error)) from error
    for flags in parsed:
        _split_lists(flags)
    return parsed


def _split_lists(flags: Any) -> None:
    """Our list flags may be separated by spaces or commas, or be one YAML string. TRL's stay as TRL reads them."""
    ours = (kind for kind in type(flags).__mro__ if kind.__module__.startswith("robust_rlhf"))
    for name in (name for kind in ours for name, type_ in inspect.get_annotations(kind).items() if type_ in _LISTS):
        value = getattr(flags, name)
        if isinstance(value, str | list):
            items = [value] if isinstance(value, str) else value
            setattr(flags, name, [part.strip() for item in items for part in str(item).split(",") if part.strip()])


def _refuse(message: str) -> None:
    raise ConfigError(f"{message}. See --help.")
