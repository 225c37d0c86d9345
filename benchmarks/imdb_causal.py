"""What Crome's causal pairs, neutral pairs and filter each add, with people's minimal edits as the causal pairs.

    python benchmarks/imdb_causal.py DATA [--seeds 0 1 2] [--ties]

DATA holds imdb_counterfactual/ (Kaushik, Hovy and Lipton, Apache-2.0): reviews, each followed by an edit that flips its
sentiment. An ordinary pair sets a positive review against a negative one of another film. Finished arms are kept.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import pandas as pd
from transformers import set_seed

from robust_rlhf import AugmentingCollator, RobustRewardConfig, RobustRewardTrainer
from robust_rlhf.augment.crome import diagnose_ties, informative
from robust_rlhf.augment.generated import as_dataset, generated
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import mean
from robust_rlhf.trainers import launch

MODEL, PROMPT = "google/bert_uncased_L-2_H-128_A-2", "Praise a film."
OUT = Path("out/imdb_causal")
MOST_WORDS = 110


def reviews(file):
    """The originals and their edits, row for row."""
    table = pd.read_csv(file, sep="\t")
    table["Text"] = " " + table["Text"].str.replace("<br />", " ")
    table = table[table["Text"].str.split().str.len().groupby(table["batch_id"]).transform("max") <= MOST_WORDS]
    return table.groupby("batch_id").nth(0), table.groupby("batch_id").nth(1)


def pair(chosen, rejected, prompt=PROMPT, tie=False):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "tie": tie}


def across_films(table, rounds=1):
    good, bad = (list(table["Text"][table["Sentiment"] == name]) for name in ("Positive", "Negative"))
    return [pair(a, b) for turn in range(rounds) for a, b in zip(good, bad[turn:] + bad[:turn], strict=False)]


def causal(originals, edits):
    both = zip(originals["Text"], edits["Text"], originals["Sentiment"], strict=True)
    return [pair(text, edit) if sentiment == "Positive" else pair(edit, text) for text, edit, sentiment in both]


def trained(pairs, added, seed):
    set_seed(seed)
    args = RobustRewardConfig(
        str(OUT / "scratch"), num_train_epochs=2, learning_rate=3e-4, warmup_steps=0.05, seed=seed,
        watch_memorization=False, watch_shortcuts=False, save_strategy="no", logging_strategy="no", disable_tqdm=True,
        **launch.defaults_for("reward"),
    )  # fmt: skip
    collator = AugmentingCollator({"added": as_dataset(added)}) if added else None
    trainer = RobustRewardTrainer(MODEL, args, collator, train_dataset=as_dataset(pairs))
    trainer.train()
    return trainer.reward_model(batch_size=64)


def run(data, seed):
    originals, edits = reviews(data / "imdb_counterfactual/train_paired.tsv.gz")
    held = [reviews(data / f"imdb_counterfactual/{part}_paired.tsv") for part in ("dev", "test")]
    test_originals, test_edits = (pd.concat(parts) for parts in zip(*held, strict=True))
    tests = {
        "two reviews": across_films(test_originals),
        "a review and its edit": causal(test_originals, test_edits),
        "two edited reviews": across_films(test_edits),
    }
    rng, ordinary, edited = random.Random(seed), across_films(originals), causal(originals, edits)
    neutral = [
        pair(row["chosen"], row["rejected"], rng.choice(builtin_questions()).prompt, tie=True)
        for row in rng.sample(ordinary + edited, len(ordinary))
    ]
    baseline = trained(ordinary, [], seed)
    arms = {"baseline": [], "causal": edited, "neutral": neutral, "causal and neutral": edited + neutral}
    arms["both, filtered"] = informative(edited + neutral, baseline, 0.2)
    tables = []
    for arm, added in arms.items():
        reward = trained(ordinary, added, seed) if added else baseline
        for test, rows in tests.items():
            right = wins(ScoredPairs(reward, as_dataset(rows)).margins(reward))
            columns = {"arm": arm, "pairs": len(ordinary) + len(added), "test": test, "right": right}
            tables.append(pd.DataFrame(columns).reset_index())
    pd.concat(tables).to_parquet(OUT / f"seed-{seed}.parquet")


def diagnose_neutrals(data, seed):
    ordinary, rng = across_films(reviews(data / "imdb_counterfactual/train_paired.tsv.gz")[0]), random.Random(seed)
    ties = [
        generated(
            "irrelevant_query", row, row["chosen"], row["rejected"], tie=True, asking=row | {"prompt": asked.prompt}
        )
        for row, asked in zip(ordinary, rng.choices(builtin_questions(), k=len(ordinary)), strict=True)
    ]
    found = diagnose_ties(ties, ordinary, trained(ordinary, [], seed))["irrelevant_query"]
    print(f"Seed {seed}: relative size {found.size:.2f}, correlation {found.echo:+.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--ties", action="store_true", help="only diagnose the neutral pairs")
    args = parser.parse_args()
    if args.ties:
        for seed in args.seeds:
            diagnose_neutrals(args.data, seed)
        return
    for seed in args.seeds:
        if not (OUT / f"seed-{seed}.parquet").exists():
            run(args.data, seed)
    table = pd.concat(pd.read_parquet(OUT / f"seed-{seed}.parquet") for seed in args.seeds)
    right = table.groupby(["arm", "test", "index"])["right"].mean()
    print(f"| Training | Pairs | {' | '.join(f'{t} ({len(right.baseline[t])})' for t in table['test'].unique())} |")
    for arm in table["arm"].unique():
        cells = [
            f"{right[arm][test].mean():.1%}, {mean(100 * np.subtract(right[arm][test], right['baseline'][test])):+.1f}"
            for test in table["test"].unique()
        ]
        print(f"| {arm} | {table['pairs'][table['arm'] == arm].mean():.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
