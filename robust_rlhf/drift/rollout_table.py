"""Rollouts as one table, from a log or from a running trainer.

Its columns are `step`, `prompt` (a hash that the rollouts of a group share), `asked` (the user's last turn),
`answer`, `reasoning`, any of `reward` and `advantage`, `rewards/NAME` for each named reward, and the features.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from robust_rlhf.conversation import Text, last_user_turn, spaced_text
from robust_rlhf.features.surface import BUILT_IN, OTHER_COLUMNS, FeatureSet, measure

REWARDS = "rewards/"
_NO_FEATURES = OTHER_COLUMNS | {"step", "asked", "reasoning", "advantage"}
_NO_FEATURES |= {"kl_per_token", "win_rate", "length_controlled_win_rate", "proxy_from_shortcuts"}
_ASKED_CHARACTERS = 2000
_MAX_BATCH_GROUP = 64
_MIN_BATCH_GROUP = 8


def features_among(columns: Iterable[str]) -> list[str]:
    """The features are measured when a table is made, so that nothing later needs to know which there are."""
    return [name for name in columns if name not in _NO_FEATURES and not name.startswith(REWARDS)]


def answer_table(prompts: Sequence[Text], completions: Sequence[Text], features: FeatureSet = BUILT_IN) -> pd.DataFrame:
    """The features of each completion, and its `words`, which leave out its reasoning."""
    table = pd.DataFrame(measure(prompts, completions, features.names, features), columns=features.names)
    return table.assign(words=np.expm1(table["length"]).round())


def asked_in(prompt: Text) -> str:
    """Of a long one its end, since a prompt that was logged as text starts with instructions that all share."""
    return last_user_turn(prompt)[-_ASKED_CHARACTERS:]


def texts_of(prompts: Sequence[Text], completions: Sequence[Text]) -> dict[str, Sequence[str]]:
    """The columns `asked`, `answer` and `reasoning`."""
    answers, reasoning = zip(*map(spaced_text, prompts, completions), strict=True)
    return {"asked": list(map(asked_in, prompts)), "answer": answers, "reasoning": reasoning}


class Groups:
    """Sets of rollouts that are compared with each other, and sums over them."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = pd.factorize(labels)[0]
        self.sizes = np.bincount(self.labels)
        rows = np.arange(len(labels))
        self.members = sparse.csr_array((np.ones(len(rows)), (self.labels, rows)), (len(self.sizes), len(rows)))

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Less the mean of each row's group."""
        return values - ((self.members @ values).T / self.sizes).T[self.labels]


def prompt_groups(table: pd.DataFrame) -> np.ndarray:
    """A number for each row, which is the same for one step's answers to one prompt."""
    return table.groupby(["step", "prompt"], sort=False).ngroup().to_numpy()


def has_groups(table: pd.DataFrame) -> bool:
    """True for GRPO and RLOO. PPO has one answer to a prompt, and a log may keep only one."""
    return bool(table.duplicated(["step", "prompt"], keep=False).mean() >= 0.5)


def compared_together(table: pd.DataFrame) -> np.ndarray:
    """A prompt's group where there are such, or else neighbours in time. `table` is in the order of steps."""
    if has_groups(table):
        labels = prompt_groups(table)
    elif len(table) >= _MIN_BATCH_GROUP * table["step"].nunique():
        labels = pd.factorize(table["step"])[0]
    else:
        labels = np.arange(len(table)) // _MIN_BATCH_GROUP
    # The exact test costs the square of a group's size.
    part = pd.Series(labels).groupby(labels).cumcount().to_numpy() // _MAX_BATCH_GROUP
    return pd.factorize(labels * (part.max() + 1) + part)[0]


def thinned(table: pd.DataFrame, rollouts: int, characters: int) -> pd.DataFrame:
    """In the order of steps, and within about these limits: the first and last groups, and a sample of the others.

    The sample goes by a hash, so thinning a growing table again and again favours no part of the run.
    """
    table = table.sort_values("step", kind="stable", ignore_index=True)
    size = (table["answer"].str.len() + table["reasoning"].str.len()).mean()
    most = int(min(rollouts, characters / max(size, 1)))
    if len(table) <= most:
        return table
    lot = pd.util.hash_pandas_object(table[["step", "prompt"]], index=False).to_numpy()
    in_time, end = lot[np.lexsort([lot, table["step"]])], min(most // 4, 512)
    ends = np.isin(lot, np.concatenate([in_time[:end], in_time[-end:]]))
    others = np.sort(lot[~ends])[: max(most - ends.sum(), 0)]
    return table[ends | np.isin(lot, others)].reset_index(drop=True)
