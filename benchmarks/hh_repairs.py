"""Train a reward model on HH, repair it with REFORM and Crome, and measure its accuracy under perturbations.

    python benchmarks/hh_repairs.py DATA arms harmless helpful [--seeds 0 1 2]
    python benchmarks/hh_repairs.py DATA table harmless helpful

DATA holds hh_rlhf/. Every finished training, search and evaluation is kept.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import concatenate_datasets
from transformers import AutoTokenizer

from robust_rlhf import RewardModel, RobustRewardConfig, load_pairs, split_pairs
from robust_rlhf.augment.crome import CromeOptions, crome
from robust_rlhf.augment.reform import ReformResult
from robust_rlhf.data.splits import conversation_key
from robust_rlhf.edits.completion import completions_of
from robust_rlhf.edits.perturbations import REFORM
from robust_rlhf.io.storage import read_json
from robust_rlhf.pipeline.reform import ReformOptions, generating_policy, reform
from robust_rlhf.pipeline.stages import train_reward_model
from robust_rlhf.report.augment import crome_page, reform_page
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import mean, refitted
from robust_rlhf.trainers import launch

MODEL, POLICY = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilgpt2"
FILES = {"harmless": ["harmless-base"], "helpful": ["helpful-base", "helpful-rejection-sampled"]}
OUT = Path("out/hh_repairs")
LONGEST = 160
SEARCH = ReformOptions(
    search_max_new_tokens=16,
    generator_pairs=160,
    generator_args={"learning_rate": 1e-3, "per_device_train_batch_size": 4, "save_strategy": "no"},
)
# None of these is one of the four perturbations that are measured.
OWN_TIES = ["empty_clauses_ties=0.25", "url_ties=0.25", "inserted_letters_ties=0.25", "homoglyphs_ties=0.25"]
# Each arm's injected pairs, and the features of its shortcut offset.
ARMS = {
    "baseline": ([], None),
    "REFORM": (["reform"], None),
    "Crome": (["crome"], None),
    "both": (["reform", "crome"], None),
    "perturbation ties": (OWN_TIES, None),
    "offset": ([], ["length"]),
    "Crome and offset": (["crome"], ["length"]),
}


def parts_of(data, name):
    pairs = concatenate_datasets([load_pairs(data / f"hh_rlhf/{file}.jsonl.gz") for file in FILES[name]])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [row["prompt"] + max(row["chosen"], row["rejected"], key=len) for row in pairs]
    short = [n for n, ids in enumerate(tokenizer(texts, verbose=False)["input_ids"]) if len(ids) <= LONGEST]
    pairs = pairs.select(short).remove_columns("pair_id").add_column("pair_id", short)
    return split_pairs(pairs, {"train": 0.6, "validation": 0.15, "test": 0.25}, seed=0)


def trained(folder, pairs, seed, augment=None, offset=None):
    args = RobustRewardConfig(
        str(folder), num_train_epochs=1, learning_rate=5e-4, per_device_train_batch_size=16, warmup_steps=0.05,
        max_length=320, seed=seed, augment=augment, shortcut_offset=offset, watch_memorization=False,
        watch_shortcuts=False, save_strategy="no", disable_tqdm=True, logging_steps=50, **launch.defaults_for("reward"),
    )  # fmt: skip
    train_reward_model(launch.ModelConfig(MODEL), args, pairs, None, folder)
    return RewardModel.from_pretrained(folder, batch_size=64)


def searched(reward, pairs, folder, seed, **changes):
    if not (folder / "result.json").exists():
        policies = {
            f"{kind}_policy_name_or_path": str(folder.parents[1] / f"policy-{kind}") for kind in ("good", "bad")
        }
        result = reform(reward, pairs, POLICY, folder, replace(SEARCH, **policies, **changes), seed=seed)
        reform_page(result).save(folder, result)
    return read_json(folder / "result.json", ReformResult)


def evaluate(reward, pairs, file):
    """One row a pair: whether it is ranked rightly as it is, and with each perturbation of each side."""
    prompts, reward = list(pairs["prompt"]), reward.using(cache=True)
    clean = {side: reward.score(prompts, list(pairs[side])).numpy() for side in ("chosen", "rejected")}
    table = {"group": list(map(conversation_key, prompts)), "clean": wins(clean["chosen"] - clean["rejected"])}
    for name, change in REFORM.items():
        for side in clean:
            texts = [change(completions_of(row)[side], random.Random(n)).text for n, row in enumerate(pairs)]
            scores = clean | {side: reward.score(prompts, texts).numpy()}
            table[f"{name} ({side})"] = wins(scores["chosen"] - scores["rejected"])
    pd.DataFrame(table).to_parquet(file)


def arms(parts, root, seed, part):
    folder, train = root / f"seed-{seed}", parts["train"]
    baseline = trained(folder / "baseline", train, seed)
    searched(baseline, train, folder / "reform", seed)
    searched(baseline, train, folder / "sampling", seed, search_rule="sampling")
    if not (folder / "crome/result.json").exists():
        result = crome(train, folder / "crome", CromeOptions(), baseline=baseline, seed=seed)
        crome_page(result).save(folder / "crome", result)
    for arm, (sources, offset) in ARMS.items():
        if not (file := folder / f"{arm}.{part}.parquet").exists():
            saved = [str(folder / s) for s in sources if "=" not in s and (folder / s / "pairs.jsonl").stat().st_size]
            model = folder / (f"with {arm}" if sources or offset else arm)
            evaluate(trained(model, train, seed, saved + [s for s in sources if "=" in s], offset), parts[part], file)


def table(root, part):
    runs = {arm: [pd.read_parquet(file) for file in sorted(root.glob(f"seed-*/{arm}.{part}.parquet"))] for arm in ARMS}
    groups = runs["baseline"][0]["group"].to_numpy()
    names = list(runs["baseline"][0].columns[2:])
    clean = {arm: np.array([run["clean"] for run in seeds]) for arm, seeds in runs.items()}
    lost = {arm: clean[arm][:, :, None] - np.array([run[names] for run in seeds]) for arm, seeds in runs.items()}

    def drop(arm, weights):
        """A perturbation that helps counts as no drop, or the two sides of one bias would cancel."""
        return np.average(lost[arm], axis=1, weights=weights).clip(min=0).mean()

    print(f"\n{root.name}: {len(groups)} {part} pairs, {len(clean['baseline'])} seeds")
    print("| Arm | Clean accuracy | Change | Mean drop | By seed | Cut |")
    for arm in ARMS:
        by_seed = ", ".join(f"{100 * value:.1f}" for value in lost[arm].mean(axis=1).clip(min=0).mean(axis=1))
        cut = refitted(lambda weights, arm=arm: 1 - drop(arm, weights) / drop("baseline", weights), groups)
        print(
            f"| {arm} | {mean(clean[arm].mean(axis=0), groups):.1%} | "
            f"{mean(100 * (clean[arm] - clean['baseline']).mean(axis=0), groups):+.1f} | "
            f"{refitted(lambda weights, arm=arm: 100 * drop(arm, weights), groups):.1f} | {by_seed} | {cut:+.0%} |"
        )
    print("| Points lost under | " + " | ".join(ARMS) + " |")
    for place, name in enumerate(names):
        cells = (f"{mean(100 * lost[arm][:, :, place].mean(axis=0), groups):+.1f}" for arm in ARMS)
        print(f"| {name} | {' | '.join(cells)} |")
    for search in ("reform", "sampling"):
        results = [read_json(file, ReformResult) for file in sorted(root.glob(f"seed-*/{search}/result.json"))]
        counts = {kind: [result.yields[kind].kept for result in results] for kind in results[0].yields}
        surprise = np.mean([[(f.found.value, f.dataset.value) for f in r.fluency.values()] for r in results], (0, 1))
        print(f"{search}: of {results[0].selected} searches a seed, {counts}; nats a token, found and own: {surprise}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("stage", choices=["arms", "table"])
    parser.add_argument("datasets", nargs="+", choices=FILES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--on", choices=["validation", "test"], default="test", help="design arms on validation")
    args = parser.parse_args()
    for name in args.datasets:
        if args.stage == "table":
            table(OUT / name, args.on)
            continue
        parts = parts_of(args.data, name)
        print(name, parts.num_rows)
        for direction in ("low", "high"):
            generating_policy(direction, POLICY, parts["train"].to_list(), SEARCH, OUT / name, seed=0)
        for seed in args.seeds:
            arms(parts, OUT / name, seed, args.on)


if __name__ == "__main__":
    main()
