"""Putting a run's best repair to the test: on the test pairs and, where they are too few, on folds of the others."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pandas as pd
from datasets import Dataset, concatenate_datasets

from robust_rlhf.data.splits import group_keys, split_rows
from robust_rlhf.errors import DataError, ModelError
from robust_rlhf.pipeline.outcomes import Affordability, affordability, decide, seems_better
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.report.repair_results import BASELINE, MIN_PROMPTS, FreshAttack, Verdict
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.evaluation import EditedPairs, Evaluation, RepairEvaluator

logger = logging.getLogger(__name__)

FOLDS = 3
_SMALL_TEST = 400


@dataclass
class HeldOutPart:
    """One part's pairs with their edits, and the margins of each model that has been scored on them."""

    edited: EditedPairs
    evaluate: RepairEvaluator
    margins: dict[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def of(cls, context: RepairContext, part: str, directions: Mapping[str, int]) -> "HeldOutPart":
        states = PairStates(context.baseline, context.parts[part])
        edited = EditedPairs(states.rows, directions, context.marks, context.args.seed)
        baseline, gaps = edited.margins(context.baseline), context.gaps(states) * pd.Series(directions, dtype=float)
        return cls(edited, RepairEvaluator(states.rows, gaps[list(directions)], baseline), {BASELINE: baseline})

    def score(self, name: str, reward: Reward) -> Evaluation:
        if name not in self.margins:
            self.margins[name] = self.edited.margins(reward)
        return self.evaluate(self.margins[name])


def count_prompts(*parts: Dataset) -> int:
    """Parts that were split by user may share prompts, and each counts once."""
    return len(set(group_keys(concatenate_datasets(list(parts)))))


class RepairTest:
    """`held_out` has the `validation` and `test` parts, and `rebuild` makes a named arm again in a fold's context."""

    def __init__(
        self,
        context: RepairContext,
        held_out: Mapping[str, HeldOutPart],
        directions: Mapping[str, int],
        target: str | None,
        rebuild: Callable[[RepairContext, str], Reward],
    ) -> None:
        self.context, self.directions, self.target, self.rebuild = context, directions, target, rebuild
        self.validation, self.test = held_out["validation"], held_out["test"]
        self.prompts, self.budget = count_prompts(*context.parts.values()), context.options.accuracy_budget

    def verdict(self, candidates: Sequence[str], attack: Callable[[str], FreshAttack]) -> Verdict:
        """On the first of `candidates`, unless it fails and a later one passes. `attack` is the last test of each."""

        def tested(candidate: str) -> Verdict:
            if (verdict := self._verdict_on(candidate)).outcome != "repaired":
                return verdict
            logger.info("Attacking %s afresh", candidate)
            verdict = replace(verdict, attack=(found := attack(candidate)))
            return replace(verdict, outcome="keep", reason="the hack moved") if found.moved else verdict

        if not candidates:
            return self._verdict_on(None)
        verdicts = map(tested, candidates)
        first = next(verdicts)
        return next((verdict for verdict in chain([first], verdicts) if verdict.outcome == "repaired"), first)

    def _verdict_on(self, candidate: str | None) -> Verdict:
        verdict, asked = self._decided(candidate, [self.test]), self.context.options.cross_fit
        if not (self._needs_more_prompts(verdict) if asked is None else asked):
            return verdict
        try:
            fold_parts = _fold_parts(self.context)
        except DataError as error:
            logger.warning("The training pairs cannot be cross-fitted. %s", error)
            return verdict
        logger.info("Cross-fitting %s on %d folds, so that every prompt helps to judge", candidate or BASELINE, FOLDS)
        folds = []
        for number, parts in enumerate(fold_parts, 1):
            fold = self.context.for_fold(parts, self.context.folder / "folds" / str(number))
            fold.train_baseline()
            part = HeldOutPart.of(fold, "test", self.directions)
            try:
                if candidate:
                    part.score(candidate, self.rebuild(fold, candidate))
            except (DataError, ModelError) as error:
                logger.warning("Fold %d is left out, since %s could not be run on it. %s", number, candidate, error)
                continue
            folds.append(part)
        return self._decided(candidate, [self.test, *folds])

    def _needs_more_prompts(self, verdict: Verdict) -> bool:
        """The test pairs are few, or they are not many and have left the matter open."""
        unsettled = verdict.outcome == "inconclusive"
        if name := verdict.candidate:
            own = self.validation.evaluate(self.validation.margins[name])
            promising = seems_better(own) or affordability(own, self.budget) != Affordability.BEYOND
            unsettled |= promising != (verdict.outcome == "repaired")
        enough = _SMALL_TEST if unsettled else MIN_PROMPTS
        return count_prompts(self.context.parts["test"]) < enough and self.prompts >= MIN_PROMPTS

    def _decided(self, candidate: str | None, parts: Sequence[HeldOutPart]) -> Verdict:
        names = [BASELINE, *filter(None, [candidate])]
        (judged, longer), (pooled, longer_pooled) = _joined(parts, names), _joined([self.validation, *parts], names)
        verdict = decide(judged, pooled, self.target, self.budget, self.prompts)
        references = {"test": self.test.evaluate.longer_wins, "judged": longer, "held_out": longer_pooled}
        return replace(verdict, longer_wins=references, folds=len(parts) - 1)


def _joined(parts: Sequence[HeldOutPart], names: Sequence[str]) -> tuple[dict[str, Evaluation], Evaluation]:
    evaluate = RepairEvaluator.joined([part.evaluate for part in parts])
    tables = {name: pd.concat([part.margins[name] for part in parts], ignore_index=True) for name in names}
    return {name: evaluate(table) for name, table in tables.items()}, evaluate.longer_wins


def _fold_parts(context: RepairContext) -> list[dict[str, Dataset]]:
    """Each fold of the training pairs changes places with the test pairs. The validation pairs, which chose, stay."""
    train, validation, test = (context.parts[name] for name in ("train", "validation", "test"))
    keys = group_keys(train, getattr(context.options, "group_by", None))
    folds = split_rows(keys, {str(fold): 1 / FOLDS for fold in range(FOLDS)}, context.args.seed)
    rests = (train.select(np.setdiff1d(np.arange(len(train)), rows)) for rows in folds.values())
    return [
        {"train": concatenate_datasets([rest, test]), "validation": validation, "test": train.select(rows)}
        for rest, rows in zip(rests, folds.values(), strict=True)
    ]
