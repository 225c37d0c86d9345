"""Options: each is declared once, as a field with its range and its help, and parsed as TRL parses its flags."""

import difflib
import inspect
import json
import os
import re
from argparse import SUPPRESS, ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import pydantic
import yaml

from robust_rlhf.errors import ConfigError
from robust_rlhf.text.columns import plain_name

CONFIG_HELP = "A YAML file of these options. Flags win over it."


def with_suggestion(name: str, known: Iterable[str]) -> str:
    """`name`, followed by the known name that was probably meant."""
    known = sorted(known)
    abbreviated = [other for other in known if other.startswith(name.lower()) and len(name.lstrip("-")) > 3]
    close = difflib.get_close_matches(name.lower(), abbreviated or known, n=1, cutoff=0 if abbreviated else 0.75)
    return f"{name} (did you mean {close[0]}?)" if close else name


_LISTS = (list[str], list[str] | None)
# A comma inside parentheses parts a factory's arguments, as in `module:factory(a=1, b=2)`.
_BETWEEN_COMMAS = re.compile(r"(?:\([^()]*\)|[^,])+")
# In these flags a comma ends an item only after its value, since a verdict or a column's name may have commas.
_ITEMS = {"verdicts": re.compile(r".+?=[^,=]*(?=,|\Z)|.+", re.DOTALL), "columns": re.compile(r".+?(?=,\s*\w+=|\Z)")}

_TRUTH = dict.fromkeys("yes true t y 1".split(), True) | dict.fromkeys("no false f n 0".split(), False)

T = TypeVar("T", bound=Callable[..., Any])
Count = Annotated[int, pydantic.Field(ge=1)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(gt=0, le=1)]
BelowOne = Annotated[float, pydantic.Field(ge=0, lt=1)]
ProperShare = Annotated[float, pydantic.Field(gt=0, lt=1)]

TEMPLATE_ARGUMENTS = 'Arguments for the policy\'s chat template, as JSON: {"enable_thinking": false}.'


