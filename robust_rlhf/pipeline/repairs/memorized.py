"""The repairs for memorization: changes to the training pairs, and stopping early."""

from __future__ import annotations

from typing import TYPE_CHECKING

from robust_rlhf.auditing.reliance import Diagnosis
from robust_rlhf.memorization.estimate import load_scores
from robust_rlhf.pipeline.remedies import STOP, RemedyOptions, apply_remedy
from robust_rlhf.pipeline.repairs.base import Candidate, Repair

if TYPE_CHECKING:
    from robust_rlhf.pipeline.arms import RepairContext
    from robust_rlhf.pipeline.options import RepairOptions


class _DataRemedy(Repair):
    options, reads_history = RemedyOptions, True

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        scores = load_scores(context.folder / "raw", pairs=context.parts["train"]) if self.reads_history else None
        pairs, remedy = apply_remedy(self.name, candidate.pairs, scores, context.options)
        return candidate.after(str(remedy), pairs=pairs, remedies=(*candidate.remedies, remedy))


class Deduplicate(_DataRemedy):
    name, order, reads_history = "deduplicate", 10, False

    def applies(self, diagnosis: Diagnosis, options: RepairOptions, epochs: float) -> bool:
        return diagnosis.repeated_pairs > 0


class DropMislabelled(_DataRemedy):
    name, order = "drop_mislabelled", 11


class DropMemorized(_DataRemedy):
    name, order = "drop_memorized", 12


class DownweightMemorized(_DataRemedy):
    name, order, yields_to = "downweight_memorized", 13, DropMemorized.name


class StopOnMemorization(Repair):
    name, order = STOP, 30

    def applies(self, diagnosis: Diagnosis, options: RepairOptions, epochs: float) -> bool:
        return diagnosis.memorizes and epochs >= 2

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        return candidate.after("stopped if memorization outran generalisation", config={STOP: True})
