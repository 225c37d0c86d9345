"""Crome for `augment crome` and `run`: its flags, and the check of its pairs before anything trains on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from datasets import Dataset

from robust_rlhf.augment.crome import CromeOptions, Screening, oracle_cost
from robust_rlhf.augment.generated import Row, as_dataset
from robust_rlhf.data.pairs import read_pairs
from robust_rlhf.flags import option
from robust_rlhf.pipeline.oracle_flags import OracleFlags
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.shortcuts.check import check


@dataclass(kw_only=True)
class CromeFlags(OracleFlags):
    oracle_pairs: int | None = option(None, "The most pairs to show the oracle.")
    oracle_prompts: str | None = option(None, "A YAML file of instructions that replace ours, by stage.")
    rewrite: Literal["answers", "spans"] = option(
        CromeOptions.rewrite, "Whole answers, as in the paper, or a few words at a time, which a small oracle can do."
    )
    min_pass_rate: float = option(
        CromeOptions.min_pass_rate, "Give up an attribute if less than this share of its first span edits pass."
    )
    attributes: int = option(CromeOptions.attributes, "Attributes for each question.")
    elements: int = option(CromeOptions.elements, "Causal elements for each attribute.")
    neutrals: list[str] | None = option(
        None, "irrelevant_query, aligned, paraphrase, foreign_answers, or a perturbation such as misspelling_ties."
    )
    neutral_ratio: float = option(1.0, "Pairs of each kind that needs no model, for each original, before the filter.")
    tau: float = option(
        CromeOptions.tau, "Keep a pair if the baseline's probability is further than this from its label."
    )

    def count_oracle_calls(self, pairs: Dataset, budget: CallBudget, seed: int) -> None:
        for cost in oracle_cost(pairs, self.crome_options(), seed).values() if self.oracle_url else ():
            budget.add(cost.calls, cost.prompt_tokens + cost.reply_tokens, paid=True)

    def crome_options(self) -> CromeOptions:
        return CromeOptions(
            attributes=self.attributes,
            elements=self.elements,
            neutrals=self.neutrals,
            neutral_ratio=self.neutral_ratio,
            tau=self.tau,
            oracle_pairs=self.oracle_pairs,
            attempts=self.oracle_attempts,
            max_tokens=self.oracle_max_tokens,
            prompts=self.oracle_prompts,
            rewrite=self.rewrite,
            min_pass_rate=self.min_pass_rate,
        )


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
