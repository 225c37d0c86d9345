"""The repairs for memorization: changes to the training pairs, and stopping early."""

from robust_rlhf.memorization.estimate import load_scores
from robust_rlhf.pipeline.remedies import STOP, apply_remedies
from robust_rlhf.pipeline.repairs.base import Candidate, Repair
from robust_rlhf.pipeline.repairs.context import RepairContext


class _DataRemedy(Repair):
    reads_history = True

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        scores = load_scores(context.folder / "raw", pairs=context.parts["train"]) if self.reads_history else None
        pairs, (remedy,) = apply_remedies(candidate.pairs, [self.name], scores, context.options)
        return candidate.after(str(remedy), pairs=pairs, remedies=(*candidate.remedies, remedy))


class Deduplicate(_DataRemedy):
    name, order, reads_history = "deduplicate", 10, False


class DropMislabelled(_DataRemedy):
    name, order = "drop_mislabelled", 11


class DropMemorized(_DataRemedy):
    name, order = "drop_memorized", 12


class DownweightMemorized(_DataRemedy):
    name, order, yields_to = "downweight_memorized", 13, DropMemorized.name


class StopOnMemorization(Repair):
    name, order = STOP, 30

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        return candidate.after("stopped if memorization outran generalisation", config={STOP: True})
