"""What makes a model, a function or a judge the same one, for caches, stages and resuming."""

import ast
import dis
import hashlib
import inspect
import json
import linecache
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatch
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash
from huggingface_hub import snapshot_download

from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import fingerprint

_FILES = {
    "weights": r".*\.(safetensors|gguf|py)|(?!training_args|optimizer|scheduler|scaler|rng_state).*\.(bin|pt|pth)"
    r"|(adapter_|generation_)?config\.json",
    "tokenizer": r"(tokenizer|tekken|vocab|merges|special_tokens_map|added_tokens).*|.*\.(model|tiktoken)",
    "template": r".*\.jinja|chat_template\.json",
}
# What loading fetches anyway. A repository's card, and copies of its weights in other formats, are not downloaded.
_HUB_FILES = ["config.json", "adapter_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_HUB_WEIGHTS = (["model*.safetensors", "adapter_model.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class ModelIdentity:
    """Hashes of the three things that decide what a model does with a text."""

    weights: str
    tokenizer: str
    template: str

    @classmethod
    def of_checkpoint(cls, name: str, revision: str | None = None, *, loaded: bool = False) -> "ModelIdentity":
        """From the files of a folder or of a repository on the Hub, and those of an adapter's base.

        If the model is `loaded` already, its files are in the cache, and the Hub's may be newer.
        """
        is_local = name and Path(name).is_dir()
        folder, files = (Path(name), files_in(Path(name))) if is_local else _fetched(name, revision, loaded)
        if not files:
            return cls(name, "", "")
        base = base_of(str(folder))
        return cls.of_files(files, vars(cls.of_checkpoint(base)) if base else {})

    @classmethod
    def of_files(cls, files: list[Path], inherited: dict[str, str]) -> "ModelIdentity":
        return cls(
            **{
                part: fingerprint([file_hash(f) for f in files if re.fullmatch(names, f.name)], inherited.get(part))
                for part, names in _FILES.items()
            }
        )

    @classmethod
    def of_loaded(cls, model: Any, tokenizer: Any) -> "ModelIdentity":
        """It leaves out the config, which gains fields and a version with every release of `transformers`."""
        return cls.with_tokenizer(fingerprint(weights_hash(model), adapter_scales(model)), tokenizer)

    @classmethod
    def with_tokenizer(cls, weights: str, tokenizer: Any) -> "ModelIdentity":
        special = [getattr(tokenizer, f"{role}_token", None) for role in ("bos", "eos", "sep", "cls")]
        return cls(weights, fingerprint(tokenizer.get_vocab(), special), fingerprint(tokenizer.chat_template))

    def settings(self, role: str) -> Settings:
        """The three as separate facts, so that a message can say which has changed."""
        parts = {f"set of {role} weights": self.weights, f"{role} tokenizer": self.tokenizer}
        return Settings(parts | {f"{role} chat template": self.template})


def base_of(name: str) -> str | None:
    """The model under the adapter in the folder `name`, if it holds one."""
    if not Path(name, "adapter_config.json").is_file():
        return None
    base = json.loads(Path(name, "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    return base if base and Path(base).resolve() != Path(name).resolve() else None


def file_hash(file: Path) -> str:
    status = file.stat()
    return _file_hash(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")) if file.is_file())


def weights_hash(model: Any, without: Any = None) -> str:
    """Of every value of a loaded model, whatever its device, and whether or not it was widened to float32."""
    skipped = {id(weight) for weight in without.parameters()} if without else set()
    digest = xxhash.xxh3_128()
    named = [(name, weight) for name, weight in model.state_dict(keep_vars=True).items() if id(weight) not in skipped]
    for weight in saved_weights(model, named):
        for values in weight.flatten().split(_VALUES_AT_ONCE):
            digest.update(values.cpu().float().numpy())
    return digest.hexdigest()


def saved_weights(model: Any, named: Iterable[tuple[str, Any]]) -> Iterator[Any]:
    """The tensors themselves, even those that are offloaded."""
    align_module_device = import_module("accelerate.utils").align_module_device
    for name, weight in named:
        owner, _, own_name = name.rpartition(".")
        with align_module_device(model.get_submodule(owner)) if weight.is_meta else nullcontext():
            yield (getattr(model.get_submodule(owner), own_name) if weight.is_meta else weight).detach()


def adapter_scales(model: Any) -> list[Any]:
    return [module.scaling for module in model.modules() if hasattr(module, "lora_A")]


def _fetched(name: str, revision: str | None, cached: bool) -> tuple[Path, list[Path]]:
    """A model that cannot be found has no files. Loading it will say why."""
    for weights in _HUB_WEIGHTS:
        with suppress(OSError, ValueError):
            wanted = [*_HUB_FILES, *weights]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, local_files_only=cached))
            if found := [file for file in files_in(folder) if any(fnmatch(file.name, one) for one in weights)]:
                return folder, sorted([*found, *(file for file in files_in(folder) if file.name in _HUB_FILES)])
    return Path(name), []


@cache
def _file_hash(file: Path, *version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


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
