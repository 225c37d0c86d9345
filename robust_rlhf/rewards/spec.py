"""`as_reward`: from whatever names a reward to a `Reward`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pydantic
import yaml
from torch import nn

from robust_rlhf.columns import plain_name
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.registry import active_features
from robust_rlhf.features.surface import require_features, taking_features
from robust_rlhf.importing import import_named, is_import_name
from robust_rlhf.rewards.function import FunctionReward
from robust_rlhf.rewards.grader import Grader
from robust_rlhf.rewards.judge import RubricJudge
from robust_rlhf.rewards.pairwise import PairwiseJudge
from robust_rlhf.rewards.process import ProcessReward
from robust_rlhf.rewards.rubric import load_rubric
from robust_rlhf.rewards.served import PROTOCOLS, ServedReward
from robust_rlhf.rewards.weighted import WeightedSum
from robust_rlhf.scoring.checkpoint_metadata import Recipe
from robust_rlhf.scoring.loading import load_tokenizer
from robust_rlhf.scoring.penalty import Penalty
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_file import saved_spec
from robust_rlhf.scoring.reward_model import RewardModel

Spec = Reward | Callable[..., Any] | str | Path | Mapping[str, Any] | Sequence[Any]


def _checkpoint(model: str, **options: Any) -> Reward:
    return RewardModel.from_pretrained(model, **options)


def _function(function: Any, **options: Any) -> Reward:
    """The name of a function, or of a `Reward` or its class."""
    found = import_named(function) if isinstance(function, str) else function
    if inspect.isclass(found) and issubclass(found, Reward):
        found = found()
    if isinstance(found, Reward):
        return found._changed(spec={"kind": "function", "function": function})
    return FunctionReward(function, **options)


# Each kind's maker, and the functions to which it hands its further options.
KINDS: dict[str, tuple[Callable[..., Reward], ...]] = {
    "checkpoint": (_checkpoint, RewardModel.from_pretrained, RewardModel),
    "function": (_function, FunctionReward),
    **{server: (partial(ServedReward, server),) for server in PROTOCOLS},
    "judge": (RubricJudge, Grader),  # type: ignore[dict-item]
    "pairwise": (PairwiseJudge, Grader),  # type: ignore[dict-item]
    "process": (ProcessReward,),
}
_NOT_OPTIONS = {"checkpoint": ("tokenizer", "name_or_path")}
_NOT_SAVED = ("budget", "trust_remote_code", "device", "device_map")


@taking_features
def as_reward(spec: Spec, *, features: Sequence[Any] = (), **options: Any) -> Reward:
    """Make a `Reward`, which scores with `score(prompts, completions)` and is itself a TRL reward function.

    Args:
        spec: one of these.
            - A checkpoint's folder or Hub name, or a folder that `shape` wrote.
            - A TRL reward function, or its name as "module:function".
            - A mapping with a `kind` (checkpoint, function, vllm, sglang, tei, judge, pairwise, process or sum) and
              that kind's options, or the name of a YAML file that holds one.
            - A list of specs, which gives their sum.
            - A `Reward`, which is returned as it is.
        features: the features of your own that a saved penalty measures.
        options: further options of the kind, such as `head`, `name`, or `weights` for a list.

    Examples:
        ```python
        total = as_reward([other_reward, "out/rm"], weights=[1.0, 0.2])
        total.score(prompts, completions)
        ```
    """
    shared: dict[str, Any] = {name: options.pop(name) for name in ("budget", "trust_remote_code") if name in options}
    return load_reward(spec, shared, options)


def load_reward(spec: Spec, defaults: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> Reward:
    """`defaults` go to every reward in `spec` whose kind has such an option. `options` must all apply."""
    options = dict(options or {})
    if isinstance(spec, nn.Module):
        tokenizer = options.pop("tokenizer", None) or load_tokenizer(str(spec.name_or_path))
        return RewardModel(spec, tokenizer, **options)
    if isinstance(spec, Reward):
        if options.keys() - {"name"}:
            raise ConfigError(f"{spec.name} is a reward already, so it takes no options such as {next(iter(options))}.")
        return spec._changed(**options) if options else spec
    given = _as_mapping(spec) | options
    kind, name = plain_name(given.pop("kind", "")), given.pop("name", None)
    shaping = {key: given.pop(key) for key in ("penalty", "shapings") if key in given}
    if kind not in (*KINDS, "sum"):
        raise ConfigError(f"A reward's `kind` is one of {', '.join([*KINDS, 'sum'])}, not {kind!r}.")
    reward = _sum(defaults, **given) if kind == "sum" else _made(kind, given, defaults)
    if name or (kind not in ("checkpoint", "function", "sum")):
        reward.name = name or Path(given["model"]).name
    if shaping:
        reward.penalty = pydantic.TypeAdapter(Penalty | None).validate_python(shaping.get("penalty"))
        reward.shapings = pydantic.TypeAdapter(tuple[Recipe, ...]).validate_python(shaping.get("shapings", ()))
        require_features(reward.penalty.features_to_supply if reward.penalty else [])
    return reward.with_features(active_features())


def names_checkpoint(name: str) -> bool:
    return _as_mapping(name) == {"kind": "checkpoint", "model": name}


def _as_mapping(spec: Any) -> dict[str, Any]:
    if isinstance(spec, Mapping):
        return {plain_name(key): value for key, value in spec.items()}
    if callable(spec):
        return {"kind": "function", "function": spec}
    if isinstance(spec, list | tuple):
        return {"kind": "sum", "rewards": spec}
    if not isinstance(spec, str | Path):
        raise ConfigError(f"A {type(spec).__name__} does not name a reward.")
    text = str(spec)
    if "://" in text:
        raise ConfigError("An address alone does not name a reward. Give a YAML file with `kind`, `url` and `model`.")
    if is_import_name(text):
        return {"kind": "function", "function": text}
    if Path(text).suffix.lower() in (".yaml", ".yml", ".json") and not Path(text).is_dir():
        try:
            described = yaml.safe_load(Path(text).read_bytes())
        except yaml.YAMLError as error:
            raise ConfigError(f"{text} is not YAML: {error}") from error
        return {"name": Path(text).stem} | _as_mapping(described)
    return saved_spec(text) or {"kind": "checkpoint", "model": text}


def _made(kind: str, given: dict[str, Any], defaults: Mapping[str, Any]) -> Reward:
    make = KINDS[kind][0]
    parameters = {n: p for maker in reversed(KINDS[kind]) for n, p in inspect.signature(maker).parameters.items()}
    known = [name for name in parameters if name not in ("options", *_NOT_OPTIONS.get(kind, ()))]
    if unknown := [name for name in given if name not in known]:
        raise ConfigError(f"A {kind} reward has no option `{unknown[0]}`. It has: {', '.join(sorted(known))}.")
    if missing := [name for name in known if parameters[name].default is inspect.Parameter.empty and name not in given]:
        raise ConfigError(f"A {kind} reward needs `{missing[0]}`.")
    options = {name: value for name, value in defaults.items() if name in known} | given
    reward = make(**options)
    if kind != "function":
        reward.spec = {"kind": kind} | {n: _portable(n, v, options) for n, v in options.items() if n not in _NOT_SAVED}
    return reward


def _portable(name: str, value: Any, options: Mapping[str, Any]) -> Any:
    """The value of an option, in a form that means the same in another working directory."""
    if name == "rubric" and value is not None:
        return [asdict(item) for item in load_rubric(value)]
    is_local = name == "checkpoint" or (name == "model" and not options.get("url"))
    return str(Path(value).resolve()) if is_local and value and Path(value).is_dir() else value


def _sum(defaults: Mapping[str, Any], rewards: Any = (), weights: Any = None, **unknown: Any) -> Reward:
    """`rewards` is a list of specs, or maps names to them. A spec that is a mapping may hold its `weight`."""
    if unknown or isinstance(rewards, str):
        raise ConfigError("A sum has only `rewards`, which is a list or a mapping, and `weights`.")
    parts, own_weights = [], []
    for name, spec in rewards.items() if isinstance(rewards, Mapping) else ((None, spec) for spec in rewards):
        spec = _as_mapping(spec) if isinstance(spec, Mapping) else spec
        own_weights.append(spec.pop("weight", 1.0) if isinstance(spec, dict) else 1.0)
        parts.append(load_reward(spec, defaults, {"name": name} if name else None))
    return WeightedSum(parts, own_weights if weights is None else weights)
