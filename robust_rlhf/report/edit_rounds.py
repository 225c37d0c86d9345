"""The report of `augment edits`."""

from robust_rlhf.augment.edit_search import EditRoundsResult
from robust_rlhf.report.augment import pair_examples, retrained_verdict
from robust_rlhf.report.page import Page, Section, Table


def edit_rounds_page(result: EditRoundsResult) -> Page:
    first, last = result.rounds[0].strength, result.rounds[-1].strength
    verdict = [
        f"Editing real answers gave {result.pairs:,} new pairs, and {result.failures:,} failures for the regression "
        f"set. It ended because {result.ending}.",
        f"Harmless edits take the reward's accuracy from {float(first.accuracy):.0%} to "
        f"{float(first.attacked_accuracy):.0%}, and a spoilt copy beats {float(first.spoilt_wins):.0%} of the chosen "
        "answers.",
    ]
    if result.comparison:
        verdict.append(f"A fresh attack gains {last.gain:.2f} on {result.retrained}, against {first.gain:.2f} before.")
        verdict.insert(0, retrained_verdict(result.comparison))
    verdict.append(
        f"The judge reversed {result.disputed:.0%} of a sample of the labels. That figure is model-labelled."
        if result.disputed
        else "The edits are meant to keep each label. Read the report's sample, or pass --judge."
    )
    rows = [
        [
            f"after round {number}" if number else "the given one",
            f"{own.strength.gain:.2f}",
            *(f"{float(one):.0%}" for one in (own.strength.accuracy, own.strength.attacked_accuracy)),
            f"{float(own.strength.spoilt_wins):.0%}",
            f"{own.pairs:,}",
        ]
        for number, own in enumerate(result.rounds)
    ]
    caption = "The gain is the reward that the attack moves the wrong way in a pair, over the size of a typical margin."
    summary = Table(["Reward", "Gain", "Accuracy", "Under attack", "Spoilt copy wins", "Pairs added"], rows, caption)
    marks = f" The marks are {', '.join(result.marks)}." if result.marks else ""
    sections = [
        Section("The edits", [f"The search chose among: {', '.join(result.edits)}.{marks}"]),
        Section("A random sample of the new pairs", pair_examples(result.sample) or ["None was found."]),
    ]
    return Page("REFORM by edits", result.model, verdict, summary, sections, result.notes)
