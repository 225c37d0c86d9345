"""Remedies by name, and what each does to accuracy on a shortcut-adversarial split."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from datasets import Dataset
from pydantic import Field

from robust_rlhf.data.checks import SIMILARITY
from robust_rlhf.data.splits import Grouping, kept_split, split_rows
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.flags import Share, checked, option
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import Format, fingerprint, read_table, stored, write_table
from robust_rlhf.io.workspace import WORK_FILE, lock_output_dir, require_same_work, rows_fingerprint
from robust_rlhf.memorization import remedies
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
from robust_rlhf.memorization.scores import PairScores
from robust_rlhf.pipeline.stages import release_memory, training_settings, unfinished, unobserved_trainer
from robust_rlhf.stats.accuracy import compare_accuracy
from robust_rlhf.stats.intervals import Estimate, significant
from robust_rlhf.trainers.callbacks.memorization import MemorizationStop
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.options import options_of
from robust_rlhf.trainers.preparation import with_pair_ids
from robust_rlhf.trainers.reward import RobustRewardConfig

logger = logging.getLogger(__name__)

DATA_REMEDIES = ("deduplicate", "drop_mislabelled", "drop_memorized", "downweight_memorized")
STOP, UNTREATED = "stop_on_memorization", "none"
_MARGINS = Format("TestMargins")
_SHARES = {"train": 0.875, "validation": 0.125}


@dataclass(kw_only=True)
class RemedyOptions:
    memorized_share: Annotated[float, Field(gt=0, lt=1)] = option(
        remedies.SHARE, "The share of the pairs, by CM, to drop or to down-weight."
    )
    memorized_weight: Annotated[float, Field(ge=0, lt=1)] = option(remedies.WEIGHT, "Their weight, if down-weighted.")
    duplicate_similarity: Share = option(SIMILARITY, "How alike the prompts and both answers of near-duplicates are.")


@checked
@dataclass(kw_only=True)
class CompareOptions(RemedyOptions):
    remedies: list[str] = option([], f"Each is tried alone: {', '.join(DATA_REMEDIES)}, {STOP}.")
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


def apply_remedy(
    name: str, pairs: Dataset, scores: PairScores | None, options: RemedyOptions
) -> tuple[Dataset, Remedy]:
    """One of `DATA_REMEDIES`. All but `deduplicate` need `scores`."""
    if name == "deduplicate":
        return remedies.deduplicate(pairs, options.duplicate_similarity)
    if scores is None:
        raise ConfigError(f"{name} needs --scores: the output folder of `memorization`, or of a training run.")
    if name == "drop_mislabelled":
        return remedies.drop_mislabelled(pairs, scores)
    if name == "drop_memorized":
        return remedies.drop_memorized(pairs, scores, options.memorized_share)
    return remedies.downweight_memorized(pairs, scores, options.memorized_share, options.memorized_weight)


def require_remedies(names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"Unknown remedies {unknown}. Choose from: {', '.join(known)}.")


def compare_remedies(
    pairs: Dataset, model: ModelConfig, args: RobustRewardConfig, options: CompareOptions, roles: Roles
) -> RemediesResult:
    """Train once untreated and once with each remedy, in `args.output_dir`. Finished trainings are kept.

    A remedy takes its scores from the untreated run's own history, so that no test pair has a say in it.
    """
    require_remedies(options.remedies, (*DATA_REMEDIES, STOP))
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
        tested = {
            arm: [_test(arm, one, folder / f"fold-{fold}", model, args, options) for fold, one in enumerate(splits)]
            for arm in arms
        }
    untreated = pd.concat(tested[UNTREATED])
    return RemediesResult(
        model=model.model_name_or_path,
        folds=options.folds,
        shortcut=options.shortcut,
        trained_on=sum(len(one.parts["train"]) for one in splits) // options.folds,
        withheld=sum(one.dropped["train"] for one in splits) // options.folds,
        tested={name: int(untreated[name].sum()) for name in SLICES},
        arms=[_arm(arm, tested[arm], untreated) for arm in arms],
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
    arm: str, split: AdversarialSplit, fold: Path, model: ModelConfig, args: RobustRewardConfig, options: RemedyOptions
) -> pd.DataFrame:
    """The test pairs' margins and slices. `attrs["counts"]` says what the remedy did."""
    path = fold / arm / "margins.parquet"
    with unfinished(path) as is_due:
        if not is_due:
            return read_table(path, _MARGINS)
        train, counts = split.parts["train"], {}
        if arm in DATA_REMEDIES:
            try:
                train, remedy = apply_remedy(arm, train, load_scores(fold / UNTREATED), options)
            except DataError as error:
                logger.warning("%s is left out of %s. %s", arm, fold.name, error)
                unscored = read_table(fold / UNTREATED / path.name, _MARGINS).assign(margin=np.nan)
                return _with_counts(unscored, {"folds left out, as the scores would be noise": 1})
            counts = remedy.counts
        logger.info("Training %s, remedy: %s.", fold.name, arm)
        held_out = split.parts["validation"] if arm == STOP else None
        changes = {"output_dir": str(path.parent), "watch_memorization": arm == UNTREATED, "watch_final_pairs": -1}
        trainer = unobserved_trainer(model, args, train, held_out, split.parts["test"], **changes)
        stop = MemorizationStop().attach(trainer) if arm == STOP else None
        trainer.train()
        if stop:
            counts = {"steps taken": trainer.state.global_step, "planned": trainer.state.max_steps}
        margins = split.margins(trainer.reward_model(max_length=args.max_length))
        write_table(path, _with_counts(margins.assign(group=margins["group"].map(fingerprint)), counts), _MARGINS)
        del trainer, stop
        release_memory()
    return read_table(path, _MARGINS)


def _with_counts(table: pd.DataFrame, counts: dict[str, int]) -> pd.DataFrame:
    table.attrs = {"counts": counts}
    return table


def _arm(name: str, folds: list[pd.DataFrame], untreated: pd.DataFrame) -> RemedyArm:
    counts: Counter[str] = Counter()
    for fold in folds:
        counts.update(fold.attrs["counts"])
    table = pd.concat(folds)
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
