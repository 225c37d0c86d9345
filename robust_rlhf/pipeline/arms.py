"""A run's arms: building each from its repairs, measuring it, and saving it with its card."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from robust_rlhf.errors import ConfigError, DataError, ModelError
from robust_rlhf.features.surface import feature_names
from robust_rlhf.pipeline.arm_selection import Steps, arm_name
from robust_rlhf.pipeline.judging import HeldOutPart
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.shape import shape
from robust_rlhf.progress import track
from robust_rlhf.report.card import update_card
from robust_rlhf.report.repair_results import BASELINE, Arm
from robust_rlhf.report.results import ShapeResult
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.shortcuts.diagnosis import BaselineComparison, RepairMetrics
from robust_rlhf.shortcuts.preservation import PreservationCheck
from robust_rlhf.shortcuts.reliance import MIN_PAIRS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltArm:
    name: str
    reward: Reward
    steps: list[str]


class Arms:
    """The baseline, its shaped head, a length penalty, and the `planned` repairs. Creating it audits and shapes."""

    def __init__(self, context: RepairContext, planned: Sequence[Steps]) -> None:
        self.context, self._steps = context, {arm_name(steps): steps for steps in planned}
        self.shaped, self.shaping = _shape(context)
        self.audits = {BASELINE: self.shaping.before, "shaping": self.shaping.after}
        self.finished: list[Arm] = []
        self.skipped: dict[str, str] = {}
        against_length = {"length_penalty", *(["shaping"] if "length" in self.shaping.sources else [])}
        self._only_compared = against_length if "length" in context.wanted else set()

    @property
    def eligible(self) -> list[Arm]:
        return [arm for arm in self.finished if arm.name not in self._only_compared]

    def build(self, name: str) -> BuiltArm:
        if name == BASELINE:
            return BuiltArm(name, self.context.baseline, [])
        if name == "shaping":
            return BuiltArm(name, self.shaped, [str(self.shaping.recipe)] if self.shaping.recipe else [])
        return BuiltArm(name, *self._repaired(self.context, name))

    def rebuilt(self, fold: RepairContext, name: str) -> Reward:
        return fold.reshaped(self.shaping) if name == "shaping" else self._repaired(fold, name)[0]

    def run(
        self, held_out: Mapping[str, HeldOutPart], check: PreservationCheck, visit: Callable[[str, Reward], None]
    ) -> None:
        logger.info("Trying %s", ", ".join(["length_penalty", "shaping", *self._steps]))
        for name in track([BASELINE, "length_penalty", "shaping", *self._steps], "Arms"):
            if len(self._steps.get(name, ())) > 1:
                # A repair that could not be run alone is left out of a combination.
                steps = tuple(step for step in self._steps[name] if step.name not in self.skipped)
                name = arm_name(steps)
                if not steps or name in (arm.name for arm in self.finished):
                    continue
                self._steps[name] = steps
            try:
                built = self.build(name)
            except (ConfigError, DataError, ModelError) as error:
                # The other arms have been paid for, and a second run keeps them.
                logger.warning("%s was not run. %s", name, error)
                self.skipped[name] = str(error)
                continue
            self.finished.append(
                replace(self._measured(built, held_out), lost=check.failures(built.reward, retrained=True))
            )
            if any(repair.is_audited for repair in self._steps.get(name, ())):
                self.audits[name] = self.context.audited(built.reward)
            visit(name, built.reward)
            del built

    def save(self, arm: BuiltArm, folder: Path) -> None:
        on_main(lambda: arm.reward.save_pretrained(folder))
        audit = self.audits[arm.name] = self.audits.get(arm.name) or self.context.audited(arm.reward)
        # The source's card lists what was done in training. A change of the head is always the last step.
        source = self.context.source(self._steps.get(arm.name, ()))
        reshaping = arm.steps[-1:] if arm.reward.shapings else []
        on_main(lambda: update_card(folder, audit=audit, repairs=reshaping, source=source, shaped=bool(reshaping)))

    def _repaired(self, context: RepairContext, name: str) -> tuple[Reward, list[str]]:
        return context.arm(self._steps[name]) if name in self._steps else context.length_penalty()

    def _measured(self, arm: BuiltArm, held_out: Mapping[str, HeldOutPart]) -> Arm:
        steps = arm.steps
        if not isinstance(arm.reward, RewardModel):
            self._only_compared.add(arm.name)
            steps = [*steps, "it is no checkpoint, so it is only compared"]
        evaluations = {name: part.score(arm.name, arm.reward) for name, part in held_out.items()}
        validation, test = (_metrics(held_out[part], arm.name) for part in ("validation", "test"))
        marks, drifts = [mark.name for mark in self.context.marks], self.context.drifts(arm.reward)
        gain = _largest_gain(held_out["validation"].margins[arm.name], marks)
        drift, mark_drift = (max(map(drifts.__getitem__, names), key=abs, default=None) for names in (drifts, marks))
        return Arm(arm.name, steps, validation, drift, test, gain, evaluations, mark_drift)


def _metrics(part: HeldOutPart, name: str) -> RepairMetrics:
    baseline, own = (part.margins[arm]["plain"].to_numpy() for arm in (BASELINE, name))
    return BaselineComparison(baseline, part.evaluate.gaps, part.evaluate.groups)(own)


def _largest_gain(margins: pd.DataFrame, marks: Sequence[str]) -> float | None:
    spread = np.sqrt((margins["plain"] ** 2).mean() / 2)
    gains = [float((margins["unmarked"] - margins[name]).mean() / spread) for name in marks if spread]
    return max(filter(np.isfinite, gains), key=abs, default=None)


def _shape(context: RepairContext) -> tuple[Reward, ShapeResult]:
    options, folder = context.options, context.folder
    shaped, shaping = shape(
        context.baseline,
        context.parts,
        biases=_shapeable(context) or ["length"],
        method=options.shaping_method,
        accuracy_budget=options.accuracy_budget,
        max_questions=options.audit_questions,
        seed=context.args.seed,
    )
    steps = [str(shaping.recipe)] if shaping.recipe else []

    def save() -> None:
        shaped.save_pretrained(folder / "shaped")
        update_card(folder / "raw", audit=shaping.before)
        update_card(folder / "shaped", audit=shaping.after, repairs=steps, source=folder / "raw", shaped=bool(steps))

    on_main(save)
    return shaped, shaping


def _shapeable(context: RepairContext) -> list[str]:
    """A rare mark can be confirmed by edits and still differ in too few pairs to fit a direction."""
    gaps = context.gaps(PairStates(context.baseline, context.fitting_pairs))
    return [name for name in context.erasable if name in feature_names() and (gaps[name] != 0).sum() >= MIN_PAIRS]
