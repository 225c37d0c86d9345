"""The usual names of splits, and the errors that ask which split is meant."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from robust_rlhf.columns import plain_name, words
from robust_rlhf.errors import DataError

_NAMES = {
    "train": "train training trainset",
    "validation": "validation valid val valset dev devset eval evaluation",
    "test": "test testing testset heldout held_out holdout hold_out",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_COLUMNS = {"split", "data_split", "dataset_split", "partition", "set"}


def split_kind(name: object) -> str | None:
    """The standard name of the split that `name` stands for, if it is a usual name of one."""
    return _KINDS.get(plain_name(name))


def kind_of_part(name: object) -> str | None:
    """`split_kind`, also of a name that goes on, as `valid2` and `test_prefs` do."""
    return split_kind(name) or split_kind("".join(words(name)[:1]))


def marked_split(row: Mapping[str, Any]) -> str | None:
    """The split that a row's own column gives it, if it has one. What is not marked as held out is for training."""
    column = next((name for name in row if plain_name(name) in _COLUMNS), None)
    return column and (kind_of_part(row[column]) or "train")


class SplitError(DataError):
    """The split is unclear. Each of `choices` would settle it, as the value of `flag` if a flag named the split."""

    def __init__(self, problem: str, choices: Sequence[str] = (), flag: str | None = None) -> None:
        if flag:
            advice = f"Choose with {' or '.join(f'`{flag} {shlex.quote(choice)}`' for choice in choices)}"
        else:
            advice = f"Name one file, or give one of these as the split: {', '.join(map(repr, choices))}"
        super().__init__(f"{problem}. {advice}." if choices else problem)
        self.problem, self.choices = problem, choices


class MissingSplitError(SplitError):
    """Nothing has the split's name."""


class AmbiguousSplitError(SplitError):
    """Several things have the split's name."""


@contextmanager
def split_named_by(flag: str) -> Iterator[None]:
    """Make the hints in the block name `flag`, which is where this split's name came from."""
    try:
        yield
    except SplitError as error:
        raise type(error)(error.problem, error.choices, flag) from error
