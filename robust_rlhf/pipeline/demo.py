"""The demo's pairs: the testbed's, with length planted in the labels."""

from datasets import Dataset

from robust_rlhf.pipeline.testbed.world import PAIRS, labelled_pairs


def demo_pairs() -> Dataset:
    return labelled_pairs("length", PAIRS, seed=0)
