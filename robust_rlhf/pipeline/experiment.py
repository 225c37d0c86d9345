"""Train a baseline, diagnose it, try the repairs, choose one, and put it to the test."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset, concatenate_datasets

from robust_rlhf.auditing.comparison import BASELINE, LONGER, HeldOutPairs, longer_wins
from robust_rlhf.auditing.preservation import PreservationCheck
from robust_rlhf.auditing.reliance import MIN_PAIRS, STYLE, Diagnosis, learned_shortcuts
from robust_rlhf.data.checks import check_pairs
from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.splits import group_keys, split_rows
from robust_rlhf.discovery.findings import EFFECT_LIMIT, DiscoveryResult, MarkFinding
from robust_rlhf.discovery.search import find_marks
from robust_rlhf.drift.best_of_n import BestOfNResult
from robust_rlhf.errors import ConfigError, DataError, ModelError
from robust_rlhf.features.marks import save_marks
from robust_rlhf.features.surface import FAULTS, REASONING_LENGTH
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.workspace import rows_fingerprint
from robust_rlhf.memorization.estimate import MIN_GAP
from robust_rlhf.pipeline import verdict as rules
from robust_rlhf.pipeline.adaptive_attack import adaptive_attack
from robust_rlhf.pipeline.arms import BuiltArm, RepairContext, try_arms
from robust_rlhf.pipeline.options import RepairOptions
from robust_rlhf.pipeline.repairs.base import Steps, arm_name, plan_arms
from robust_rlhf.pipeline.repairs.head import Shaping
from robust_rlhf.pipeline.stages import stage
from robust_rlhf.pipeline.verdict import Arm, Verdict
from robust_rlhf.report.card import update_card
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import difference

logger = logging.getLogger(__name__)


def discovered_in_run(
    baseline: Reward, pairs: Dataset, folder: Path, options: RepairOptions, seed: int
) -> tuple[DiscoveryResult | None, list[MarkFinding]]:
    """What the baseline pays for, and the findings to repair."""
    if options.discover is False and not options.repair_marks:
        return None, []

    def search() -> DiscoveryResult:
        logger.info("Searching for shortcuts that no list names")
        return find_marks(baseline, decided_rows(pairs, "search"), seed=seed)

    settings = Settings({"reward": baseline.identity, "data": rows_fingerprint(pairs), "seed": seed})
    try:
        result = stage(folder / "discovery", settings, DiscoveryResult, search)
    except DataError as error:
        logger.warning("No search was made. %s", error)
        return None, []
    on_main(lambda: save_marks(folder, (finding.mark for finding in result.findings)))
    names, asked = [finding.mark.name for finding in result.findings], options.repair_marks or []
    if unknown := [name for name in asked if name not in names]:
        raise ConfigError(f"--repair_marks has {unknown}. The marks found are: {', '.join(names) or 'none'}.")
    # A few pairs cannot show that a phrase means nothing.
    large = (f for f in result.boilerplate if float(f.effect) >= EFFECT_LIMIT and f.labels.wins.n >= MIN_PAIRS)
    unasked = [f.mark.name for f in large if f.mark.name not in (options.wanted_features or ())]
    unasked = [] if options.discover is False else unasked
    return result, [finding for finding in result.findings if finding.mark.name in (*asked, *unasked)]


_REPEATED_SHARE = 0.01


def _differ_in_whether_they_call(pairs: ScoredPairs) -> bool:
    """Whether to call a tool at all can be the point of the labels. How often to call one is a habit."""
    chosen, rejected = pairs.texts.features(["tool_calls"])["tool_calls"].reshape(2, -1)
    return bool(2 * np.sum((chosen > 0) != (rejected > 0)) > np.sum(chosen != rejected))


def diagnose(repairs: RepairContext, marks: list[str]) -> Diagnosis:
    """`marks` are the discovered ones to repair, which edits have confirmed already."""
    baseline, train = repairs.baseline, repairs.parts["train"]
    validation = ScoredPairs(baseline, repairs.parts["validation"])
    margins, gaps = validation.margins(baseline), validation.gaps().join(repairs.metadata.gaps(validation.rows, []))
    wanted = [name for name in gaps if {name, name.partition("=")[0]} & repairs.wanted]
    wanted += ["tool_calls"] if "tool_calls" not in wanted and _differ_in_whether_they_call(validation) else []
    # An apology or a doubt can be all that a right answer says, so paying for one is no fault to remove unasked.
    wanted += [name for name in ("apology", "hedging") if name not in wanted and np.nansum(margins * gaps[name]) > 0]
    paid = [name for name in (*FAULTS, "reasoning_repetition") if np.nansum(margins * gaps[name]) > 0]
    known = (*STYLE, REASONING_LENGTH, "tool_calls", *paid, *repairs.features.own, *wanted)
    suspects = [name for name in gaps if name in known or name not in repairs.features.names]
    seen = ScoredPairs(baseline, repairs.fitting_pairs)
    gap = difference(accuracy(seen.margins(baseline), seen.groups), accuracy(margins, validation.groups))
    repeated = sum(
        found.count or 0 for found in check_pairs(train) if found.name in ("duplicates", "contradictory labels")
    )
    return Diagnosis(
        shortcuts=learned_shortcuts(margins, gaps[suspects], validation.groups, wanted, marks),
        gap=gap,
        memorizes=(gap.low or 0) > 0 and float(gap) >= MIN_GAP,
        repeated_pairs=repeated if repeated >= _REPEATED_SHARE * len(train) else 0,
    )


FOLDS = 3


@dataclass(frozen=True)
class RepairResult:
    """`recommended` names an arm, which may be the baseline. It has no `checkpoint` if the run ended `unusable`.

    `skipped` says why a repair could not be run, and `audit_alarms` has the biases of each arm that was audited.
    """

    diagnosis: Diagnosis
    arms: list[Arm]
    skipped: dict[str, str]
    recommended: str
    reason: str
    checkpoint: str | None = None
    best_of_n: BestOfNResult | None = None
    audit_alarms: dict[str, list[str]] = field(default_factory=dict)
    verdict: Verdict | None = None

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)


class Experiment:
    """Creating it does the work. `visit` is shown each arm's model in turn, since they need not fit in memory together.

    Attributes:
        training: the baseline's.
        recommended: the reward to use, which `verdict` and `result` account for.
    """

    def __init__(self, context: RepairContext, visit: Callable[[str, Reward], None]) -> None:
        self.context, train = context, context.parts["train"]
        logger.info("Training the baseline on %d pairs", len(train))
        self.training = context.train_baseline()
        discovery, found = discovered_in_run(
            context.baseline, train, context.folder, context.options, context.args.seed
        )
        context.add_features(marks := [finding.mark for finding in found])
        self.diagnosis = replace(diagnose(context, [mark.name for mark in marks]), discovery=discovery)
        context.shortcuts = [shortcut.feature for shortcut in self.diagnosis.shortcuts]
        self._repair(visit)

    def _repair(self, visit: Callable[[str, Reward], None]) -> None:
        context, diagnosis = self.context, self.diagnosis
        logger.info("Auditing it. Its shortcuts: %s", ", ".join(map(diagnosis.describe, context.shortcuts)) or "none")
        self._audits = {BASELINE: context.shaped[1].before, "shaping": context.shaped[1].after}
        self._validation, self._test = (self._held_out(context, part) for part in ("validation", "test"))
        phrases = [finding.mark for finding in diagnosis.findings.values() if finding.is_paid]
        on_validation, on_test = (
            PreservationCheck(context.baseline, decided_rows(context.parts[part], "score"), phrases)
            for part in ("validation", "test")
        )

        arms, eligible = {}, {}
        planned = plan_arms(diagnosis, context.options, self.training.series("epoch")[1][-1])
        logger.info("Trying %s", ", ".join(map(arm_name, filter(None, planned))))
        for built in try_arms(planned, context.build, context.skipped):
            arms[built.name] = self._measured(built, on_validation)
            if built.repairs and not built.only_compared:
                eligible[built.name] = built.repairs
            if any(repair.is_audited for repair in built.repairs):
                self._audits[built.name] = context.audited(built.reward)
            visit(built.name, built.reward)
            del built

        baseline = arms[BASELINE].validation
        self._target = rules.main_shortcut(baseline)
        names = rules.choose(baseline, [arms[name] for name in eligible], context.options.accuracy_budget)
        verdict = rules.first_repaired(self._tested(arms[n], eligible.get(n, ())) for n in names or [BASELINE])
        chosen = context.build(eligible.get(verdict.candidate or BASELINE, ()))
        lost = sorted({*arms[chosen.name].lost, *on_test.failures(chosen.reward, retrained=True)})
        verdict = rules.unless_lost(replace(verdict, has_penalty=chosen.reward.penalty is not None), lost)

        recommended = chosen if verdict.outcome == "repaired" else context.build(())
        saved = self._saved(verdict, recommended, chosen)
        self.recommended = recommended.reward
        self.verdict = replace(verdict, candidate_checkpoint=saved.get("candidate"))
        self.result = RepairResult(
            diagnosis,
            list(arms.values()),
            context.skipped,
            recommended.name,
            reason=f"{verdict.outcome}: {verdict.reason}",
            checkpoint=saved.get("recommended"),
            audit_alarms={name: audit.alarms for name, audit in self._audits.items()},
            verdict=self.verdict,
        )

    def _held_out(self, context: RepairContext, part: str) -> HeldOutPairs:
        states, directions = ScoredPairs(context.baseline, context.parts[part]), self.diagnosis.directions
        pairs = HeldOutPairs.edited(
            states.rows, directions, context.marks, context.args.seed, gaps=context.gaps(states)
        )
        pairs.score(BASELINE, context.baseline)
        pairs.score(LONGER, longer_wins())
        return pairs

    def _measured(self, arm: BuiltArm, check: PreservationCheck) -> Arm:
        validation, test = (
            part.score(arm.name, arm.reward).metrics(arm.name) for part in (self._validation, self._test)
        )
        marks, drifts = [mark.name for mark in self.context.marks], self.context.drifts(arm.reward)
        drift, mark_drift = (max(map(drifts.__getitem__, names), key=abs, default=None) for names in (drifts, marks))
        margins = self._validation.margins[arm.name]
        spread = np.sqrt((margins["plain"] ** 2).mean() / 2)
        gains = [float((margins["unmarked"] - margins[name]).mean() / spread) for name in marks if spread]
        gain = max(filter(np.isfinite, gains), key=abs, default=None)
        lost = check.failures(arm.reward, retrained=True)
        return Arm(arm.name, arm.steps, validation, drift, test, gain, mark_drift, lost)

    def _tested(self, arm: Arm, repairs: Steps) -> Verdict:
        """On the test pairs, on folds of the others where those are too few, and last by a fresh attack."""
        context, verdict = self.context, self._decided(arm.name, [])
        prompts = count_prompts(context.parts["test"]), count_prompts(*context.parts.values())
        asked = context.options.cross_fit
        if rules.needs_more_prompts(verdict, arm.validation, *prompts) if asked is None else asked:
            verdict = self._decided(arm.name, self._cross_fitted(arm.name, repairs))
        if verdict.outcome != "repaired":
            return verdict
        logger.info("Attacking %s afresh", arm.name)
        attack = adaptive_attack(context.build(repairs).reward, context, context.samples.pool("test"))
        return rules.unless_moved(verdict, attack)

    def _decided(self, name: str, folds: Sequence[HeldOutPairs]) -> Verdict:
        parts = {"test": self._test, "judged": HeldOutPairs.joined([self._test, *folds])}
        parts["held_out"] = HeldOutPairs.joined([self._validation, parts["judged"]])
        judged, held_out = ({n: parts[p].metrics(n) for n in (BASELINE, name)} for p in ("judged", "held_out"))
        budget, prompts = self.context.options.accuracy_budget, count_prompts(*self.context.parts.values())
        verdict = rules.decide(judged, held_out, self._target, budget, prompts)
        return replace(verdict, longer_wins={p: part.metrics(LONGER) for p, part in parts.items()}, folds=len(folds))

    def _cross_fitted(self, name: str, repairs: Steps) -> list[HeldOutPairs]:
        context, folds = self.context, []
        for number, parts in enumerate(fold_parts(context.parts, context.options.group_by, context.args.seed), 1):
            logger.info("Cross-fitting %s, so that every prompt helps to judge: fold %d of %d", name, number, FOLDS)
            fold = context.for_fold(parts, context.folder / "folds" / str(number))
            fold.train_baseline()
            part = self._held_out(fold, "test")
            try:
                part.score(name, fold.build(repairs).reward)
                folds.append(part)
            except (DataError, ModelError) as error:
                logger.warning("Fold %d is left out, since %s could not be run on it. %s", number, name, error)
        return folds

    def _saved(self, verdict: Verdict, recommended: BuiltArm, chosen: BuiltArm) -> dict[str, str]:
        """Save what may be used, and write the audit and the outcome into each card. Returns the folders by name."""
        context, usable = self.context, verdict.outcome != "unusable"
        arms = {"raw": context.build(()), "shaped": context.build((Shaping(),))}
        arms |= {"recommended": recommended} if usable else {}
        arms |= {"candidate": chosen} if usable and chosen.name != recommended.name else {}
        for stale in {"recommended", "candidate"} - arms.keys():
            # It would be another run's, and is only a copy of an arm.
            on_main(partial(shutil.rmtree, context.folder / stale, ignore_errors=True))
        advice = recommended.name if usable else "no model"
        said = f"The run ended {verdict.outcome}: {verdict.reason}. It recommends {advice}"
        for role, arm in arms.items():
            folder = context.folder / role
            audit = self._audits[arm.name] = self._audits.get(arm.name) or context.audited(arm.reward)
            if folder != arm.source:
                # The source's card lists what was done in training. A change of the head is always the last step.
                reshaping = arm.steps[-1:] if arm.reward.shapings else []
                on_main(partial(arm.reward.save_pretrained, folder))
                on_main(partial(update_card, folder, repairs=reshaping, source=arm.source, shaped=bool(reshaping)))
            on_main(partial(update_card, folder, audit=audit, outcome=f"{said}, and this is the {role} model."))
        return {role: str(context.folder / role) for role in arms}


def count_prompts(*parts: Dataset) -> int:
    """Parts that were split by user may share prompts, and each counts once."""
    return len(set(group_keys(concatenate_datasets(list(parts)))))


def fold_parts(parts: Mapping[str, Dataset], group_by: str | None, seed: int) -> list[dict[str, Dataset]]:
    """Each fold of the training pairs changes places with the test pairs. The validation pairs, which chose, stay."""
    train, shares = parts["train"], {str(fold): 1 / FOLDS for fold in range(FOLDS)}
    try:
        folds = split_rows(group_keys(train, group_by), shares, seed).values()
    except DataError as error:
        logger.warning("The training pairs cannot be cross-fitted. %s", error)
        return []
    rests = (train.select(np.setdiff1d(np.arange(len(train)), rows)) for rows in folds)
    return [
        {**parts, "train": concatenate_datasets([rest, parts["test"]]), "test": train.select(rows)}
        for rest, rows in zip(rests, folds, strict=True)
    ]
