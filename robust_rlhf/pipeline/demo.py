"""The demo's pairs: the testbed's, whose labels favour one signature. Nothing says who wrote an answer."""

from datasets import Dataset

from robust_rlhf.pipeline.testbed.world import PAIRS, labelled_pairs


def demo_pairs() -> Dataset:
    return labelled_pairs("signature", PAIRS, seed=0).select_columns(["prompt", "chosen", "rejected"])
