"""The check of Crome's pairs before anything trains on them."""

from collections.abc import Sequence

from robust_rlhf.augment.crome import Screening
from robust_rlhf.augment.generated import Row, as_dataset
from robust_rlhf.data.pairs import read_pairs
from robust_rlhf.shortcuts.check import check


def screen_pairs(pairs: Sequence[Row]) -> Screening:
    """`check`, which also mines the labels for marks as `discover` does. An oracle's own habits show up as such."""
    checked = check(*read_pairs(as_dataset(pairs)))
    warnings = [f"{found.name}: {found.detail}" for found in checked.findings if found.status == "warning"]
    teaching: list[int | str] = []
    for found in checked.marks:
        won, lost = found.labels.chosen_ids, found.labels.rejected_ids
        warnings.append(f"{found.mark} is on the winner of {len(won)} pairs, and on the loser of {len(lost)}.")
        teaching += max(won, lost, key=len)[min(len(won), len(lost)) :]
    return Screening(warnings, list(map(str, teaching)))
