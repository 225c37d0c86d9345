"""`check` and the per-pair history from 100,000 to 1,000,000 pairs: time and peak memory, each in a fresh process.

python benchmarks/scale.py DATA check history
python benchmarks/scale.py . lists
"""

import argparse
import contextlib
import gzip
import io
import json
import multiprocessing
import random
import resource
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd

EPOCHS, BATCH = 3, 320


def check(data, size, folder):
    """The command, with no model, on a JSONL file of HH pairs that a number in each prompt makes distinct."""
    with gzip.open(Path(data, "hh_rlhf/helpful-base.jsonl.gz"), "rt") as lines:
        rows = [json.loads(line) for line in lines]
    path = folder / "pairs.jsonl"
    with path.open("w") as file:
        for number, row in enumerate(islice(cycle(rows), size)):
            print(
                json.dumps({k: text.replace("Human:", f"Human: ({number})", 1) for k, text in row.items()}), file=file
            )
    return timed_check(path)


def lists(data, size, folder):
    """The command on `size` scored answers of some 600 characters. Each prompt has four, and so six pairs."""
    from robust_rlhf.data.questions import builtin_questions

    rng, questions = random.Random(0), builtin_questions()
    sentences = [text for question in questions for text in (question.prompt, question.right, question.wrong)]
    path = folder / "lists.jsonl"
    with path.open("w") as file:
        for number in range(size // 4):
            answers = [
                {"text": " " + " ".join(rng.choices(sentences, k=rng.randint(10, 35))), "score": rng.randint(1, 10)}
                for _ in range(4)
            ]
            print(json.dumps({"prompt": f"({number}) {rng.choice(questions).prompt}", "answers": answers}), file=file)
    return timed_check(path)


def timed_check(path):
    from robust_rlhf.cli import check as command

    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        command.check(["--dataset_name", str(path), "--output_dir", str(path.with_name("report"))])
    return {"file GB": path.stat().st_size / 1e9, "CPU s": time.process_time() - began}


def history(data, size, folder):
    """Three epochs, recorded ten steps of 32 pairs at a time as a trainer's logs do, then saved and loaded."""
    from robust_rlhf.memorization.scores import PairHistory

    rng, pairs, costs = np.random.default_rng(0), PairHistory(), []
    for _ in range(EPOCHS):
        for ids in np.array_split(rng.permutation(size), size // BATCH):
            ids = pd.Series(ids.tolist(), dtype=object)
            visits = pd.DataFrame(
                {"pair_id": ids, "tie": False, "step": len(costs), "margin": rng.normal(size=len(ids))}
            )
            began = time.process_time()
            pairs.record(visits)
            costs.append(time.process_time() - began)
    began = time.process_time()
    pairs.save(folder / "history.parquet", {})
    saved = time.process_time()
    del pairs
    PairHistory.load(folder / "history.parquet")
    return {
        "ms a step": 1000 * np.mean(costs) / 10,
        "slowest log, ms": 1000 * max(costs),
        "record s": sum(costs),
        "save s": saved - began,
        "load s": time.process_time() - saved,
    }


def measured(work, data, size):
    with tempfile.TemporaryDirectory() as folder:
        found = work(data, size, Path(folder))
    return found | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder that holds hh_rlhf/")
    parser.add_argument("work", nargs="+", choices=["check", "lists", "history"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    flags = parser.parse_args()
    for name in flags.work:
        for size in flags.sizes:
            with multiprocessing.Pool(1) as fresh:
                found = fresh.apply(measured, (globals()[name], flags.data, size))
            print(f"{name}, {size:,}: " + ", ".join(f"{k} {v:.2f}" for k, v in found.items()), flush=True)
