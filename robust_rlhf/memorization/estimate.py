"""An estimate of counterfactual memorization from the history of ordinary training runs.

A memorized pair is one that the model did not believe at first, and then had to move far on.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset
from scipy.special import expit

from robust_rlhf.errors import DataError
from robust_rlhf.memorization.history import HISTORY_FILE, PairHistory
from robust_rlhf.memorization.scores import (
    MEASURES,
    SCORES_FILE,
    Basis,
    PairScores,
    contradicted,
    row_numbers,
    why_too_few,
)
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import Estimate, difference, level

logger = logging.getLogger(__name__)

# Least squares against the reference ensemble: `benchmarks/memorization_estimate.py` fits them again.
CONSTANT, PER_EARLY, PER_TRAVEL = 0.54, -0.64, 0.27
MIN_GAP = 0.05
_MIN_REVISITED = 0.9

AGREEMENT = (
    "From one run, the estimate's Spearman correlation with a full ensemble was 0.63 on the 5,103 pairs that it was "
    "fitted to. On three sets of 1,000 pairs or fewer it was 0.31 to 0.72, and from five models 0.59 to 0.82."
)
STAND_IN_AGREEMENT = (
    "In our one test, five stand-ins' memorization had a Spearman correlation of 0.45 with that of a model five times "
    "their size after three epochs, and of 0.12 after one."
)


def path_summary(history: pd.DataFrame) -> pd.DataFrame:
    """From each pair's probability at every visit, and after training.

    `position` is how far into the first epoch the pair came, from 0 to 1. `early` is the mean of its first two
    probabilities, the first weighted by `position`, since a model that has hardly trained has no opinion. `travel` is
    the whole distance that the probability moved, from a half, and `last` is where it ended, if that was measured.
    """
    # Where only a sample was scored after training, those pairs would seem to have travelled further.
    finals = history["final_margin"] if history["final_margin"].notna().mean() > 0.95 else [np.nan] * len(history)
    ends = ([final] if np.isfinite(final) else [] for final in finals)
    paths = [[*visits, *end] for visits, end in zip(history["margins"], ends, strict=True)]
    counts = np.array([len(path) for path in paths], dtype=int)
    start = counts.cumsum() - counts
    probability = expit(np.array([margin for path in paths for margin in path], dtype=float))
    before = np.roll(probability, 1)
    before[start] = 0.5
    first_step = np.array([steps[0] for steps in history["steps"]])
    # With `dataloader_drop_last`, a few pairs are first met after the first epoch has ended.
    epoch = min([first_step.max(), *(steps[1] for steps in history["steps"] if len(steps) > 1)])
    position = np.minimum(first_step / epoch, 1)
    return pd.DataFrame(
        {
            "position": position,
            "early": (position * probability[start] + probability[start + (counts > 1)]) / (position + 1),
            "travel": np.add.reduceat(np.abs(probability - before), start),
            "last": np.where(counts > 1, probability[start + counts - 1], np.nan),
        },
        index=history.index,
    )


def rule(path: pd.DataFrame) -> pd.Series:
    return CONSTANT + PER_EARLY * path["early"] + PER_TRAVEL * path["travel"]


def estimate_memorization(*histories: pd.DataFrame) -> PairScores:
    """From `MemorizationCallback.table()`. Several runs with different seeds are averaged, and agree better.

    Where the order would be unreliable there is no CM, and `basis.declined` says why and what to run.
    """
    runs = [history[~history["tie"]] for history in histories]
    if not runs or not all(map(len, runs)):
        raise DataError("There is no history of any pair other than ties, so there is nothing to estimate from.")
    rows = pd.concat([_one_run(run) for run in runs], ignore_index=True)
    table = rows.groupby("pair_id", sort=False, as_index=False).mean()
    table = table.assign(**{f"{name}_error": np.nan for name in MEASURES})
    gap = difference(level(table["seen_accuracy"]), level(table["unseen_accuracy"]))
    declined = why_not_to_rank(runs, gap, "at first sight") or why_too_few(len(table), len(runs))
    # The rule presumes that there is something to find. Where there is not, even its mean would mislead.
    table = table.assign(cm=np.nan) if declined else table
    basis = Basis("estimate", len(runs), declined=declined, first_sight=True)
    return PairScores(table, basis, runs[0].attrs.get("witnesses", ()))


def why_not_to_rank(runs: Sequence[pd.DataFrame], gap: Estimate, against: str = "on held-out ones") -> str | None:
    """`gap` is accuracy on seen pairs minus the accuracy that `against` names."""
    if min((run["visits"] > 1).mean() for run in runs) < _MIN_REVISITED:
        return (
            "Training did not meet every pair twice, and after one epoch even two full ensembles disagree. "
            "Train an ensemble of a smaller stand-in model for three epochs instead."
        )
    if (gap.low or 0) <= 0 or float(gap) < MIN_GAP:
        return f"Accuracy is not clearly higher on seen pairs than {against} ({gap:+.1%}), so there is little to rank."
    return None


def load_scores(*folders: str | Path) -> PairScores:
    """The scores in the output of `robust-rlhf memorization`, or else an estimate from each training run's output."""
    if len(folders) == 1 and Path(folders[0], SCORES_FILE).exists():
        return PairScores.load(folders[0])
    return estimate_memorization(*map(load_history, folders))


def load_history(folder: str | Path) -> pd.DataFrame:
    if not Path(folder, HISTORY_FILE).exists():
        raise DataError(f"{folder} has no {HISTORY_FILE}. Name the output folder of a run with watch_memorization on.")
    return PairHistory.load(Path(folder, HISTORY_FILE)).table()


def trained_on(pairs: Dataset, checkpoint: str) -> Dataset:
    """`pairs`, less those that the checkpoint's history shows were held out. Other data is returned whole."""
    if not Path(checkpoint, HISTORY_FILE).exists():
        return pairs
    history, row_of = PairHistory.load(Path(checkpoint, HISTORY_FILE)), row_numbers(pairs)
    rows = sorted(row_of[id_] for id_ in history if id_ in row_of)
    witnessed = any(id_ in row_of for id_, _ in history.witnesses)
    if not witnessed or contradicted(history.witnesses, pairs, row_of) or len(rows) in (0, len(pairs)):
        return pairs
    logger.warning(
        "Left out %d of %d pairs, which %s did not train on.", len(pairs) - len(rows), len(pairs), checkpoint
    )
    return pairs.select(rows)


def _one_run(history: pd.DataFrame) -> pd.DataFrame:
    path = path_summary(history)
    # The first steps of training say nothing about how well the model generalises.
    unseen = history["first_margin"].where(path["position"] >= 0.5)
    return pd.DataFrame(
        {
            "pair_id": history["pair_id"],
            "tm": path["last"],
            "tg": path["early"],
            "cm": rule(path),
            "seen_accuracy": wins(path["last"] - 0.5),
            "unseen_accuracy": wins(unseen),
            "unseen_margin": unseen,
        }
    )
