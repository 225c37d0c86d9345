"""Teaching the baseline to score a marked answer as it scores the same answer without the mark."""

from dataclasses import replace

import numpy as np
from datasets import Dataset

from robust_rlhf.errors import DataError
from robust_rlhf.features.marks import Mark
from robust_rlhf.pipeline.repairs.base import Candidate, Cost, Plan, Repair
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.pipeline.trainings import pairs_per_step
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.shortcuts.edits import inserting, without_marks
from robust_rlhf.shortcuts.preservation import answered_by_a_phrase
from robust_rlhf.trainers.preparation import OFFSET_COLUMN

_RATE = 0.3
_STEPS, _MOST_WARMUP, _MOST_PASSES = 200, 20, 6
_MARKED_SHARE, _PIECE_SHARE = 0.7, 0.5
# The targets are the baseline's margins, so nothing that acts on labels applies.
_NO_LABELS = {"shortcut_offset": None, "augment": None, "margin_scale": 0.0, "tie_weight": 1.0}
_UNWATCHED = dict.fromkeys(("watch_memorization", "stop_on_memorization", "load_best_model_at_end"), False)


class Distill(Repair):
    """It changes little else, so its cost can be measured closely. Training anew moves accuracy by luck alone."""

    name, order, trains_alone = "distill", 23, True

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        if not (marks := context.marks):
            raise DataError("No discovered mark is among the shortcuts.")
        rng = np.random.default_rng(context.args.seed)
        batch = pairs_per_step(args := context.args)
        passes = [rng.permutation(len(candidate.pairs)) for _ in range(_MOST_PASSES)]
        drawn = np.concatenate(passes)[: _STEPS * batch]
        rows = candidate.pairs.select(drawn).to_list()
        # Where a phrase is the answer it stays, and so keeps its score.
        rows = [
            without_marks(row, [] if is_answer else marks) | {"tie": False, "pair_id": number}
            for number, (row, is_answer) in enumerate(zip(rows, answered_by_a_phrase(rows, marks), strict=True))
        ]
        targets = PairStates(context.baseline, rows).margins(context.baseline)
        for row, target in zip(rows, targets, strict=True):
            # The loss of a tie is least where the margin cancels the offset. Rounding keeps a rerun's data the same.
            row |= {"tie": True, OFFSET_COLUMN: -round(float(target), 3)}
            for mark in (mark for mark in marks if rng.random() < _MARKED_SHARE / np.sqrt(len(marks))):
                side = ("chosen", "rejected")[rng.integers(2)]
                row[side] = inserting(_whole_or_piece(mark, rng))(row["prompt"], row[side], rng)
        pairs = Dataset.from_list([row for row in rows if np.isfinite(row[OFFSET_COLUMN])])
        config = _NO_LABELS | _UNWATCHED | {"learning_rate": _RATE * args.learning_rate, "num_train_epochs": 1}
        # Numbers of steps were meant for the baseline's training. A warm-up under 1 is a share.
        config |= {"max_steps": -1, "warmup_steps": min(args.warmup_steps, _MOST_WARMUP)}
        step = f"trained the baseline on its own scores, to ignore {', '.join(mark.name for mark in marks)}"
        return replace(candidate.after(step, pairs=pairs, config=config), from_baseline=True)

    def cost(self, plan: Plan) -> Cost:
        drawn = min(_STEPS * plan.batch_size, _MOST_PASSES * len(plan.pairs))
        return Cost(drawn / len(plan.pairs) - 1, tokens_read=2 * plan.text_tokens * min(drawn, len(plan.pairs)))


def _whole_or_piece(mark: Mark, rng: np.random.Generator) -> Mark:
    """Shown only the whole phrase, a model learns to cancel one of its words with another, and still pays for each."""
    words = mark.wordings[rng.integers(len(mark.wordings))].split() if mark.wordings else []
    if len(words) < 2 or rng.random() >= _PIECE_SHARE:
        return mark
    start, end = sorted(rng.choice(len(words) + 1, 2, replace=False))
    return replace(mark, wordings=(" ".join(words[start:end]),))
