"""What users program against, as it is in the code: arguments, members, flags, named values and metric keys."""

import argparse
import dataclasses
import inspect
import pkgutil
from contextlib import suppress
from typing import get_args, get_type_hints
from unittest import mock

import trl
from datasets import Dataset

import robust_rlhf
from robust_rlhf.auditing.audit import BIASES
from robust_rlhf.cli.main import main
from robust_rlhf.features.surface import BUILT_IN
from robust_rlhf.pipeline.repairs.base import built_in
from robust_rlhf.rewards.spec import KINDS
from tests import tiny


def members(name):
    """Each public member of a class with its arguments, or a function's arguments and the members of its result."""
    thing = pkgutil.resolve_name(name)
    if inspect.isclass(thing):
        return _members(thing)
    returned = get_type_hints(thing).get("return")
    results = (kind for kind in (returned, *get_args(returned)) if inspect.isclass(kind) and _is_ours(kind))
    return {"()": arguments(thing)} | {f"().{n}": one for kind in results for n, one in _members(kind).items()}


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def flags(command):
    """Each flag of a command, with its choices if it has any."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
        main([*command.split(), "--help_all"])
    return {flag: list(one.choices or []) for one in shown.call_args.args[0]._actions for flag in one.option_strings}


def values():
    return {"biases": list(BIASES), "repairs": list(built_in()), "kinds": list(KINDS), "features": BUILT_IN.names}


def metrics(folder):
    """The keys that a reward model's training and then a policy's log."""
    pairs = {"train_dataset": tiny.pairs(32), "eval_dataset": tiny.pairs(16, seed=1)}
    args = tiny.reward_args(folder, num_train_epochs=2, logging_steps=2, eval_strategy="epoch", augment=["verbosity"])
    reward = robust_rlhf.RobustRewardTrainer(tiny.classifier(), args, **pairs, processing_class=tiny.tokenizer())
    reward.train()
    rm = robust_rlhf.RewardModel(reward.model, tiny.tokenizer())
    args = tiny.args(trl.GRPOConfig, folder, max_steps=2, logging_steps=1, num_generations=4, max_completion_length=12)
    prompts = Dataset.from_dict({"prompt": [f"Q{number}?" for number in range(8)]})
    policy = trl.GRPOTrainer(tiny.policy(), [rm], args, prompts, processing_class=tiny.tokenizer())
    robust_rlhf.DriftCallback(judge=rm, pushback_questions=8).attach(policy)
    policy.train()
    return sorted({key for trainer in (reward, policy) for row in trainer.state.log_history for key in row})


def _members(thing):
    found = dict.fromkeys(_own_fields(thing), [])  # noqa: RUF024
    for kind in filter(_is_ours, reversed(thing.__mro__)):
        for name in (name for name in vars(kind) if not name.startswith("_") or name in ("__init__", "__call__")):
            member = inspect.getattr_static(thing, name)
            found[name] = (
                arguments(getattr(thing, name)) if inspect.isfunction(member) or isinstance(member, classmethod) else []
            )
    if dataclasses.is_dataclass(thing) and not all(map(_is_ours, thing.__mro__[:-1])):
        # The other fields are TRL's, and follow its releases.
        found["__init__"] = [[n, "KEYWORD_ONLY", d] for n, _, d in found["__init__"] if n in _own_fields(thing)]
    return found


def _is_ours(kind):
    return kind.__module__.startswith("robust_rlhf")


def _own_fields(thing):
    return [name for kind in filter(_is_ours, thing.__mro__) for name in inspect.get_annotations(kind)]
