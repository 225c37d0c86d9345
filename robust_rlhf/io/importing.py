"""The user's own code, named as `module:name` or `folder/file.py:name`."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import sysconfig
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from robust_rlhf.errors import ConfigError

_CALL = re.compile(r"(.+?:[\w.]+)\((.*)\)", re.DOTALL)
_modules: dict[Path, tuple[bytes, ModuleType]] = {}
_folders: set[str] = set()


def is_import_name(text: str) -> bool:
    return bool(_CALL.fullmatch(text)) or (":" in text and "://" not in text and not Path(text).exists())


def split_call(text: str) -> tuple[str, dict[str, Any]]:
    """`module:name(size=3)` as a name and its arguments."""
    if not (call := _CALL.fullmatch(text)):
        return text, {}
    try:
        parsed: Any = ast.parse(f"f({call[2]})", mode="eval").body
        if not parsed.args:
            return call[1], {word.arg: ast.literal_eval(word.value) for word in parsed.keywords}
    except (SyntaxError, ValueError, AttributeError):
        pass
    raise ConfigError(f"The arguments in {text} must be names with plain values, as in factory(size=3, unit='word').")


def source_file(name: str) -> Path | None:
    """The file that `name` gives as a path, or as a module under the working directory."""
    module = name.rpartition(":")[0]
    file = Path(module if module.endswith(".py") else module.replace(".", "/") + ".py")
    return file.resolve() if module.endswith(".py") or file.is_file() else None


def import_named(name: str) -> Any:
    """The object that `name` names. A file is known by its path, so that two of one name stay two."""
    try:
        _search_first(Path.cwd())
        if file := source_file(name):
            return reduce(getattr, name.rpartition(":")[2].split("."), _module_at(file))
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def place_of(thing: Any) -> tuple[str, Path | None] | None:
    """The name by which another process could import `thing`, and its file unless it is installed."""
    module, name = inspect.getmodule(thing), getattr(thing, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return None
    file = Path(_file_of(module))
    is_own = file.is_file() and not file.is_relative_to(sysconfig.get_path("purelib"))
    return f"{module.__name__}:{name}", file.resolve() if is_own and not module.__name__.startswith("trl.") else None


def _module_at(file: Path) -> ModuleType:
    source = file.read_bytes()
    if file in _modules and _modules[file][0] == source:
        return _modules[file][1]
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    _search_first(root)
    # A script that has imported the file itself shares its state, such as a loaded model, with us.
    module = None if file in _modules else next((m for m in _loaded().values() if _file_of(m) == str(file)), None)
    if module is None:
        package = ".".join(file.parent.relative_to(root).parts)
        name = f"{package}.{file.stem.replace('.', '_')}".removeprefix(".")
        if package:
            importlib.import_module(package)
        elif name in sys.modules or name in sys.stdlib_module_names or _is_installed(name, file):
            name = f"{name}_{len(_modules)}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = str(file), package
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    _modules[file] = source, module
    return module


def _search_first(folder: Path) -> None:
    """Let code import the modules beside it, even if code from another folder had neighbours of the same names."""
    others = _folders - {str(folder)}
    beside = {found.name for found in pkgutil.iter_modules([str(folder)])}
    for name, module in _loaded().items():
        top = name.partition(".")[0]
        if top in beside and any(Path(_file_of(module)).with_suffix("").is_relative_to(Path(o, top)) for o in others):
            del sys.modules[name]
    if str(folder) not in sys.path or str(folder) in _folders:
        _folders.add(str(folder))
        ours = [str(folder), *(path for path in sys.path if path in others)]
        sys.path[:] = [*(path for path in sys.path if path not in _folders), *ours]


def _is_installed(name: str, file: Path) -> bool:
    found = PathFinder.find_spec(name)
    return found is not None and found.origin != str(file)


def _loaded() -> dict[str, ModuleType]:
    return {name: m for name, m in list(sys.modules.items()) if isinstance(m, ModuleType) and _file_of(m)}


def _file_of(module: ModuleType) -> str:
    # An attribute that a lazy module lacks would start an import.
    return object.__getattribute__(module, "__dict__").get("__file__") or ""
