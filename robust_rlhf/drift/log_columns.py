"""Which column of a rollout log holds what."""

from collections.abc import Iterable, Mapping

from robust_rlhf.columns import find_column, plain_name, words
from robust_rlhf.errors import ConfigError, DataError

ROLES = ("completion", "prompt", "step", "reward", "advantage", "group")
_REWARD_WORDS = {"reward", "rewards", "score", "penalty", "bonus", "orm", "rm", "func", "fn"}
# Numbers that describe a rollout or its task. One of these would be blamed for whatever the real reward pays for.
_NO_REWARD_WORDS = {
    *"id ids idx index unnamed epoch step seed rank time timestamp runtime entropy kl logp logps logprob".split(),
    *"logprobs len length lengths tokens words num count turns gts gt truth solution answer pred label".split(),
}


def is_log_column(name: str) -> bool:
    return any(_usual([name], role) for role in ROLES)


def _usual(names: Iterable[str], role: str) -> str | None:
    return find_column(names, "logged prompt" if role == "prompt" else role, plural=True)


def find_roles(names: Iterable[str], given: Mapping[str, str], where: str) -> dict[str, str]:
    """The column of each role that the log has. `given` names those that would not be recognised."""
    if unknown := [role for role in given if role not in ROLES]:
        raise ConfigError(f"{unknown[0]!r} is no role in a rollout log. Choose from {', '.join(ROLES)}.")
    names = list(names)
    roles = {role: column_named(name, names, where) for role, name in given.items()}
    for role in ROLES:
        if role not in roles and (found := _usual([name for name in names if name not in roles.values()], role)):
            roles[role] = found
    if "completion" not in roles:
        raise DataError(
            f"{where}: none of the columns {names} is known to hold the policy's text. If this is a log of "
            "rollouts, name the column with `--columns completion=NAME`."
        )
    return roles


def column_named(name: str, names: list[str], where: str) -> str:
    found = [column for column in names if column == name] or [c for c in names if plain_name(c) == plain_name(name)]
    if not found:
        raise DataError(f"{where}: there is no column {name!r}. Choose from {names}.")
    return found[0]


def may_be_reward(name: str) -> bool:
    parts = set(words(name))
    return bool(parts & _REWARD_WORDS or not parts & _NO_REWARD_WORDS)
