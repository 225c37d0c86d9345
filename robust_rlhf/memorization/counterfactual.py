"""Counterfactual memorization (arXiv 2607.24484): which model trains on which pair, and the scores that follow."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit

from robust_rlhf.errors import DataError
from robust_rlhf.memorization.estimate import estimate_memorization, why_not_to_rank
from robust_rlhf.memorization.scores import Basis, PairScores
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import mean
from robust_rlhf.storage import fingerprint

FOLDS = 5
MIN_RELIABILITY = 0.5
# One held-out model is a noisy witness, so the rule, averaged over the four others, counts for more.
_MEASURED_SHARE = 0.3


def held_out_rows(keys: Sequence[str], member: int, seed: int) -> np.ndarray:
    """Which rows `member` never trains on. Each five members hold every row out once, and one key's rows together."""
    repeat, fold = divmod(member, FOLDS)
    group, names = pd.factorize(np.array(keys, dtype=object))
    if len(names) < FOLDS:
        raise DataError(f"{len(names)} distinct prompts or users cannot fill {FOLDS} folds. Group by something finer.")
    sizes, fold_of = np.bincount(group), np.zeros(len(names), int)
    folds = [(0, number) for number in range(FOLDS)]
    # Each group joins the smallest fold. The order is random, since by size the repeats would be alike.
    for index in sorted(range(len(names)), key=lambda index: fingerprint(seed, repeat, names[index])):
        size, fold_of[index] = folds[0]
        heapq.heapreplace(folds, (size + sizes[index], int(fold_of[index])))
    return fold_of[group] == fold


def ensemble_scores(pair_ids: Sequence[object], margins: np.ndarray, held_out: np.ndarray) -> PairScores:
    """`margins` and `held_out` have shape [members, pairs], and hold whole repeats of five members."""
    probability = expit(margins)
    # Every pair is out equally often, so each side is a full table, in the order of the members.
    seen, unseen = (probability.T[side.T].reshape(len(pair_ids), -1) for side in (~held_out, held_out))
    unseen_margins = margins.T[held_out.T].reshape(unseen.shape)
    tm_error, tg_error = (pd.DataFrame(side).sem(axis=1).to_numpy() for side in (seen, unseen))
    table = pd.DataFrame(
        {
            "pair_id": pair_ids,
            "tm": seen.mean(axis=1),
            "tg": unseen.mean(axis=1),
            "cm": seen.mean(axis=1) - unseen.mean(axis=1),
            "tm_error": tm_error,
            "tg_error": tg_error,
            "cm_error": np.hypot(tm_error, tg_error),
            "seen_accuracy": wins(seen - 0.5).mean(axis=1),
            "unseen_accuracy": wins(unseen_margins).mean(axis=1),
            "unseen_margin": unseen_margins.mean(axis=1),
        }
    )
    found = reliability(seen.reshape(*unseen.shape, FOLDS - 1).mean(axis=2) - unseen)
    declined = None
    if found is None:
        declined = "One repeat of five models cannot be checked against another."
    elif found < MIN_RELIABILITY:
        declined = (
            f"A second ensemble would agree with this one at only {found:.2f} (Spearman), and a ranking needs "
            f"{MIN_RELIABILITY}. Either the model memorizes little, or it takes more members to tell."
        )
    return PairScores(table, Basis("ensemble", len(margins), found, declined))


def reliability(by_repeat: np.ndarray) -> float | None:
    """The Spearman correlation to expect between two ensembles, from each repeat's own CM, shape [pairs, repeats].

    It is the mean correlation between repeats, stepped up to their number by the Spearman-Brown formula.
    """
    repeats = by_repeat.shape[1]
    if repeats < 2:
        return None
    between = pd.DataFrame(by_repeat).corr("spearman").fillna(0).to_numpy()[np.triu_indices(repeats, 1)]
    single = max(0.0, float(between.mean()))
    return repeats * single / (1 + (repeats - 1) * single)


def five_model_estimate(measured: PairScores, histories: Sequence[pd.DataFrame]) -> PairScores:
    """One repeat is too noisy to be called a measurement, so its CM is blended with the rule on its own histories."""
    table = measured.table
    rule = table["pair_id"].map(estimate_memorization(*histories).table.set_index("pair_id")["cm"]).fillna(table["cm"])
    declined = why_not_to_rank(histories, mean(table["seen_accuracy"] - table["unseen_accuracy"]))
    return PairScores(
        table.assign(cm=_MEASURED_SHARE * table["cm"] + (1 - _MEASURED_SHARE) * rule, tm_error=np.nan),
        replace(measured.basis, kind="estimate", declined=declined),
    )
