"""The three findings of "What do Reward Models Memorize?" on human labels, and what each remedy does.

python benchmarks/memorization_findings.py DATA findings|remedies [pandalm] [tulu]
"""

import argparse

from memorization_setup import MODEL, human_pairs, recipe, trained_ensemble

from robust_rlhf.memorization.adversarial import ADVERSARIAL
from robust_rlhf.memorization.drivers import Roles
from robust_rlhf.pipeline.ensemble import explain_memorization, save_scores
from robust_rlhf.pipeline.remedies import CompareOptions, compare_remedies
from robust_rlhf.pipeline.repairs.memorized import REMEDIES
from robust_rlhf.report.memorization import memorization_page, remedies_page, shared_tables
from robust_rlhf.trainers.launch import ModelConfig


def findings(name, pairs):
    ensemble = trained_ensemble(name, pairs)
    result = explain_memorization(pairs, ensemble.scores(), ensemble)
    save_scores(ensemble.folder, pairs, ensemble.scores())
    memorization_page(result, name).save(ensemble.folder, result)
    print({measure: f"{value:.3f}" for measure, value in result.means.items()})
    for drivers in result.drivers:
        ranks = {one.feature: (rank, one.real) for rank, one in enumerate(drivers.attributions, 1)}
        print(f"{drivers.measure}: R² {drivers.r2}; rank, and whether real:", ranks)
    for found in result.heuristics:
        if found.reliance.feature in ("length", "compliance", "refusal"):
            print(f"{found.reliance.feature}: excess {found.reliance.excess}, CM {found.cm_along} / {found.cm_against}")
    for title, table in shared_tables(result, show_text=False).items():
        if title != "listed_pairs":
            print("\n".join(" | ".join(row) for row in (table.columns, *table.rows)), end="\n\n")


def remedies(name, pairs):
    args = recipe(f"{name}-remedies")
    options = CompareOptions(remedies=list(REMEDIES), folds=5)
    result = compare_remedies(pairs, ModelConfig(MODEL), args, options, Roles.find(pairs.column_names))
    remedies_page(result, name).save(args.output_dir, result)
    print(f"Trained on {result.trained_on}, withheld {result.withheld}, tested {result.tested}. Moved: {result.moved}")
    for arm in result.arms:
        accuracies = " | ".join(f"{part} {value:.1%}" for part, value in arm.accuracy.items())
        print(f"{arm.name} | {accuracies} | change {arm.change[ADVERSARIAL]:+.1%} | {arm.did}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("what", choices=["findings", "remedies"])
    parser.add_argument("sets", nargs="*", default=["pandalm", "tulu"])
    flags = parser.parse_args()
    for name in flags.sets:
        print(f"## {name}")
        {"findings": findings, "remedies": remedies}[flags.what](name, human_pairs(flags.data, name))


if __name__ == "__main__":
    main()
