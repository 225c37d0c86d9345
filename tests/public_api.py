"""Describes what users program against: names, arguments and flags.

`python -m tests.public_api FILE` writes the description. Run it with the oldest TRL, which has PPO.
"""

import argparse
import dataclasses
import inspect
import json
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import robust_rlhf
from robust_rlhf.cli.main import COMMANDS, main

SUBCOMMANDS = (
    "augment reform",
    "augment edits",
    "augment crome",
    "memorization estimate",
    "memorization repair",
    "memorization compare",
)
# What the manual imports from below the top level.
DOCUMENTED = (
    "memorization.adversarial:adversarial_split",
    "memorization.estimate:estimate_memorization",
    "memorization.estimate:load_scores",
    "memorization.remedies:deduplicate",
    "memorization.remedies:drop_memorized",
    "report.card:update_card",
)


def resolve(name):
    return pkgutil.resolve_name(f"robust_rlhf.{name}" if ":" in name else f"robust_rlhf:{name}")


def members(thing):
    """The arguments of a function, or of each public method that one of our classes defines."""
    if not inspect.isclass(thing):
        return {"()": arguments(thing)}
    found = {}
    for kind in reversed([kind for kind in thing.__mro__ if is_ours(kind)]):
        for name in (name for name in vars(kind) if not name.startswith("_") or name in ("__init__", "__call__")):
            found[name] = arguments(getattr(thing, name)) if inspect.isroutine(getattr(thing, name)) else []
    if dataclasses.is_dataclass(thing):
        # The other fields are TRL's, and follow its releases.
        found["__init__"] = [
            [name, "KEYWORD_ONLY", shown] for name, _, shown in found["__init__"] if name in own(thing)
        ]
    return found


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def flags(command):
    """Our own flags with their defaults and choices, and the classes of TRL whose flags the command takes."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
        main([*command.split(), "--help_all"])
    parser = shown.call_args.args[0]
    ours = {"config"}.union(*map(own, parser.dataclass_types))
    found = {
        flag: {"default": repr(action.default), "choices": list(action.choices or []), "list": action.nargs == "+"}
        for action in parser._actions
        for flag in action.option_strings
        if action.dest in ours and "-" not in flag[2:]
    }
    stock = (next((k for k in kind.__mro__ if k.__module__.startswith("trl")), None) for kind in parser.dataclass_types)
    return found | {kind.__name__: {} for kind in stock if kind}


def is_ours(kind):
    return kind.__module__.startswith("robust_rlhf")


def own(config):
    return {name for kind in config.__mro__ if is_ours(kind) for name in inspect.get_annotations(kind)}


if __name__ == "__main__":
    names = [*robust_rlhf.__all__, "RobustPPOConfig", "RobustPPOTrainer", *DOCUMENTED]
    entries = {name: members(resolve(name)) for name in names}
    entries |= {f"robust-rlhf {name}": flags(name) for name in (*COMMANDS, *SUBCOMMANDS) if name != "augment"}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
