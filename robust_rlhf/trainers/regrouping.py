"""Runs several of an optimizer step's accumulated batches as one, where they fit, with the same gradient."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset

from robust_rlhf.scoring.layout import BatchPlan
from robust_rlhf.scoring.processes import from_each


def padded_pair_size(pairs: Any, max_length: int | None) -> int | None:
    """The tokens of the longest pair, padded, which stock TRL must find room for. None for a stream."""
    if not isinstance(pairs, Dataset) or not {"chosen_ids", "rejected_ids"} <= set(pairs.column_names):
        return None
    names = [name for name in ("prompt_ids", "chosen_ids", "rejected_ids") if name in pairs.column_names]
    lengths = {name: pc.list_value_length(pairs.with_format("arrow")[name][:]) for name in names}
    answers = pc.max_element_wise(lengths["chosen_ids"], lengths["rejected_ids"])
    longest = pc.max(pc.add(answers, lengths.get("prompt_ids", 0))).as_py()
    return 2 * min(longest, max_length or longest)


def groups_within(budget: int, plans: Sequence[BatchPlan | None], share: bool, answers: bool) -> list[range]:
    """Runs of neighbouring batches. Every process must call it, and gets the same: TRL gathers after each pass.

    Args:
        plans: None for a batch that must run alone.
        answers: the completions are padded again for the output layer, as in DPO.
    """

    def fits(group: Sequence[BatchPlan | None]) -> bool:
        known = [plan for plan in group if plan]
        # A pair's weight in the step depends on the size of its batch.
        if len(known) < len(group) or len({len(plan.lengths) for plan in known}) > 1:
            return False
        padded = sum(len(plan.lengths) for plan in known) * max(plan.answer_width for plan in known)
        return max(sum(len(plan.layout(share).sources) for plan in known), padded * answers) <= budget

    def furthest(start: int) -> int:
        return next((end for end in range(start + 1, len(plans)) if not fits(plans[start : end + 1])), len(plans))

    ends = [min(each) for each in zip(*from_each([furthest(start) for start in range(len(plans))]), strict=True)]
    cuts = [0]
    while cuts[-1] < len(plans):
        cuts.append(ends[cuts[-1]])
    return [range(start, end) for start, end in pairwise(cuts)]
