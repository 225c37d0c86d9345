"""How well the estimates of counterfactual memorization agree with a full ensemble (Spearman).

    python benchmarks/memorization_estimate.py DATA [reference] [elsewhere] [stand-in]

`reference` trains nothing. It fits the rule's constants again, and tests them on pairs that they were not fitted to.
"""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit
from scipy.stats import spearmanr

from robust_rlhf.memorization.estimate import estimate_memorization, path_summary, rule
from robust_rlhf.memorization.scores import PairHistory
from robust_rlhf.stats.intervals import spearman

STEPS_PER_EPOCH = 160


def reference(data, epochs):
    """The ensemble's scores by pair_id, and the histories of the four runs on all the pairs."""
    table = pd.read_csv(Path(data, f"memorization_reference/epochs{epochs}.csv.gz"))
    margins = logit(table.filter(regex="epoch|final").clip(1e-6, 1 - 1e-6))
    histories = []
    for run in range(4):
        history, first = PairHistory(), 1 + (table[f"run{run}_position"] * (STEPS_PER_EPOCH - 1)).round().astype(int)
        for epoch in range(epochs):
            visits = {"step": first + epoch * STEPS_PER_EPOCH, "margin": margins[f"run{run}_epoch{epoch + 1}"]}
            history.record(pd.DataFrame({"pair_id": table["pair"], "tie": False, **visits}))
        history.record_final(table["pair"], margins[f"run{run}_final"])
        histories.append(history.table())
    return table.set_index("pair")[["tm", "tg"]].eval("cm = tm - tg"), histories


def agreement(truth, tables, column):
    found = [spearmanr(table[column], table["pair_id"].map(truth))[0] for table in tables]
    return f"{np.mean(found):.3f} ({min(found):.3f} to {max(found):.3f} over {len(found)})"


def on_reference(data):
    truth, histories = reference(data, 3)
    print("Cumulative loss:", agreement(truth["cm"], histories, "cumulative_loss"))
    for runs in (1, 2, 3, 4):
        tables = [estimate_memorization(*chosen).table for chosen in combinations(histories, runs)]
        print(f"The rule, {runs - 1} extra models:", agreement(truth["cm"], tables, "cm"))
    print("TG from one run:", agreement(truth["tg"], [estimate_memorization(h).table for h in histories], "tg"))

    x = np.stack([path_summary(history).assign(one=1)[["one", "early", "travel"]] for history in histories])

    def fitted(pairs):
        return np.linalg.lstsq(x[:, pairs].reshape(-1, 3), np.tile(truth["cm"][pairs], 4), rcond=None)[0]

    even = np.arange(len(truth)) % 2 == 0
    print("Constant, early and travel:", fitted(even | ~even).round(2))
    halves = [spearmanr(run[~half] @ fitted(half), truth["cm"][~half])[0] for half in (even, ~even) for run in x]
    print(f"Fitted on half of the pairs, tested on the other: {np.mean(halves):.3f}")

    truth, histories = reference(data, 1)
    estimates = [estimate_memorization(history) for history in histories]
    forced = [history.assign(cm=rule(path_summary(history))) for history in histories]
    print(f"One epoch: {sum(bool(e.basis.declined) for e in estimates)} of 4 decline.")
    print("  The rule, if forced:", agreement(truth["cm"], forced, "cm"))
    print("  TG:", agreement(truth["tg"], [estimate.table for estimate in estimates], "tg"))
    print("  First-sight margin against TG:", agreement(truth["tg"], histories, "first_margin"))


def elsewhere(data):
    """Each member, and each repeat of five, against the twenty members of the other repeats."""
    from memorization_setup import flipped_pairs, human_pairs, trained_ensemble

    sets = {name: human_pairs(data, name) for name in ("pandalm", "tulu")} | {"flipped": flipped_pairs(data)[0]}
    print("| Data | Cumulative loss | One run | Five models, unblended | Five models | Declined | Reliability |")
    for name, pairs in sets.items():
        ensemble, found, declined = trained_ensemble(name, pairs), [], 0
        for repeat in np.arange(25).reshape(5, 5).tolist():
            others = ensemble.scores_of([member for member in range(25) if member not in repeat])
            five = ensemble.scores_of(repeat).table.eval("plain = tm - tg")
            for history in map(ensemble.history, repeat):
                declined += bool(estimate_memorization(history).basis.declined)
                one = history.assign(cm=rule(path_summary(history)))
                tables = ((one, "cumulative_loss"), (one, "cm"), (five, "plain"), (five, "cm"))
                truth = others.table.set_index("pair_id")["cm"]
                found.append([spearmanr(table[column], table["pair_id"].map(truth))[0] for table, column in tables])
        means = " | ".join(f"{value:.2f}" for value in np.mean(found, axis=0))
        print(f"| {name} | {means} | {declined} of 25 | {ensemble.scores().basis.reliability:.2f} |")
        tens = [ensemble.scores_of(list(range(first, first + 10))) for first in (0, 10)]
        told, seen = np.mean([ten.basis.reliability for ten in tens]), spearmanr(*(ten.table["cm"] for ten in tens))[0]
        print(f"  Two ensembles of ten: reliability {told:.2f}, agreement {seen:.2f}")


def stand_in(data):
    from memorization_setup import reference_stand_in

    scores = reference_stand_in(data).scores()
    print(scores.basis, f"unseen accuracy {scores.unseen_accuracy:.1%}")
    for epochs in (3, 1):
        truth = reference(data, epochs)[0].loc[scores.table["pair_id"]]
        for measure in ("cm", "tg"):
            print(f"{measure} of MiniLM after {epochs} epochs: {spearman(scores.table[measure], truth[measure])}")


def main():
    parts = {"reference": on_reference, "elsewhere": elsewhere, "stand-in": stand_in}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("parts", nargs="*", default=list(parts))
    flags = parser.parse_args()
    for part in flags.parts:
        parts[part](flags.data)


if __name__ == "__main__":
    main()
