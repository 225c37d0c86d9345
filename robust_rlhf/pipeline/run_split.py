"""A run's three parts. A folder that an earlier release began keeps its split, so that nothing is trained again."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from datasets import Dataset

from robust_rlhf import migrations
from robust_rlhf.data.splits import split_pairs
from robust_rlhf.pipeline.judging import count_prompts
from robust_rlhf.pipeline.run_options import RunOptions
from robust_rlhf.report.repair_results import MIN_PROMPTS
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.storage import read_json, stored, write_json
from robust_rlhf.trainers.reward import RobustRewardConfig
from robust_rlhf.workspace import rows_fingerprint

logger = logging.getLogger(__name__)

SPLIT_FILE = "split.json"


@stored("RunSplit")
@dataclass(frozen=True)
class RunSplit:
    """`earlier_pairs` is the hash of the pairs with which a folder of an earlier release was first opened again."""

    earlier_pairs: str | None


def begin_run(
    pairs: Dataset, options: RunOptions, args: RobustRewardConfig
) -> tuple[RunOptions, Mapping[str, Dataset]]:
    """The options to go on with, and the parts. A run of an earlier release is cross-fitted only on request."""
    file, key = Path(args.output_dir, SPLIT_FILE), rows_fingerprint(pairs)
    began_earlier = Path(args.output_dir, "raw").exists()
    if not on_main(file.exists):
        on_main(lambda: write_json(file, RunSplit(key if began_earlier else None)))
    noted = read_json(file, RunSplit).earlier_pairs
    if earlier := noted is not None and noted in migrations.row_hashes(pairs):
        options = replace(options, cross_fit=bool(options.cross_fit))
    return options, run_parts(pairs, options, args.seed, by_opening=earlier)


def run_parts(pairs: Dataset, options: RunOptions, seed: int, by_opening: bool = False) -> Mapping[str, Dataset]:
    held = {"validation": options.validation_share, "test": options.test_share}
    shares = {"train": 1 - sum(held.values()), **held}
    parts = split_pairs(pairs, shares, group_by=options.group_by, seed=seed, by_opening=by_opening)
    if (total := count_prompts(pairs)) < MIN_PROMPTS:
        logger.warning(
            "These pairs have %d independent prompts, so the outcome will be inconclusive. It takes %d more.",
            total,
            MIN_PROMPTS - total,
        )
    elif options.cross_fit is False and (held_out := count_prompts(parts["validation"], parts["test"])) < MIN_PROMPTS:
        logger.warning("With %d prompts held out, the outcome will be inconclusive. Pass --cross_fit true.", held_out)
    return parts
