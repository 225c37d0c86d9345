"""A run's three parts."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.data.kept_splits import SPLIT_FILE, Splits, kept_split
from robust_rlhf.data.splits import split_pairs, split_rows
from robust_rlhf.pipeline.experiment import count_prompts
from robust_rlhf.pipeline.run_options import RunOptions
from robust_rlhf.pipeline.verdict import MIN_PROMPTS
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.storage import read_json
from robust_rlhf.trainers.reward import RobustRewardConfig

logger = logging.getLogger(__name__)


def begin_run(
    pairs: Dataset, options: RunOptions, args: RobustRewardConfig
) -> tuple[RunOptions, Mapping[str, Dataset]]:
    """The options to go on with, and the parts, which the folder keeps."""
    shares = options.shares
    rows = on_main(
        lambda: kept_split(
            args.output_dir,
            pairs,
            lambda keys: split_rows(keys(pairs), shares, args.seed),
            shares,
            args.seed,
            group_by=options.group_by,
        )
    )
    off = read_json(Path(args.output_dir, SPLIT_FILE), Splits).off_by_default
    switches: dict[str, Any] = {name: bool(getattr(options, name)) for name in off}
    options = replace(options, **switches)
    return options, _announced({name: pairs.select(own) for name, own in rows.items()}, pairs, options)


def run_parts(pairs: Dataset, options: RunOptions, seed: int) -> Mapping[str, Dataset]:
    """The parts that a new folder would get."""
    return _announced(split_pairs(pairs, options.shares, group_by=options.group_by, seed=seed), pairs, options)


def _announced(parts: Mapping[str, Dataset], pairs: Dataset, options: RunOptions) -> Mapping[str, Dataset]:
    if (total := count_prompts(pairs)) < MIN_PROMPTS:
        logger.warning(
            "These pairs have %d independent prompts, so the outcome will be inconclusive. It takes %d more.",
            total,
            MIN_PROMPTS - total,
        )
    elif options.cross_fit is False and (held_out := count_prompts(parts["validation"], parts["test"])) < MIN_PROMPTS:
        logger.warning("With %d prompts held out, the outcome will be inconclusive. Pass --cross_fit true.", held_out)
    return parts
