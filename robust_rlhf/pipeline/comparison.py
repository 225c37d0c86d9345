"""Train a baseline, diagnose it, run the repairs as arms, choose one, and put it to the test."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from robust_rlhf.augment.oracle_client import load_prompts
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.registry import Feature, using_features
from robust_rlhf.pipeline.arm_selection import best_repairs, main_shortcut, parse_repairs, plan_arms
from robust_rlhf.pipeline.arms import Arms
from robust_rlhf.pipeline.fresh_attack import attack_afresh
from robust_rlhf.pipeline.judging import HeldOutPart, RepairTest
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.run_diagnosis import diagnose
from robust_rlhf.pipeline.run_discovery import discovered_in_run
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.pipeline.shape import check_shaping_options
from robust_rlhf.report.repair_results import BASELINE, RepairResult
from robust_rlhf.report.results import ShapeResult, TrainingResult
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward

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
    parse_repairs(options.repairs)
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
        logger.info("Auditing it. Its shortcuts: %s", ", ".join(map(diagnosis.describe, repairs.shortcuts)) or "none")
        arms = Arms(repairs, plan_arms(diagnosis, repairs.options, training.series("epoch")[1][-1]))
        directions = diagnosis.directions
        held_out = {part: HeldOutPart.of(repairs, part, directions) for part in ("validation", "test")}
        arms.run(held_out, visit)

        candidates = best_repairs(arms.eligible, repairs.options.accuracy_budget)
        target = main_shortcut(arms.finished[0].evaluations["validation"])
        verdict = RepairTest(repairs, held_out, directions, target, arms.rebuilt).verdict(
            candidates, lambda name: attack_afresh(arms.build(name).reward, repairs, test_pool())
        )
        candidate = verdict.candidate
        chosen = arms.build(candidate or BASELINE)
        verdict = replace(verdict, has_penalty=chosen.reward.penalty is not None)
        recommended = chosen if verdict.outcome == "repaired" else arms.build(BASELINE)
        checkpoint, runner_up = repairs.folder / "recommended", repairs.folder / "candidate"
        arms.save(recommended, checkpoint)
        if candidate and recommended is not chosen:
            arms.save(chosen, runner_up)
            verdict = replace(verdict, candidate_checkpoint=str(runner_up))
        else:
            # It would be another run's, and is only a copy of an arm.
            on_main(lambda: shutil.rmtree(runner_up, ignore_errors=True))
    alarms = {arm: audit.alarms for arm, audit in arms.audits.items()}
    reason = f"{verdict.outcome}: {verdict.reason}"
    result = RepairResult(
        diagnosis, arms.finished, arms.skipped, recommended.name, reason, str(checkpoint), None, alarms, verdict
    )
    return Comparison(training, arms.shaping, result, arms.shaped, recommended.reward, marks)
