"""Train a baseline, diagnose it, run the repairs as arms, choose one, and put it to the test."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from robust_rlhf.augment.oracle_client import load_prompts
from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.registry import Feature, using_features
from robust_rlhf.pipeline.arm_selection import best_repairs, erasable, main_shortcut, named_repairs, plan_arms
from robust_rlhf.pipeline.arms import Arms, BuiltArm
from robust_rlhf.pipeline.fresh_attack import attack_afresh
from robust_rlhf.pipeline.judging import HeldOutPart, RepairTest
from robust_rlhf.pipeline.outcomes import unless_lost
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.run_diagnosis import diagnose
from robust_rlhf.pipeline.run_discovery import discovered_in_run
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.pipeline.shape import check_shaping_options
from robust_rlhf.report.card import update_card
from robust_rlhf.report.repair_results import BASELINE, RepairResult, Verdict
from robust_rlhf.report.results import ShapeResult, TrainingResult
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.preservation import PreservationCheck

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    training: TrainingResult
    shaping: ShapeResult
    repairs: RepairResult
    shaped: Reward
    recommended: Reward
    marks: list[Feature]


def check_repair_options(options: RepairOptions) -> None:
    """Raise now what would otherwise be raised after hours of training."""
    check_shaping_options(["length"], options.shaping_method, None, "auto", options.accuracy_budget)
    if options.audit_questions < 3:
        raise ConfigError("--audit_questions must be 3 or more: shaping fits, chooses and tests on different ones.")
    if "crome" not in named_repairs(options) and options.oracle:
        logger.warning("The oracle is not used, since --repairs does not name crome.")
    options.guidance()
    options.check_edit_options()
    options.generator_plan(options.policy_name_or_path).check_names()
    load_prompts(options.oracle_prompts)
    options.crome_options().neutral_kinds(options.load_oracle(False) is not None)


def compare_repairs(
    repairs: RepairContext, visit: Callable[[str, Reward], None], test_pool: Callable[[], SamplePool]
) -> Comparison:
    """`visit` is shown each arm's model in turn, since they need not fit in memory together.

    `test_pool` gives the policy's answers to test prompts, with which a repaired model is attacked.
    """
    train = repairs.parts["train"]
    logger.info("Training the baseline on %d pairs", len(train))
    training = repairs.train_baseline()
    discovery, found = discovered_in_run(repairs.baseline, train, repairs.folder, repairs.options, repairs.args.seed)
    marks = [finding.feature for finding in found]
    with using_features(marks):
        diagnosis = replace(diagnose(repairs, [mark.name for mark in marks]), discovery=discovery)
        repairs.shortcuts = [shortcut.feature for shortcut in diagnosis.shortcuts]
        repairs.erasable = erasable(repairs.shortcuts, repairs.options)
        logger.info("Auditing it. Its shortcuts: %s", ", ".join(map(diagnosis.describe, repairs.shortcuts)) or "none")
        arms = Arms(repairs, plan_arms(diagnosis, repairs.options, training.series("epoch")[1][-1]))
        directions = diagnosis.directions
        held_out = {part: HeldOutPart.of(repairs, part, directions) for part in ("validation", "test")}
        phrases = [finding.mark for finding in diagnosis.findings.values() if finding.is_paid]
        checks = {
            part: PreservationCheck(repairs.baseline, decided_rows(repairs.parts[part], "score"), phrases)
            for part in held_out
        }
        arms.run(held_out, checks["validation"], visit)

        candidates = best_repairs(arms.eligible, repairs.options.accuracy_budget)
        target = main_shortcut(arms.finished[0].evaluations["validation"])
        verdict = RepairTest(repairs, held_out, directions, target, arms.rebuilt).verdict(
            candidates, lambda name: attack_afresh(arms.build(name).reward, repairs, test_pool())
        )
        chosen = arms.build(verdict.candidate or BASELINE)
        lost = sorted({name for check in checks.values() for name in check.failures(chosen.reward, retrained=True)})
        verdict = unless_lost(replace(verdict, has_penalty=chosen.reward.penalty is not None), lost)
        recommended = chosen if verdict.outcome == "repaired" else arms.build(BASELINE)
        saved = _hand_over(arms, verdict, recommended, chosen)
        verdict = replace(verdict, candidate_checkpoint=saved.get("candidate"))
    alarms = {arm: audit.alarms for arm, audit in arms.audits.items()}
    reason = f"{verdict.outcome}: {verdict.reason}"
    result = RepairResult(
        diagnosis,
        arms.finished,
        arms.skipped,
        recommended.name,
        reason,
        saved.get("recommended"),
        None,
        alarms,
        verdict,
    )
    return Comparison(training, arms.shaping, result, arms.shaped, recommended.reward, marks)


def _hand_over(arms: Arms, verdict: Verdict, recommended: BuiltArm, chosen: BuiltArm) -> dict[str, str]:
    """Save what may be used, and write the outcome into each card. Returns the folders by their names."""
    root, saved = arms.context.folder, {}
    for name, arm in {"recommended": recommended, "candidate": chosen}.items():
        if verdict.outcome == "unusable" or (name == "candidate" and arm.name == recommended.name):
            # It would be another run's, and is only a copy of an arm.
            on_main(partial(shutil.rmtree, root / name, ignore_errors=True))
        else:
            arms.save(arm, root / name)
            saved[name] = str(root / name)
    for name in ("raw", "shaped", *saved):
        advice = f"It recommends {recommended.name if saved else 'no model'}, and this is the {name} model."
        on_main(
            partial(update_card, root / name, outcome=f"The run ended {verdict.outcome}: {verdict.reason}. {advice}")
        )
    return saved
