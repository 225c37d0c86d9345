"""What each repair for memorization does to accuracy on a shortcut-adversarial split."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from datasets import Dataset
from pydantic import Field

from robust_rlhf.data.splits import Grouping, kept_split, split_rows
from robust_rlhf.errors import ConfigError, RobustRLHFError, TrainingError
from robust_rlhf.flags import checked, option
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import Format, fingerprint, read_table, stored, write_table
from robust_rlhf.io.workspace import WORK_FILE, lock_output_dir, require_same_work, rows_fingerprint
from robust_rlhf.memorization.adversarial import (
    ADVERSARIAL,
    SLICES,
    AdversarialSplit,
    adversarial_split,
    slice_accuracy,
)
from robust_rlhf.memorization.drivers import Roles
from robust_rlhf.memorization.estimate import FOLDS, held_out_rows, load_scores
from robust_rlhf.memorization.remedies import Remedy
from robust_rlhf.pipeline.arms import try_arms
from robust_rlhf.pipeline.repairs.base import Candidate
from robust_rlhf.pipeline.repairs.memorized import REMEDIES, MemorizationRepair, RemedyOptions, remedies_named
from robust_rlhf.pipeline.stages import release_memory, training_settings, unfinished, unobserved_trainer
from robust_rlhf.stats.accuracy import compare_accuracy
from robust_rlhf.stats.intervals import Estimate, significant
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.options import options_of
from robust_rlhf.trainers.preparation import with_pair_ids
from robust_rlhf.trainers.reward import RobustRewardConfig

logger = logging.getLogger(__name__)

UNTREATED = "none"
_MARGINS = Format("TestMargins")
_SHARES = {"train": 0.875, "validation": 0.125}


@checked
@dataclass(kw_only=True)
class CompareOptions(RemedyOptions):
    remedies: list[str] = option([], f"Each is tried alone: {', '.join(REMEDIES)}.")
    folds: Annotated[int, Field(ge=1, le=FOLDS)] = option(1, "Test on this many fifths in turn. 5 tests every pair.")
    shortcut: str = option("length", "The surface feature that points the wrong way in the adversarial pairs.")
    withheld_share: float = option(0.15, "The share of pairs given up for unseen generators, and for unseen users.")


@stored("RepairedPairs")
@dataclass(frozen=True)
class RepairedPairs:
    """`pairs` is how many are left."""

    pairs: int
    remedies: list[Remedy]


@dataclass(frozen=True)
class RemedyArm:
    """One remedy, over all folds. `change` is from the untreated model on the same pairs. Both are by slice."""

    name: str
    did: str
    accuracy: dict[str, Estimate]
    change: dict[str, Estimate]


@stored("RemediesResult")
@dataclass(frozen=True)
class RemediesResult:
    """`trained_on` and `withheld` are means over the folds, and `tested` is the pairs in each slice, over all.

    `longer_wins` is the accuracy of always taking the longer answer, by slice.
    """

    model: str
    folds: int
    shortcut: str
    trained_on: int
    withheld: int
    tested: dict[str, int]
    arms: list[RemedyArm]
    longer_wins: dict[str, Estimate] = field(default_factory=dict)

    @property
    def moved(self) -> set[str]:
        """The remedies that change adversarial accuracy beyond chance, after a correction for their number."""
        return significant({arm.name: arm.change[ADVERSARIAL] for arm in self.arms[1:]})


def compare_remedies(
    pairs: Dataset, model: ModelConfig, args: RobustRewardConfig, options: CompareOptions, roles: Roles
) -> RemediesResult:
    """Train once untreated and once with each remedy, in `args.output_dir`. Finished trainings are kept.

    A remedy takes its scores from the untreated run's own history, so that no test pair has a say in it.
    """
    planned = [(repair,) for repair in remedies_named(options.remedies, REMEDIES)]
    if args.world_size > 1:
        raise ConfigError("Remedies are compared in one process. Start this without a launcher.")
    pairs, arms = with_pair_ids(pairs), list(dict.fromkeys([UNTREATED, *options.remedies]))
    settings = {"shortcut": options.shortcut, "withheld_share": options.withheld_share}
    with lock_output_dir(args.output_dir) as folder:
        if (folder / "members").exists():
            raise ConfigError(f"{folder} holds an ensemble. Choose another --output_dir.")
        if not any(folder.glob("fold-*/*/margins.parquet")):
            # A start that failed leaves nothing to protect.
            (folder / WORK_FILE).unlink(missing_ok=True)
        splits = [_split(pairs, folder, fold, roles, options, args) for fold in range(options.folds)]
        given = Settings(settings | asdict(roles)) | Settings.of(rows_fingerprint, {"dataset": pairs})
        require_same_work(
            folder,
            training_settings(model, args) | given | options_of(options, RemedyOptions.__annotations__.__contains__),
        )
        logger.info("%d trainings, each on about %d pairs.", len(arms) * options.folds, len(splits[0].parts["train"]))
        folds = []
        for fold, split in enumerate(splits):
            build = partial(_test, split, folder / f"fold-{fold}", model, args, options)
            folds.append(dict([build(()), *try_arms(planned, build, {})]))
    untreated = pd.concat(fold[UNTREATED] for fold in folds)
    return RemediesResult(
        model=model.model_name_or_path,
        folds=options.folds,
        shortcut=options.shortcut,
        trained_on=sum(len(one.parts["train"]) for one in splits) // options.folds,
        withheld=sum(one.dropped["train"] for one in splits) // options.folds,
        tested={name: int(untreated[name].sum()) for name in SLICES},
        arms=[_arm(arm, folds, untreated) for arm in arms],
        longer_wins=slice_accuracy(pd.concat([one.length_margins() for one in splits])),
    )


def _split(
    pairs: Dataset, folder: Path, fold: int, roles: Roles, options: CompareOptions, args: RobustRewardConfig
) -> AdversarialSplit:
    seed = args.seed

    def draw(keys: Grouping) -> dict[str, np.ndarray]:
        test = held_out_rows(keys(pairs), fold, seed)
        rest = np.flatnonzero(~test)
        parts = split_rows(keys(pairs.select(rest)), _SHARES, seed + fold)
        return {**{name: rest[rows] for name, rows in parts.items()}, "test": np.flatnonzero(test)}

    return adversarial_split(
        {name: pairs.select(rows) for name, rows in kept_split(folder, pairs, draw, fold, seed).items()},
        generator=roles.generator,
        annotator=roles.annotator,
        shortcut=options.shortcut,
        share=options.withheld_share,
        seed=seed + fold,
        features=args.features,
    )


def _test(
    split: AdversarialSplit,
    fold: Path,
    model: ModelConfig,
    args: RobustRewardConfig,
    options: RemedyOptions,
    repairs: Sequence[MemorizationRepair],
) -> tuple[str, pd.DataFrame]:
    """An arm's name, and its test margins and slices, which are kept in place of its model."""
    arm, candidate = repairs[0].name if repairs else UNTREATED, Candidate(split.parts["train"])
    with unfinished(path := fold / arm / "margins.parquet") as is_due:
        if is_due:
            for repair in repairs:
                scores = load_scores(fold / UNTREATED) if repair.needs_scores else None
                candidate = repair.treat(candidate, scores, options)
            logger.info("Training %s, remedy: %s.", fold.name, arm)
            held_out = split.parts["validation"] if candidate.config else None
            changes = {"output_dir": str(path.parent), "watch_memorization": not repairs, "watch_final_pairs": -1}
            changes |= candidate.config
            try:
                trainer = unobserved_trainer(model, args, candidate.pairs, held_out, split.parts["test"], **changes)
                trainer.train()
            except RobustRLHFError as error:
                # Only a remedy that has no scores to go by is skipped, and the report says that.
                raise TrainingError(f"{arm} could not be trained in {fold.name}. {error}") from error
            counts = {what: count for remedy in candidate.remedies for what, count in remedy.counts.items()}
            if trainer.args.stop_on_memorization:
                counts = {"steps taken": trainer.state.global_step, "planned": trainer.state.max_steps}
            margins = split.margins(trainer.reward_model(max_length=args.max_length))
            margins.attrs = {"counts": counts}
            write_table(path, margins.assign(group=margins["group"].map(fingerprint)), _MARGINS)
            del trainer
            release_memory()
    return arm, read_table(path, _MARGINS)


def _arm(name: str, folds: list[dict[str, pd.DataFrame]], untreated: pd.DataFrame) -> RemedyArm:
    counts: Counter[str] = Counter()
    for fold in folds:
        counts.update(fold[name].attrs["counts"] if name in fold else ["folds left out, as the scores would be noise"])
    table = pd.concat(fold.get(name, fold[UNTREATED].assign(margin=np.nan)) for fold in folds)
    was, now, groups = untreated["margin"], table["margin"], table["group"].to_numpy()
    slices = {
        part: compare_accuracy(np.where(table[part], was, np.nan), np.where(table[part], now, np.nan), groups)
        for part in SLICES
    }
    change = {
        part: own.difference if own.difference and name != UNTREATED else Estimate() for part, own in slices.items()
    }
    did = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    return RemedyArm(name, did, {part: own.after for part, own in slices.items()}, change)