def option(default: Any, help: str) -> Any:
    """A dataclass field that is also a flag, described once."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


@dataclass(kw_only=True)
class FeatureOption:
    """Whatever measures features, or loads a reward whose penalty may, inherits this. They all share the one flag."""

    features: list[str] | None = option(
        None, "More features to measure: module:function(prompt, answer), or a folder that `discover` wrote."
    )


def flags_of(function: Callable[..., Any], *names: str, **renamed: str) -> Any:
    """A dataclass of flags for some of a function's arguments, with their types, defaults and lines of `Args`.

    An instance's `arguments` are ready to pass. `renamed` maps a flag to its argument.
    """
    parameters, arguments = inspect.signature(function).parameters, dict(zip(names, names, strict=True)) | renamed
    entries = re.findall(r"^    (\w[\w, ]*): (.+(?:\n {8}.+)*)", inspect.getdoc(function) or "", re.MULTILINE)
    described = {name: " ".join(text.split()) for named, text in entries for name in named.split(", ")}
    made = []
    for flag, name in arguments.items():
        hint, default, text = (
            parameters[name].annotation,
            parameters[name].default,
            described.get(name, name).replace("%", "%%"),
        )
        if Sequence[str] in (hint, *get_args(hint)):
            hint, default = list[str] | None, default and list(default)
        made.append((flag, hint, option([] if default == () else default, text[0].upper() + text[1:])))
    given = property(lambda flags: {name: getattr(flags, flag) for flag, name in arguments.items()})
    kind = make_dataclass(f"{function.__name__}_flags", made, namespace={"arguments": given}, kw_only=True)
    kind.__module__ = __name__
    return kind


def checked(thing: T) -> T:
    """Hold the arguments of a function or a dataclass to the ranges in their annotations, such as `Count`."""
    if inspect.isclass(thing):
        thing.__init__ = checked(thing.__init__)  # type: ignore[method-assign]
        return thing

    @wraps(thing)
    def checking(*args: Any, **kwargs: Any) -> Any:
        _check_ranges(thing, dict(zip(thing.__code__.co_varnames, args, strict=False)) | kwargs)
        return thing(*args, **kwargs)

    return cast(T, checking)


def _check_ranges(function: Any, values: Mapping[str, Any]) -> None:
    for name, adapter in _ranges(function).items():
        try:
            if name in values:
                adapter.validate_python(values[name])
        except pydantic.ValidationError as error:
            raise ConfigError(f"{error.errors()[0]['msg'].replace('Input', name)}, not {values[name]!r}.") from None


def parse(command: str, kinds: Sequence[Any], argv: Sequence[str], defaults: Mapping[str, Any] | None = None) -> Any:
    """One instance of each dataclass in `kinds`, from `defaults`, then a `--config` YAML file, then flags."""
    parser = ArgumentParser(
        f"robust-rlhf {command}",
        parents=list(map(_parser_for, kinds)),
        formatter_class=ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help="Show the main flags.")
    parser.add_argument("--help_all", "--help-all", action="help", help="Show this list.")
    parser.add_argument("--config", default=SUPPRESS, help=CONFIG_HELP)
    parser.error = _refuse  # type: ignore[method-assign, assignment]
    _complete_optional_flags(parser, kinds)
    argv = [part for arg in argv for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    # argparse would take the verdict `-1=first` for a flag, but not with a space before it.
    argv = [f" {arg}" if "--verdicts" in argv and re.match(r"-[^-=][^=]*=|-=", arg) else arg for arg in argv]
    try:
        configured = _take_config(argv)
        names = {name for kind in kinds for name in kind.__dataclass_fields__}
        if unknown := [with_suggestion(str(name), names) for name in configured if name not in names]:
            raise ConfigError(f"The config file has {', '.join(unknown)}, which {command} does not take.")
        parser.set_defaults(**{n: v for n, v in {**(defaults or {}), **configured}.items() if n in names})
        given, left = parser.parse_known_args(argv)
        if left:
            flags = [action.option_strings[0] for action in parser._actions]
            mistyped = [with_suggestion(arg.partition("=")[0], flags) for arg in left if arg.startswith("-")]
            _refuse(f"There is no flag {', '.join(mistyped)}" if mistyped else f"No flag takes {left[0]!r}")
        parsed = [kind(**{one.name: getattr(given, one.name) for one in fields(kind) if one.init}) for kind in kinds]
    except (ValueError, OSError, IndexError, yaml.YAMLError) as error:
        raise ConfigError(str(error)) from error
    for options in parsed:
        _read_as_flags(options)
        _check_ranges(type(options).__init__, vars(options))
    return parsed


def json_flags(given: dict[str, Any] | str | None, name: str) -> dict[str, Any]:
    example = '{"enable_thinking": false}' if "template" in name else '{"learning_rate": 1e-5}'
    try:
        flags = json.loads(given) if isinstance(given, str) else given or {}
    except json.JSONDecodeError as error:
        raise ConfigError(f"--{name} is not valid JSON: {error}") from error
    if not isinstance(flags, dict):
        raise ConfigError(f"--{name} takes a JSON object, such as {example}.")
    return flags


@cache
def _ranges(function: Any) -> dict[str, pydantic.TypeAdapter[Any]]:
    hints = inspect.get_annotations(function).items()
    ranged = ((n, hint) for n, hint in hints if any(get_origin(one) is Annotated for one in (hint, *get_args(hint))))
    return {name: pydantic.TypeAdapter(hint) for name, hint in ranged}


def _parser_for(kind: Any) -> ArgumentParser:
    """TRL's options get the parser that TRL uses. Ours are read alike, but without importing `transformers`."""
    if any(base.__module__.startswith(("trl.", "transformers.")) for base in kind.__mro__):
        return import_module("transformers").HfArgumentParser([kind], add_help=False)
    parser, hints = ArgumentParser(add_help=False), get_type_hints(kind)
    for one in (one for one in fields(kind) if one.init):
        choices = get_args(hints[one.name]) if get_origin(hints[one.name]) in (Union, UnionType) else [hints[one.name]]
        hint = str if str in choices else choices[0]
        settings: dict[str, Any] = {"type": hint}
        if get_origin(hint) is Literal:
            settings = {"choices": get_args(hint)}
        elif get_origin(hint) is list:
            settings = {"type": get_args(hint)[0], "nargs": "+"}
        elif hint is bool:
            settings = {"type": _boolean} | ({} if one.default is None else {"nargs": "?", "const": True})
        default = one.default_factory() if callable(one.default_factory) else one.default
        parser.add_argument(*_spellings(one.name), default=default, **settings, **one.metadata)
        if default is True:
            parser.add_argument(*_spellings(f"no_{one.name}"), dest=one.name, action="store_false", **one.metadata)
    return parser


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ArgumentTypeError(f"it is true or false, not {text!r}")
    return _TRUTH[text.lower()]


