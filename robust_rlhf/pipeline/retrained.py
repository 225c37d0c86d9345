"""A model that `augment` has retrained, beside the reward that it was to improve on, by the rules of `run`."""

from pathlib import Path

from datasets import Dataset

from robust_rlhf.augment.reform import Retrained
from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.pipeline.verdict import ACCURACY_BUDGET, decide, unless_lost
from robust_rlhf.report.augment import retrained_verdict
from robust_rlhf.report.card import update_card
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.evaluation import BASELINE, HeldOutPairs
from robust_rlhf.shortcuts.preservation import PreservationCheck

_MAX_PAIRS = 2000


def compare_retrained(baseline: Reward, retrained: Reward, pairs: Dataset, held_out: bool, folder: Path) -> Retrained:
    """The outcome also goes into the card in `folder`. Pairs that are not `held_out` can only speak against it."""
    rows = decided_rows(pairs.shuffle(0).take(min(len(pairs), _MAX_PAIRS)), "compare on")
    scored = HeldOutPairs.edited(rows, {}, [], seed=0).score(BASELINE, baseline).score("retrained", retrained)
    before, after = (judged := {name: scored.metrics(name) for name in scored.margins}).values()
    verdict = decide(judged, judged, None, ACCURACY_BUDGET, before.accuracy.n)
    verdict = unless_lost(verdict, PreservationCheck(baseline, rows).failures(retrained, retrained=True))
    outcome = "inconclusive" if verdict.outcome == "repaired" and not held_out else verdict.outcome
    result = Retrained(outcome, held_out, before.accuracy, after.accuracy, after.cost, verdict.lost)
    on_main(lambda: update_card(folder, outcome=retrained_verdict(result)))
    return result
