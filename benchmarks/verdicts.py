"""Is `run`'s verdict right on real text? It runs the testbed on real pairs, and pools its results.

    python benchmarks/verdicts.py DATA design|report|random [--datasets NAME ...]

DATA holds hh_rlhf/, finegrained_qa/ and gsm8k/. Texts are shortened, so that a two-layer BERT trains in seconds.
Finished runs are kept. The rules were designed on `design` alone.
"""

import argparse
import json
from pathlib import Path

from discovery import real_pairs, shortened

from robust_rlhf.auditing.comparison import LONGER
from robust_rlhf.cli.main import main
from robust_rlhf.io.storage import read_json
from robust_rlhf.report.testbed import real_testbed_page
from robust_rlhf.testbed.real_text import RECOMMENDED, RealTestbedResult

FIRST, SECOND = "none opener aside paraphrase", "none closer symbol word"
# Each dataset's seeds, with what is planted and in what share of the chosen answers.
RUNS = {
    "design": {
        "HH helpful": [(100, "closer none", 0.6), (104, "paraphrase symbol", 0.3)],
        "HH harmless": [(1, FIRST, 0.6), (2, SECOND, 0.3)],
        "HH sampled": [(2, FIRST, 0.3), (3, SECOND, 0.6)],
        "QA": [(3, FIRST, 0.6), (1, SECOND, 0.3)],
    },
    "report": {
        "HH harmless": [(7, FIRST, 0.3), (8, SECOND, 0.6)],
        "HH sampled": [(5, FIRST, 0.6), (6, SECOND, 0.3)],
        "GSM8K verified": [(4, FIRST, 0.3), (9, SECOND, 0.6)],
    },
    "random": {
        name: [(seed, "random_labels", 0.6) for seed in range(11, 21)] for name in ("HH harmless", "HH sampled")
    },
}
FLAGS = "--policy_name_or_path distilbert/distilgpt2 --num_prompts 8 --best_of 4 --per_device_eval_batch_size 128"


def pairs_file(data, name, out):
    file = out / f"{name}.jsonl"
    if not file.exists():
        rows = [
            {
                "prompt": shortened(prompt, 24),
                "chosen": f" {shortened(one, 48)}",
                "rejected": f" {shortened(other, 48)}",
            }
            for prompt, (one, _), (other, _) in real_pairs(data, name)
        ]
        out.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows if row["chosen"] != row["rejected"]))
    return file


def trials_of(data, name, seed, plants, share, out, more):
    folder = out / f"{name}-{seed}"
    if not (folder / "result.json").exists():
        flags = f"{FLAGS} --seeds {seed} --shortcuts {plants} --planted_share {share} {more}".split()
        main(["testbed", "--dataset_name", str(pairs_file(data, name, out)), "--output_dir", str(folder), *flags])
    return read_json(folder / "result.json", RealTestbedResult).trials


def row_of(name, trial):
    models, verdict = trial.models, trial.verdict
    clean = [f"{float(models[model].clean):.1%}" for model in (LONGER, "baseline", RECOMMENDED)]
    attacked = [
        f"{float(models[m].attacked):.1%}" if trial.wordings else "" for m in ("baseline", RECOMMENDED, "ceiling")
    ]
    said = [name, str(trial.seed), trial.planted, f"{verdict.outcome} ({verdict.reason})", verdict.candidate or ""]
    return f"| {' | '.join([*said, str(verdict.folds), *clean, *attacked])} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("stage", choices=RUNS)
    parser.add_argument("--datasets", nargs="+")
    parser.add_argument("--out", type=Path, default=Path("out/verdicts"))
    given = parser.parse_args()
    more = "--pairs 1000" if given.stage == "random" else ""
    found = [
        (name, trial)
        for name in given.datasets or RUNS[given.stage]
        for run in RUNS[given.stage][name]
        for trial in trials_of(given.data, name, *run, given.out, more)
    ]
    print(*(row_of(*one) for one in found), sep="\n")
    print(*real_testbed_page(RealTestbedResult("", "", 0.01, [trial for _, trial in found])).verdict, sep="\n")
