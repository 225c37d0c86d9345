"""What makes a reward or a judge the same one, whether it is a model, a function or an object."""

import ast
import dis
import inspect
import linecache
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.storage import fingerprint

_first_seen: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


def reward_identity(reward: Any) -> str | None:
    """A hash that is the same in any process or folder. An object may give its own, as the attribute `identity`.

    A function is known by its file, the user's own modules that this imports, and the arguments that it was made with.
    Comments and layout do not count. A library's function is known by name, since its code changes with an upgrade.
    """
    return None if reward is None else fingerprint(_described(reward, frozenset()))


def object_identity(instance: Any, method: Any) -> Any:
    """Of an object that scores by `method`: that code, and the arguments that the object was built with."""
    return _described([method, built_with(instance)], frozenset({id(instance)}))


def built_with(instance: Any) -> dict[str, Any]:
    """The attributes that are named like its constructor's arguments. Others are likely to be counters and caches."""
    names = inspect.signature(type(instance).__init__).parameters
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def bytecode(code: Any) -> list[Any]:
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, [bytecode(c) if inspect.iscode(c) else repr(c) for c in constants]]


def _described(thing: Any, callers: frozenset[int]) -> Any:
    if thing is None or isinstance(thing, str | bytes | int | float | Path | Enum):
        return thing
    if id(thing) in callers:
        return None
    describe = partial(_described, callers=callers | {id(thing)})
    if isinstance(thing, list | tuple):
        return list(map(describe, thing))
    if isinstance(thing, Mapping | set | frozenset):
        return sorted(fingerprint(describe(item)) for item in (thing.items() if isinstance(thing, Mapping) else thing))
    if isinstance(thing, re.Pattern):
        return thing.pattern, thing.flags
    if inspect.ismodule(thing):
        return _sources(getattr(thing, "__file__", None))
    if inspect.isclass(thing):
        members = {name: member for base in _own_bases(thing)[::-1] for name, member in vars(base).items()}
        return describe([thing.__name__, {n: m for n, m in members.items() if n[0] != "_" or inspect.isfunction(m)}])
    if isinstance(own := getattr(thing, "known_as", None) or getattr(thing, "identity", None), str):
        return own
    if hasattr(thing, "name_or_path") and hasattr(thing, "config"):
        # TRL may have sharded a model, so its weights are read from where they came.
        return vars(ModelIdentity.of_checkpoint(str(thing.name_or_path), loaded=True))
    if isinstance(thing, partial):
        return describe([thing.func, thing.args, thing.keywords])
    if inspect.ismethod(thing):
        return describe([thing.__func__, thing.__self__])
    if inspect.isfunction(thing):
        return _function(thing, describe)
    if inner := getattr(thing, "__wrapped__", None) or getattr(thing, "tolist", lambda: None)():
        return describe(inner)
    # A library's object that scores nothing, such as a client, is built with keys and addresses.
    return describe([type(thing), built_with(thing) if _own_bases(type(thing)) or callable(thing) else None])


def _own_bases(kind: type) -> list[type]:
    files = {base: getattr(inspect.getmodule(base), "__file__", None) for base in kind.__mro__}
    return [base for base, file in files.items() if base.__module__ == "__main__" or (file and not _is_library(file))]


def _function(function: Any, describe: Callable[[Any], Any]) -> list[Any]:
    code, given = function.__code__, dict(inspect.getclosurevars(function).nonlocals)
    steps = list(_instructions(code))
    if _is_library(function.__globals__.get("__file__") or code.co_filename):
        source: list[Any] = [code.co_qualname]
    elif function.__globals__.get("__name__") != "__main__" and Path(code.co_filename).is_file():
        source = [_own_code(code), _sources(code.co_filename)]
    else:
        # A script or a notebook also holds the training's settings, which may change. So only what is used counts.
        source, used = [_own_code(code)], {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        given |= {name: value for name, value in function.__globals__.items() if name in used}
    counters = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    given |= {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
    seen = _first_seen.setdefault(function, {})
    for name, value in given.items():
        # It may be a cache or a log, which fills as the function is called.
        is_mutable = isinstance(value, list | dict | set | tuple)
        given[name] = seen.setdefault((name, id(value)), describe(value)) if is_mutable else describe(value)
    return [source, {name: value for name, value in given.items() if name not in counters}]


def _instructions(code: Any) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _own_code(code: Any) -> Any:
    """A lambda shares its line with other code, and a function typed at a prompt has no source."""
    # `inspect.getsource` would first resolve the path of every module that is loaded.
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    with suppress(SyntaxError):
        if lines and code.co_name != "<lambda>":
            return _parsed(textwrap.dedent("".join(inspect.getblock(lines))))[0]
    return bytecode(code)


def _sources(name: str | None) -> list[str]:
    """A hash of this file, and of each of the user's own that it imports, directly or not."""
    files, hashes = [Path(name).resolve()] if name and name.endswith(".py") and not _is_library(name) else [], []
    for file in files:
        syntax, imports = _parsed(file.read_bytes())
        hashes.append(syntax)
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        for level, parts in imports:
            folders = file.parents[level - 1 : level] if level else [root, *map(Path, sys.path)]
            found = next(filter(None, (_modules_in(folder, parts) for folder in folders)), [])
            files += [module for module in found if module not in files and not _is_library(str(module))]
    return hashes


def _modules_in(folder: Path, parts: list[str]) -> list[Path]:
    paths = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
    return [file.resolve() for path in paths for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()]


@cache
def _parsed(source: str | bytes) -> tuple[str, list[tuple[int, list[str]]]]:
    """A hash of the syntax, and each import's leading dots and names."""
    tree = ast.parse(source)
    return fingerprint(_syntax(tree)), [
        (getattr(node, "level", 0), f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split("."))
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def _syntax(node: Any) -> Any:
    """`ast.dump` and `ast.unparse` differ between versions of Python."""
    if isinstance(node, ast.AST):
        return [type(node).__name__, {name: _syntax(v) for name, v in ast.iter_fields(node) if v not in (None, [])}]
    return list(map(_syntax, node)) if isinstance(node, list) else repr(node)


@cache
def _is_library(file: str) -> bool:
    installed = [Path(folder) for folder in sys.path if any(Path(folder).glob("*.dist-info"))]
    libraries = [*installed, Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    return any(Path(file).resolve().is_relative_to(folder.resolve()) for folder in libraries)
