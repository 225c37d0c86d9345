"""Remedies by name, and what each does to accuracy on a shortcut-adversarial split."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf.data.duplicates import SIMILARITY
from robust_rlhf.data.kept_splits import Grouping, kept_split
from robust_rlhf.data.splits import split_rows
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.flags import option
from robust_rlhf.memorization import remedies
from robust_rlhf.memorization.adversarial import SLICES, AdversarialSplit, adversarial_split, slice_accuracy
from robust_rlhf.memorization.counterfactual import FOLDS, held_out_rows
from robust_rlhf.memorization.estimate import load_scores
from robust_rlhf.memorization.metadata import Roles
from robust_rlhf.memorization.remedies import Remedy
from robust_rlhf.memorization.scores import PairScores
from robust_rlhf.pipeline.trainings import release_memory, training_settings, unobserved_trainer
from robust_rlhf.report.memorization_results import RemediesResult, RemedyArm
from robust_rlhf.settings import Settings
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import Estimate, mean
from robust_rlhf.storage import Format, fingerprint, read_table, write_table
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.defaults import options_of
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.preparation import with_pair_ids
from robust_rlhf.trainers.reward import RobustRewardConfig
from robust_rlhf.trainers.stopping import MemorizationStop
from robust_rlhf.workspace import WORK_FILE, claimed, require_same_work, rows_fingerprint

logger = logging.getLogger(__name__)

DATA_REMEDIES = ("deduplicate", "drop_mislabelled", "drop_memorized", "downweight_memorized")
STOP, UNTREATED = "stop_on_memorization", "none"
_MARGINS = Format("TestMargins")
_SHARES = {"train": 0.875, "validation": 0.125}


@dataclass(kw_only=True)
class RemedyOptions:
    memorized_share: float = option(remedies.SHARE, "The share of the pairs, by CM, to drop or to down-weight.")
    memorized_weight: float = option(remedies.WEIGHT, "The weight that down-weighting gives them.")
    duplicate_similarity: float = option(SIMILARITY, "How alike the prompts and both answers of near-duplicates are.")

    def __post_init__(self) -> None:
        if not (0 < self.memorized_share < 1 and 0 <= self.memorized_weight < 1 and 0 < self.duplicate_similarity <= 1):
            raise ConfigError("memorized_share, memorized_weight and duplicate_similarity must be between 0 and 1.")


@dataclass(kw_only=True)
class SplitOptions:
    folds: int = option(1, "Test on this many fifths of the conversations in turn, and pool them. 5 tests every pair.")
    shortcut: str = option("length", "The surface feature that points the wrong way in the adversarial pairs.")
    withheld_share: float = option(0.15, "The share of pairs given up for unseen generators, and for unseen users.")


def apply_remedies(
    pairs: Dataset, names: Sequence[str], scores: PairScores | None = None, options: RemedyOptions | None = None
) -> tuple[Dataset, list[Remedy]]:
    """Apply each of `DATA_REMEDIES` that is named, in the order given. All but `deduplicate` need `scores`."""
    require_remedies(names, DATA_REMEDIES)
    options, done = options or RemedyOptions(), []
    for name in names:
        if name == "deduplicate":
            pairs, remedy = remedies.deduplicate(pairs, options.duplicate_similarity)
        elif scores is None:
            raise ConfigError(f"{name} needs --scores: the output folder of `memorization`, or of a training run.")
        elif name == "drop_mislabelled":
            pairs, remedy = remedies.drop_mislabelled(pairs, scores)
        elif name == "drop_memorized":
            pairs, remedy = remedies.drop_memorized(pairs, scores, options.memorized_share)
        else:
            pairs, remedy = remedies.downweight_memorized(
                pairs, scores, options.memorized_share, options.memorized_weight
            )
        done.append(remedy)
    return pairs, done


def require_remedies(names: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"Unknown remedies {unknown}. Choose from: {', '.join(known)}.")


def compare_remedies(
    pairs: Dataset,
    model: ModelConfig,
    args: RobustRewardConfig,
    names: Sequence[str] = (),
    *,
    roles: Roles | None = None,
    split: SplitOptions | None = None,
    options: RemedyOptions | None = None,
) -> RemediesResult:
    """Train once untreated and once with each remedy, in `args.output_dir`. Finished trainings are kept.

    A remedy takes its scores from the untreated run's own history, so that no test pair has a say in it.
    """
    require_remedies(names, (*DATA_REMEDIES, STOP))
    roles, split, options = roles or Roles.find(pairs.column_names), split or SplitOptions(), options or RemedyOptions()
    if not 1 <= split.folds <= FOLDS:
        raise ConfigError(f"folds must be from 1 to {FOLDS}, not {split.folds}.")
    if args.world_size > 1:
        raise ConfigError("Remedies are compared in one process. Start this without a launcher.")
    model = launch.ModelConfig(model_name_or_path=model) if isinstance(model, str) else model
    pairs, arms = with_pair_ids(pairs), list(dict.fromkeys([UNTREATED, *names]))
    settings = {"shortcut": split.shortcut, "withheld_share": split.withheld_share}
    with claimed(args.output_dir) as folder:
        if (folder / "members").exists():
            raise ConfigError(f"{folder} holds an ensemble. Choose another --output_dir.")
        if not any(folder.glob("fold-*/*/margins.parquet")):
            # A start that failed leaves nothing to protect.
            (folder / WORK_FILE).unlink(missing_ok=True)
        splits = [_split(pairs, folder, fold, roles, split, args) for fold in range(split.folds)]
        given = Settings(settings | asdict(roles)) | Settings.of(rows_fingerprint, {"dataset": pairs})
        require_same_work(folder, training_settings(model, args) | given | options_of(options))
        logger.info("%d trainings, each on about %d pairs.", len(arms) * split.folds, len(splits[0].parts["train"]))
        tested = {
            arm: [_test(arm, one, folder / f"fold-{fold}", model, args, options) for fold, one in enumerate(splits)]
            for arm in arms
        }
    untreated = pd.concat(tested[UNTREATED])
    return RemediesResult(
        model=model.model_name_or_path,
        folds=split.folds,
        shortcut=split.shortcut,
        trained_on=sum(len(one.parts["train"]) for one in splits) // split.folds,
        withheld=sum(one.dropped["train"] for one in splits) // split.folds,
        tested={name: int(untreated[name].sum()) for name in SLICES},
        arms=[_arm(arm, tested[arm], untreated) for arm in arms],
        longer_wins=slice_accuracy(pd.concat([one.length_margins() for one in splits])),
    )


def _split(
    pairs: Dataset, folder: Path, fold: int, roles: Roles, options: SplitOptions, args: RobustRewardConfig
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
    if not path.exists():
        train, counts = split.parts["train"], {}
        if arm in DATA_REMEDIES:
            try:
                train, (remedy,) = apply_remedies(train, [arm], load_scores(fold / UNTREATED), options)
            except DataError as error:
                logger.warning("%s is left out of %s. %s", arm, fold.name, error)
                return _with_counts(
                    read_table(fold / UNTREATED / path.name, _MARGINS).assign(margin=np.nan),
                    {"folds left out, as the scores would be noise": 1},
                )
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
    gain, groups = wins(table["margin"]) - wins(untreated["margin"]), table["group"].to_numpy()
    change = {
        part: Estimate() if name == UNTREATED else mean(np.where(table[part], gain, np.nan), groups) for part in SLICES
    }
    return RemedyArm(
        name, ", ".join(f"{count:,} {what}" for what, count in counts.items()), slice_accuracy(table), change
    )