def _complete_optional_flags(parser: ArgumentParser, kinds: Sequence[Any]) -> None:
    """A switch whose default is left open works as any other. As in TRL, `none` turns off a number: --max_length."""

    def or_none(convert: Any) -> Any:
        return wraps(convert, updated=())(lambda text: None if text.lower() in ("none", "null") else convert(text))

    hints = {name: hint for kind in kinds for name, hint in get_type_hints(kind).items()}
    for action in list(parser._actions):
        if hints.get(action.dest) == bool | None and action.nargs is None:
            action.nargs, action.const = "?", True
            parser.add_argument(f"--no_{action.dest}", dest=action.dest, action="store_false", default=None)
        elif NoneType in get_args(hints.get(action.dest)) and isinstance(action.type, type) and action.type is not str:
            action.type = or_none(action.type)


def _take_config(argv: list[str]) -> dict[str, Any]:
    """Take `--config FILE` out of `argv`, and return its options. As in TRL, its `env` sets environment variables."""
    if "--config" not in argv:
        return {}
    place = argv.index("--config")
    file, argv[place : place + 2] = argv[place + 1], []
    options = yaml.safe_load(Path(file).read_bytes())
    if not isinstance(options, dict) or not isinstance(options.get("env", {}), dict):
        raise ConfigError(f"{file} must map names to values, and so must its `env`.")
    os.environ.update({name: str(value) for name, value in options.pop("env", {}).items()})
    return options


def _read_as_flags(flags: Any) -> None:
    """Our lists may be separated by spaces or commas, and our choices are checked in YAML too. TRL's are left alone."""
    ours = (kind for kind in type(flags).__mro__ if kind.__module__.startswith("robust_rlhf"))
    for name, type_ in (item for kind in ours for item in inspect.get_annotations(kind).items()):
        value = getattr(flags, name)
        literals = [part for part in (type_, *get_args(type_)) if get_origin(part) is Literal]
        if type_ in _LISTS and isinstance(value, str | list):
            items = [value] if isinstance(value, str) else value
            split = _ITEMS.get(name, _BETWEEN_COMMAS).findall
            parts = (
                p for i in map(str, items) for p in ([i] if name.endswith("_path") and Path(i).exists() else split(i))
            )
            setattr(flags, name, [text for part in parts if (text := part.strip().strip(",").strip())])
        elif literals and value is not None:
            # YAML reads a bare `no` as False.
            choice, choices = "no" if value is False else plain_name(value), get_args(literals[0])
            if choice not in choices:
                raise ConfigError(f"{name} is one of {', '.join(choices)}, not {value!r}.")
            setattr(flags, name, choice)


def _refuse(message: str) -> None:
    raise ConfigError(f"{message}. See --help.")
