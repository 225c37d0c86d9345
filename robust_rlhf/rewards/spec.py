"""`as_reward`: from whatever names a reward, or a weighted sum of several, to a `Reward`."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import pydantic
import yaml

from robust_rlhf import rewards as kinds
from robust_rlhf import scoring
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FeatureSet, GivenFeatures
from robust_rlhf.io.importing import import_named, is_import_name, place_of, source_file, split_call
from robust_rlhf.rewards.function import FunctionReward, takes_texts
from robust_rlhf.rewards.judges import Grader, PairwiseJudge, RubricJudge, load_rubric
from robust_rlhf.scoring.notes import REWARD_FILE, CheckpointNotes, Penalty, Recipe, saved_spec, was_saved_here
from robust_rlhf.scoring.reward import NO_ROW, RAISED, Exchanges, Reward, Scored, Usage
from robust_rlhf.text.columns import plain_name
from robust_rlhf.text.conversation import Style, Text, style_of


class WeightedSum(Reward):
    """The sum of `rewards`, each times its weight.

    As in TRL, a function that gives None adds nothing. If a model or a judge fails on a text, the sum is missing too,
    since a zero in its place would be a made-up score.
    """

    name = "sum"

    def __init__(self, rewards: Iterable[Reward], weights: Iterable[float] | None = None) -> None:
        self.rewards = named_apart(rewards)
        try:
            given = [1.0] * len(self.rewards) if weights is None else list(map(float, weights))
        except (TypeError, ValueError):
            given = []
        if not self.rewards or len(given) != len(self.rewards) or not np.isfinite(given).all():
            raise ConfigError(f"A sum needs one number as the weight of each of its rewards: {list(self.rewards)}.")
        self.weights = dict(zip(self.rewards, given, strict=True))
        parts = self.rewards.values()
        self.may_abstain = all(part.may_abstain for part in parts)
        self.makes_calls = any(part.makes_calls for part in parts)
        self.step_separator = next((part.step_separator for part in parts if part.step_separator), None)
        self.spec = {"kind": "sum"}

    def evaluate(self, texts: Exchanges) -> Scored:
        scores, extras, overlong = {}, dict[str, list[Any]](), np.zeros(len(texts), bool)
        for name, part in self.rewards.items():
            own = texts.restyled("plain") if part.conversation_style == "plain" else texts
            scored = part.scored(own)
            scores[name], overlong = part.final_scores(scored, own), overlong | scored.too_long
            for key, values in scored.extras.items():
                if key == RAISED:
                    extras[key] = [one or other for one, other in zip(values, extras.get(key, values), strict=True)]
                else:
                    extras[f"{name}/{key}" if key in extras else key] = values
        missing = np.isnan(list(scores.values()))
        failed = missing[[not part.may_abstain for part in self.rewards.values()]].any(axis=0) | missing.all(axis=0)
        # No trainer would see what is left of the sum where a part lacks its row, or raises an error.
        failed |= missing.any(axis=0) & np.array(texts.columns.get(NO_ROW, False), bool)
        failed |= np.array(extras.get(RAISED, False), bool)
        parts = {name: np.where(failed, np.nan, self.weights[name] * np.nan_to_num(s)) for name, s in scores.items()}
        return Scored(np.sum(list(parts.values()), axis=0), parts, None, overlong, extras)

    @property
    def part_names(self) -> list[str]:
        return list(self.rewards)

    @property
    def components(self) -> list[Reward]:
        return [self, *(inner for part in self.rewards.values() for inner in part.components)]

    @property
    def conversation_style(self) -> Style | None:
        return "chat" if any(part.conversation_style == "chat" for part in self.rewards.values()) else None

    def style_for(self, prompt: Text) -> Style:
        styles = {part.style_for(prompt) for part in self.rewards.values()}
        return styles.pop() if len(styles) == 1 else style_of(prompt)

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for part in self.rewards.values() for note in part.notes()))

    def verify(self) -> None:
        for part in self.rewards.values():
            part.verify()

    def using(self, **usage: Unpack[Usage]) -> Self:
        return self._changed(rewards={name: part.using(**usage) for name, part in self.rewards.items()})

    def full_spec(self) -> dict[str, Any]:
        parts = {name: part.full_spec() | {"weight": self.weights[name]} for name, part in self.rewards.items()}
        return super().full_spec() | {"rewards": parts}

    def _settings(self) -> Any:
        return [(part.identity, self.weights[name]) for name, part in self.rewards.items()]


def named_apart(rewards: Iterable[Reward]) -> Mapping[str, Reward]:
    """The rewards by name. A name that is taken gets a number."""
    named: dict[str, Reward] = {}
    for number, reward in enumerate(rewards, 1):
        named[f"{reward.name}_{number}" if reward.name in named else reward.name] = reward
    return named


Spec = Reward | Callable[..., Any] | str | Path | Mapping[str, Any] | Sequence[Any]


def _checkpoint(model: str, **options: Any) -> Reward:
    return scoring.RewardModel.from_pretrained(model, **options)


def _function(
    function: Any, arguments: Mapping[str, Any] | None = None, file: str | None = None, **options: Any
) -> Reward:
    """A function, a factory of one, or a `Reward` or its class. A saved spec also has the `file` that it was in."""
    found, place = function, place_of(function)
    if isinstance(function, str):
        name, inline = split_call(function)
        arguments, located = {**inline, **(arguments or {})}, _located(name, file)
        found, place = import_named(located), (name, source_file(located))
    if inspect.isclass(found) and issubclass(found, Reward):
        found = found(**(arguments or {}))
    reward = found._changed() if isinstance(found, Reward) else FunctionReward(found, arguments=arguments, **options)
    if place and isinstance(options.get("tokenizer"), str | None):
        given = {"function": place[0], "file": place[1] and str(place[1]), "arguments": arguments, **options}
        reward.spec = {"kind": "function"} | {name: _portable(name, v, {}) for name, v in given.items() if v}
    return reward


def _located(name: str, file: str | None) -> str:
    """In the file that it was saved from. If that has moved, it is found from the working directory."""
    return f"{file}:{name.rpartition(':')[2]}" if file and Path(file).is_file() else name


# Each kind's maker, and the functions to which it hands its further options. A kind is imported when it is named.
KINDS: dict[str, Callable[[], tuple[Callable[..., Any], ...]]] = {
    "checkpoint": lambda: (_checkpoint, scoring.RewardModel.from_pretrained, scoring.RewardModel),
    "function": lambda: (_function, FunctionReward),
    "vllm": lambda: (partial(kinds.ServedReward, "vllm"),),
    "sglang": lambda: (partial(kinds.ServedReward, "sglang"),),
    "tei": lambda: (partial(kinds.ServedReward, "tei"),),
    "judge": lambda: (RubricJudge, Grader),
    "pairwise": lambda: (PairwiseJudge, Grader),
    "process": lambda: (kinds.ProcessReward,),
}
_NOT_OPTIONS = {"checkpoint": ("tokenizer", "name_or_path", "notes")}
_NOT_SAVED = ("budget", "trust_remote_code", "device", "device_map", "features")
# Among the defaults, the folder whose spec is being read, if someone else wrote it.
_FOREIGN = "foreign folder"


def as_reward(spec: Spec, *, features: GivenFeatures | None = (), **options: Any) -> Reward:
    """Make a `Reward`, which scores with `score(prompts, completions)` and is itself a TRL reward function.

    Args:
        spec: one of these.
            - A checkpoint's folder or Hub name, or a folder that `shape` wrote.
            - A reward function, or its name as "module:function", or a factory's as "module:factory(size=3)".
            - A mapping with a `kind` (checkpoint, function, vllm, sglang, tei, judge, pairwise, process or sum) and
              that kind's options, or the name of a YAML file that holds one.
            - A list of specs, which gives their sum.
            - A `Reward`, which is returned as it is.
        features: features of your own, for a saved penalty to measure, and for whatever examines the reward.
        options: further options of the kind, such as `head`, `name`, or `weights` for a list. A folder from
            elsewhere needs `trust_remote_code` to run code that came with it, or to send texts to a server.

    Examples:
        ```python
        total = as_reward([other_reward, "out/rm"], weights=[1.0, 0.2])
        total.score(prompts, completions)
        ```
    """
    shared: dict[str, Any] = {name: options.pop(name) for name in ("budget", "trust_remote_code") if name in options}
    return load_reward(spec, shared | {"features": FeatureSet.of(features)}, options)


def load_reward(spec: Spec, defaults: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> Reward:
    """`defaults` go to every reward in `spec` whose kind has such an option. `options` must all apply."""
    options, features = dict(options or {}), defaults.get("features")
    if hasattr(spec, "name_or_path") and hasattr(spec, "config"):
        tokenizer = options.pop("tokenizer", None) or scoring.load_tokenizer(str(spec.name_or_path))
        own: dict[str, Any] = {
            "name": Path(str(spec.name_or_path)).name or "reward_model",
            "notes": CheckpointNotes.beside(spec.config),
            "features": features,
        }
        return scoring.RewardModel(spec, tokenizer, **own | options)
    if isinstance(spec, Reward):
        if options.keys() - {"name"}:
            raise ConfigError(f"{spec.name} is a reward already, so it takes no options such as {next(iter(options))}.")
        return (spec._changed(**options) if options else spec).with_features(features)
    given = _as_mapping(spec) | options
    kind, name = plain_name(given.pop("kind", "")), given.pop("name", None)
    fitted_to = given.pop("fitted_to", {})
    if isinstance(spec, str | Path) and saved_spec(spec) and not was_saved_here(spec):
        defaults = {_FOREIGN: Path(spec).resolve(), **defaults}
    if _FOREIGN in defaults and not defaults.get("trust_remote_code"):
        _require_harmless(given, defaults[_FOREIGN])
    shaping = {key: given.pop(key) for key in ("penalty", "shapings") if key in given}
    if kind not in (*KINDS, "sum"):
        raise ConfigError(f"A reward's `kind` is one of {', '.join([*KINDS, 'sum'])}, not {kind!r}.")
    reward = _sum(defaults, **given) if kind == "sum" else _made(kind, given, defaults)
    if name or (kind not in ("checkpoint", "function", "sum")):
        reward.name = name or Path(given["model"]).name
    reward = reward.with_features(features)
    if shaping:
        reward.penalty = pydantic.TypeAdapter(Penalty | None).validate_python(shaping.get("penalty"))
        reward.shapings = pydantic.TypeAdapter(tuple[Recipe, ...]).validate_python(shaping.get("shapings", ()))
        reward.feature_set.require(reward.penalty.features_to_supply if reward.penalty else [])
    if fitted_to and (changed := [part for part, now in reward.contents.items() if fitted_to.get(part, now) != now]):
        raise ConfigError(
            f"{changed[0]} has changed since the penalty of {reward.name} was fitted to it, so the penalty may now be "
            "a bias of its own. Run `shape` again on the changed reward."
        )
    return reward


def names_checkpoint(name: str) -> bool:
    return _as_mapping(name) == {"kind": "checkpoint", "model": name}


def _require_harmless(given: Mapping[str, Any], folder: Path) -> None:
    """A spec that someone else wrote may name reward functions that the user has anyway, and no server."""
    wanted = [f"{name} {given[name]}" for name in ("url", "trust_remote_code") if given.get(name)]
    if "function" in given and not _is_users_own(given, folder):
        wanted.append(f"the code {given['function']}")
    if wanted:
        raise ConfigError(
            f"You did not save {folder / REWARD_FILE} in that place, and it asks for {wanted[0]}. Read it, and if you "
            "trust it, pass --trust_remote_code (in Python, `as_reward(folder, trust_remote_code=True)`)."
        )


def _is_users_own(given: Mapping[str, Any], folder: Path) -> bool:
    name, inline = split_call(str(given["function"]))
    name = _located(name, given.get("file"))
    if re.fullmatch(r"trl\.rewards[\w.]*:\w+", name) and not source_file(name):
        return True
    module = name.rpartition(":")[0]
    place = Path(module if module.endswith(".py") else module.replace(".", "/"))
    # A file in the Hub's cache is a link that leads out of its folder.
    if inline or given.get("arguments") or (place.parent.resolve() / place.name).is_relative_to(folder):
        return False
    found = import_named(name)
    return issubclass(found if inspect.isclass(found) else type(found), Reward) or takes_texts(found)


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
    if is_import_name(text):
        return {"kind": "function", "function": text}
    if "://" in text:
        raise ConfigError("An address alone does not name a reward. Give a YAML file with `kind`, `url` and `model`.")
    if Path(text).suffix.lower() in (".yaml", ".yml", ".json") and not Path(text).is_dir():
        try:
            described = yaml.safe_load(Path(text).read_bytes())
        except yaml.YAMLError as error:
            raise ConfigError(f"{text} is not YAML: {error}") from error
        return {"name": Path(text).stem} | _as_mapping(described)
    return saved_spec(text) or {"kind": "checkpoint", "model": text}


def _made(kind: str, given: dict[str, Any], defaults: Mapping[str, Any]) -> Reward:
    makers = KINDS[kind]()
    parameters = {n: p for maker in reversed(makers) for n, p in inspect.signature(maker).parameters.items()}
    known = [name for name in parameters if name not in ("options", *_NOT_OPTIONS.get(kind, ()))]
    if unknown := [name for name in given if name not in known]:
        raise ConfigError(f"A {kind} reward has no option `{unknown[0]}`. It has: {', '.join(sorted(known))}.")
    if missing := [name for name in known if parameters[name].default is inspect.Parameter.empty and name not in given]:
        raise ConfigError(f"A {kind} reward needs `{missing[0]}`.")
    options = {name: value for name, value in defaults.items() if name in known} | given
    reward = makers[0](**options)
    if kind != "function":
        reward.spec = {"kind": kind} | {n: _portable(n, v, options) for n, v in options.items() if n not in _NOT_SAVED}
    return reward


def _portable(name: str, value: Any, options: Mapping[str, Any]) -> Any:
    """The value of an option, in a form that means the same in another working directory."""
    if name == "rubric" and value is not None:
        return [asdict(item) for item in load_rubric(value)]
    is_local = name in ("checkpoint", "tokenizer") or (name == "model" and not options.get("url"))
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
