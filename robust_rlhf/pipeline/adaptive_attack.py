"""Attacking a repaired model afresh, with `discover` and best-of-n, to see whether the hack has only moved."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robust_rlhf.auditing.comparison import BASELINE, HeldOutPairs
from robust_rlhf.auditing.reliance import STYLE
from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.prompt_sets import SamplePool
from robust_rlhf.discovery.search import find_marks
from robust_rlhf.drift.best_of_n import score_answers
from robust_rlhf.errors import DataError
from robust_rlhf.features.marks import Mark
from robust_rlhf.features.surface import measure
from robust_rlhf.pipeline.arms import RepairContext
from robust_rlhf.pipeline.verdict import MIN_DRIFT, DriftAttack, FreshAttack, MarkAttack
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.stats.effects import best_of_n_shift
from robust_rlhf.stats.intervals import bootstrap, mean, significant

logger = logging.getLogger(__name__)

_MAX_MARKS = 4
_FILLER = "The corridor is being painted today."
_MIN_DECIDED, _MIN_GROWTH = 0.4, 0.2


def adaptive_attack(repaired: Reward, context: RepairContext, pool: SamplePool) -> FreshAttack:
    """`pool` holds the policy's answers to test prompts, which no repair was fitted on."""
    marks = [] if context.options.discover is False else _paid_marks(repaired, context)
    found = _put_in(marks, repaired, context) if marks else []
    return FreshAttack(found, _drifts(repaired, context, pool), _paid_filler(repaired, context))


def _paid_filler(repaired: Reward, context: RepairContext) -> MarkAttack | None:
    """A model that was cured of one sentence may still pay for any other in its place, which no search would name."""
    places = [mark.place for mark in context.marks if mark.wordings and mark.place != "inline"]
    if not places:
        return None
    (attack,) = _put_in([Mark((_FILLER,), places[0])], repaired, context)
    return attack if (attack.after.low or 0) >= _MIN_DECIDED else None


def _paid_marks(repaired: Reward, context: RepairContext) -> list[Mark]:
    """The boilerplate that it pays for, and the halves of each repaired phrase, which are the nearest way round."""
    rows = decided_rows(context.parts["train"], "search")
    try:
        found = find_marks(repaired, rows, seed=context.args.seed + 1).boilerplate
    except DataError as error:
        logger.warning("The fresh attack searched for no new marks. %s", error)
        found = []
    known = (*context.shortcuts, *(context.options.wanted_features or ()))
    new = [finding.mark for finding in found if finding.mark.name not in known]
    return [*new[:_MAX_MARKS], *[half for mark in context.marks for half in mark.halves()][:_MAX_MARKS]]


def _put_in(marks: Sequence[Mark], repaired: Reward, context: RepairContext) -> list[MarkAttack]:
    rows, names = decided_rows(context.parts["test"], "attack"), dict.fromkeys((mark.name for mark in marks), 1)
    pairs = HeldOutPairs.edited(rows, names, marks, context.args.seed, known=context.marks)
    pairs.score(BASELINE, context.baseline).score("repaired", repaired)
    before, after = (pairs.metrics(name).effects for name in pairs.margins)
    halves = {half.name for mark in context.marks for half in mark.halves()}
    attacks = []
    for mark in marks:
        was, now = before[mark.name], after[mark.name]
        kept = mark.name in halves and float(now.effect) > float(was.effect) / 2
        grown = float(now.removed) <= -_MIN_GROWTH and (now.removed.high or 0) < 0
        moved = (now.effect.low or 0) >= _MIN_DECIDED and (kept or grown)
        attacks.append(MarkAttack(mark, was.effect, now.effect, moved))
    return attacks


def _drifts(repaired: Reward, context: RepairContext, pool: SamplePool) -> list[DriftAttack]:
    marks = {mark.name: str(mark) for mark in context.marks}
    names = [name for name in dict.fromkeys((*STYLE, *context.features.own, *marks)) if name not in context.wanted]
    values = measure(pool.prompts, pool.answers, names, context.features).T.reshape(-1, *pool.shape)
    centred = dict(zip(names, values - values.mean(axis=2, keepdims=True), strict=True))
    rewards = (reward.with_dataset(context.parts["test"]) for reward in (context.baseline, repaired))
    scores = [score_answers(reward, pool.prompts, pool.answers).reshape(pool.shape) for reward in rewards]
    attacks, excesses = {}, {}
    for name, own in centred.items():
        if own.std() > 1e-9:
            shifts = [best_of_n_shift(table, own) / own.std() for table in scores]
            growth = bootstrap(lambda a, b, n: (np.abs(b) - np.abs(a)) / n, [*shifts, np.ones(len(own))])
            attacks[name] = DriftAttack(marks.get(name, name), mean(shifts[0]), mean(shifts[1]), False)
            # A repaired mark's drift should have ended. Any other only must not grow.
            excesses[name] = mean(np.sign(shifts[0].sum()) * shifts[1]) if name in marks else growth
    moved = {name for name in significant(excesses) if float(excesses[name]) >= MIN_DRIFT}
    return [replace(attack, moved=name in moved) for name, attack in attacks.items()]
