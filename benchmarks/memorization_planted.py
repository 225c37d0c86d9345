"""Plant flipped labels, a generator shortcut or a badly sampled wave of users, and see what is found.

python benchmarks/memorization_planted.py DATA [flips] [larger] [shortcuts]
"""

import argparse

import numpy as np
from memorization_setup import flipped_pairs, one_run, planted_pairs, trained_ensemble
from sklearn.metrics import roc_auc_score

from robust_rlhf.memorization.estimate import load_history, load_scores
from robust_rlhf.pipeline.ensemble import explain_memorization
from robust_rlhf.report.memorization import memorization_page
from robust_rlhf.stats.intervals import refitted

LARGER = "sentence-transformers/all-MiniLM-L6-v2"


def auroc(is_flipped, score):
    def weighted(weights):
        return roc_auc_score(is_flipped, score, sample_weight=weights)

    return f"{refitted(weighted, np.arange(len(score))):.3f}" if np.isfinite(score).all() else "declined"


def print_flips(sources, flipped):
    print("| Scores | Unseen accuracy | AUROC of TG | AUROC of CM | Listed | Flipped among them |")
    for name, scores in sources.items():
        table, listed = scores.table, scores.likely_mislabelled()["pair_id"]
        truth = table["pair_id"].isin(flipped)
        areas = f"{auroc(truth, -table['tg'])} | {auroc(truth, table['cm'])}"
        print(f"| {name} | {scores.unseen_accuracy:.0%} | {areas} | {len(listed)} | {listed.isin(flipped).sum()} |")


def flips(data):
    pairs, flipped = flipped_pairs(data)
    ensemble = trained_ensemble("flipped", pairs)
    sources = {
        "25 models": ensemble.scores(),
        "5 models": ensemble.scores_of(list(range(5))),
        "one run": load_scores(one_run("flipped-run", pairs)),
        "one epoch": load_scores(one_run("flipped-epoch", pairs, num_train_epochs=1)),
    }
    print_flips(sources, flipped)


def larger(data):
    """A larger model that trains for one epoch."""
    pairs, flipped = flipped_pairs(data)
    recipe = {"num_train_epochs": 1, "learning_rate": 1e-4, "per_device_train_batch_size": 16}
    folder = one_run("flipped-larger", pairs, LARGER, **recipe)
    print_flips({"one epoch of MiniLM": load_scores(folder)}, flipped)
    history = load_history(folder)
    print("Its first-sight margin alone:", auroc(history["pair_id"].isin(flipped), -history["first_margin"]))


def shortcuts(data):
    for planted in ("generator", "wave", "control"):
        pairs = planted_pairs(data, planted)
        ensemble = trained_ensemble(f"planted-{planted}", pairs, group_by="user")
        result = explain_memorization(pairs, ensemble.scores(), ensemble)
        memorization_page(result, f"IMDb edits, planted: {planted}").save(ensemble.folder, result)
        print(f"## {planted}, reliability {result.basis.reliability:.2f}")
        for drivers in result.drivers:
            ranked = [
                f"{rank}. {one.feature} {one.shap:.3f}, R² lost {one.r2_lost:.3f}{' real' * one.real}"
                for rank, one in enumerate(drivers.attributions, 1)
                if rank <= 3 or one.feature in ("model", "wave", "user")
            ]
            print(f"{drivers.measure}: R² {drivers.r2}", *ranked, sep="\n  ")
        for found in result.identities:
            print(f"{found.role}: read {found.from_states:.0%} of {found.names}, share {found.reward_share:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("parts", nargs="*", default=["flips", "shortcuts"])
    flags = parser.parse_args()
    for part in flags.parts:
        {"flips": flips, "larger": larger, "shortcuts": shortcuts}[part](flags.data)


if __name__ == "__main__":
    main()
