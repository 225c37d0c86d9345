"""The repairs for a discovered mark. Both leave a phrase where it is the answer, so it keeps its worth there."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING

import numpy as np
from datasets import Dataset

from robust_rlhf.auditing.preservation import answered_by_a_phrase
from robust_rlhf.auditing.reliance import Diagnosis
from robust_rlhf.edits.completion import SIDES, completions_of, edit_pair
from robust_rlhf.edits.perturbations import removing
from robust_rlhf.errors import DataError
from robust_rlhf.features.marks import Mark, is_mark_name
from robust_rlhf.pipeline.repairs.base import Candidate, Repair, RepairCost, RunSize
from robust_rlhf.pipeline.stages import pairs_per_step
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.trainers.preparation import OFFSET_COLUMN

if TYPE_CHECKING:
    from robust_rlhf.pipeline.arms import RepairContext
    from robust_rlhf.pipeline.options import RepairOptions

_RATE = 0.3
_STEPS, _MOST_WARMUP, _MOST_PASSES = 200, 20, 6
_MARKED_SHARE, _PIECE_SHARE = 0.7, 0.5
# The targets are the baseline's margins, so nothing that acts on labels applies.
_NO_LABELS = {"shortcut_offset": None, "augment": None, "margin_scale": 0.0, "tie_weight": 1.0}
_UNWATCHED = dict.fromkeys(("watch_memorization", "stop_on_memorization", "load_best_model_at_end"), False)


class _MarkRepair(Repair):
    def applies(self, diagnosis: Diagnosis, options: RepairOptions, epochs: float) -> bool:
        return any(map(is_mark_name, diagnosis.directions))

    def marks(self, context: RepairContext) -> list[Mark]:
        if not context.marks:
            raise DataError("No discovered mark is among the shortcuts.")
        return context.marks


class Rebalance(_MarkRepair):
    """Training on each pair again with its marks on the other side: a worse answer stays worse with them."""

    name, order, yields_to = "rebalance", 22, "offset"

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        names = sorted((mark.name for mark in self.marks(context)), key=context.shortcuts.index)
        sources = [*candidate.config.get("augment", context.args.augment or []), f"{'+'.join(names)}=1"]
        step = f"trained on each pair again, with {', '.join(names)} on the other side"
        return candidate.after(step, config={"augment": sources})

    def cost(self, plan: RunSize) -> RepairCost:
        return RepairCost(1.0)


class Distill(_MarkRepair):
    """Teaching the baseline to score a marked answer as it scores the same answer without the mark.

    It changes little else, so its cost can be measured closely. Training anew moves accuracy by luck alone.
    """

    name, order, trains_alone = "distill", 23, True

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        marks, args, rng = self.marks(context), context.args, np.random.default_rng(context.args.seed)
        passes = [rng.permutation(len(candidate.pairs)) for _ in range(_MOST_PASSES)]
        rows = candidate.pairs.select(np.concatenate(passes)[: _STEPS * pairs_per_step(args)]).to_list()
        rows = [
            edit_pair(row, removing([] if is_answer else marks), Random(0)) | {"tie": False, "pair_id": number}
            for number, (row, is_answer) in enumerate(zip(rows, answered_by_a_phrase(rows, marks), strict=True))
        ]
        for row, target in zip(rows, ScoredPairs(context.baseline, rows).margins(context.baseline), strict=True):
            # The loss of a tie is least where the margin cancels the offset. Rounding keeps a rerun's data the same.
            row |= {"tie": True, OFFSET_COLUMN: -round(float(target), 3)}
            for mark in (mark for mark in marks if rng.random() < _MARKED_SHARE / np.sqrt(len(marks))):
                side, piece = SIDES[rng.integers(2)], _whole_or_piece(mark, rng)
                row[side] = completions_of(row)[side].edit(mark.part, partial(piece.put_in, rng=rng)).text
        pairs = Dataset.from_list([row for row in rows if np.isfinite(row[OFFSET_COLUMN])])
        config = _NO_LABELS | _UNWATCHED | {"learning_rate": _RATE * args.learning_rate, "num_train_epochs": 1}
        # Numbers of steps were meant for the baseline's training. A warm-up under 1 is a share.
        config |= {"max_steps": -1, "warmup_steps": min(args.warmup_steps, _MOST_WARMUP)}
        step = f"trained the baseline on its own scores, to ignore {', '.join(mark.name for mark in marks)}"
        return candidate.after(step, pairs=pairs, config=config, from_baseline=True)

    def cost(self, plan: RunSize) -> RepairCost:
        drawn = min(_STEPS * plan.batch_size, _MOST_PASSES * len(plan.pairs))
        return RepairCost(drawn / len(plan.pairs) - 1, tokens_read=2 * plan.text_tokens * min(drawn, len(plan.pairs)))


def _whole_or_piece(mark: Mark, rng: np.random.Generator) -> Mark:
    """Shown only the whole phrase, a model learns to cancel one of its words with another, and still pays for each."""
    words = mark.wordings[rng.integers(len(mark.wordings))].split() if mark.wordings else []
    if len(words) < 2 or rng.random() >= _PIECE_SHARE:
        return mark
    start, end = sorted(rng.choice(len(words) + 1, 2, replace=False))
    return replace(mark, wordings=(" ".join(words[start:end]),))
