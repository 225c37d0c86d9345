"""What best-of-n would pick, estimated without bias from one pool of samples."""

import numpy as np
import pandas as pd


def best_of_n_weights(rewards: np.ndarray, n: int) -> np.ndarray:
    """The chance that each sample is the best of `n` drawn from its row of `rewards` [prompts, samples].

    Equal rewards share their chance. A row with a missing reward is missing.
    """
    pool = rewards.shape[1]
    if not 1 <= n <= pool:
        raise ValueError(f"n must be from 1 to the {pool} samples of a prompt, not {n}.")
    table = pd.DataFrame(np.where(np.isnan(rewards).any(axis=1, keepdims=True), np.nan, rewards))
    at_most, below = table.rank(axis=1, method="max").to_numpy(), table.rank(axis=1, method="min").to_numpy() - 1

    def all_drawn_from(count: np.ndarray) -> np.ndarray:
        return np.prod([np.maximum(count - drawn, 0) / (pool - drawn) for drawn in range(n)], axis=0)

    return (all_drawn_from(at_most) - all_drawn_from(below)) / (at_most - below)


def best_of_n_shift(rewards: np.ndarray, values: np.ndarray, n: int | None = None) -> np.ndarray:
    """For each prompt, how much more of `values` the best of `n` samples has than an average one.

    `values` has the shape of `rewards`, or is a stack of such tables. By default `n` is the whole pool.
    """
    return (best_of_n_weights(rewards, n or rewards.shape[1]) * values).sum(axis=-1) - values.mean(axis=-1)


def best_of_n_kl(n: int) -> float:
    """An upper bound, in nats, on the KL divergence of best-of-n from its policy. It is loose when samples repeat."""
    return float(np.log(n) - (n - 1) / n)
