"""The repairs for memorization: changes to the training pairs, and stopping early."""

from typing import TYPE_CHECKING

from robust_rlhf.memorization.estimate import load_scores
from robust_rlhf.pipeline.remedies import STOP, apply_remedies
from robust_rlhf.pipeline.repairs.base import Candidate, Repair
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.report.repair_results import Diagnosis

if TYPE_CHECKING:
    from robust_rlhf.pipeline.run_options import RepairOptions


class _DataRemedy(Repair):
    reads_history = True

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        scores = load_scores(context.folder / "raw") if self.reads_history else None
        pairs, (remedy,) = apply_remedies(candidate.pairs, [self.name], scores, context.options)
        return candidate.after(str(remedy), pairs=pairs, remedies=(*candidate.remedies, remedy))


class Deduplicate(_DataRemedy):
    name, order, reads_history = "deduplicate", 10, False

    def applies(self, diagnosis: Diagnosis, options: "RepairOptions", epochs: float) -> bool:
        return diagnosis.repeated_pairs > 0


class DropMislabelled(_DataRemedy):
    name, order = "drop_mislabelled", 11

    def applies(self, diagnosis: Diagnosis, options: "RepairOptions", epochs: float) -> bool:
        return diagnosis.memorizes


class DropMemorized(_DataRemedy):
    name, order = "drop_memorized", 12


class DownweightMemorized(_DataRemedy):
    name, order, yields_to = "downweight_memorized", 13, DropMemorized.name

    def applies(self, diagnosis: Diagnosis, options: "RepairOptions", epochs: float) -> bool:
        return diagnosis.memorizes and epochs >= 2


class StopOnMemorization(Repair):
    name, order = STOP, 30

    def applies(self, diagnosis: Diagnosis, options: "RepairOptions", epochs: float) -> bool:
        return diagnosis.memorizes and epochs >= 2

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        return candidate.after("stopped if memorization outran generalisation", config={STOP: True})
