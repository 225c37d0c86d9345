"""A command's short help, and suggestions for a name that was mistyped."""

import argparse
import difflib
import shutil
import textwrap
from collections.abc import Iterable
from importlib.resources import files

import yaml

_WIDEST, _INDENT = 110, 28


def short_help(command: str, parser: argparse.ArgumentParser) -> str:
    """What the command is for, an example, and the flags that most users need."""
    page = yaml.safe_load(files("robust_rlhf").joinpath("command_help.yaml").read_bytes())[command]
    width = max(2 * _INDENT, min(_WIDEST, shutil.get_terminal_size().columns))
    actions = {action.dest: action for action in reversed(parser._actions)}
    flags = [_described(actions[name], width) for name in (*page["flags"].split(), "config")]
    rest = f"--help_all lists all {len(actions)} flags. The manual's page is docs/{page['manual']}.md."
    example = f"  robust-rlhf {command} {page['example']}"
    return "\n\n".join([textwrap.fill(page["purpose"], width), example, "\n".join(flags), rest])


def with_suggestion(name: str, known: Iterable[str]) -> str:
    """`name`, followed by the known name that was probably meant."""
    known = sorted(known)
    abbreviated = [other for other in known if other.startswith(name.lower()) and len(name.lstrip("-")) > 3]
    close = difflib.get_close_matches(name.lower(), abbreviated or known, n=1, cutoff=0 if abbreviated else 0.75)
    return f"{name} (did you mean {close[0]}?)" if close else name


def _described(action: argparse.Action, width: int) -> str:
    said = (action.help or "").replace("%%", "%")
    if action.choices:
        said += f" One of: {', '.join(map(str, action.choices))}."
    if action.default is not False and action.default not in (None, argparse.SUPPRESS):
        default = " ".join(map(str, action.default)) if isinstance(action.default, list) else action.default
        said += f" Default: {default}."
    flag, indent = f"  --{action.dest}  ".ljust(_INDENT), " " * _INDENT
    return textwrap.fill(said, width, initial_indent=flag, subsequent_indent=indent, break_on_hyphens=False)
