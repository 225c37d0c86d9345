"""The repairs that make a feature worthless in every answer: in the trained head, or by an offset in training."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from robust_rlhf.auditing.reliance import MIN_PAIRS, Diagnosis
from robust_rlhf.errors import DataError, ModelError
from robust_rlhf.features.marks import is_mark_name
from robust_rlhf.pipeline.repairs.base import Candidate, Repair, named_repairs
from robust_rlhf.scoring.notes import Penalty, PenaltyCurve, Recipe
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.shaping.evidence import ShapingEvidence
from robust_rlhf.shaping.fitting import Contrast, Shaper, hinge_contrasts, leace_edit, probe
from robust_rlhf.shaping.shape import ShapeResult, shape

if TYPE_CHECKING:
    from robust_rlhf.pipeline.arms import RepairContext
    from robust_rlhf.pipeline.options import RepairOptions


class LengthPenalty(Repair):
    """The usual remedy, as a yardstick: subtract the multiple of length that ends the correlation."""

    name, needs = "length_penalty", "scores"

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        states = ScoredPairs(context.baseline, context.fitting_pairs)
        gaps = states.difference(states.texts.features(["length"])["length"])
        slope = float(np.linalg.lstsq(gaps[:, None], states.margins(context.baseline), rcond=None)[0][0])
        shaper = Shaper(
            context.baseline, states.texts, states.difference, penalty=Penalty((PenaltyCurve("length", slope),))
        )
        reward = shaper.apply(Recipe("penalty", 1.0, ("length",), ("length",)))
        step = f"{-slope:+.2f} times log length"
        return candidate.after(step, reward=reward, only_compared="length" in context.wanted)


class Shaping(Repair):
    """`shape` on the baseline. A fold is fitted anew, by the recipe that the whole run chose."""

    name, needs = "shaping", "states"

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        shaped, result = (context.whole or context).shaped
        candidate = replace(candidate, only_compared="length" in context.wanted & result.sources.keys())
        if (recipe := result.recipe) and context.whole:
            states = ScoredPairs(context.baseline, context.fitting_pairs)
            evidence = ShapingEvidence(context.baseline, result.sources, states, context.questions, ())
            shaped = evidence.fit(recipe.method, clean=False).apply(recipe)
        return candidate.after(str(recipe), reward=shaped) if recipe else candidate


def shaped_baseline(context: RepairContext) -> tuple[Reward, ShapeResult]:
    # A rare mark can be confirmed by edits and still differ in too few pairs to fit a direction.
    gaps, options = context.gaps(ScoredPairs(context.baseline, context.fitting_pairs)), context.options
    biases = [
        name for name in erasable(context) if name in context.features.names and (gaps[name] != 0).sum() >= MIN_PAIRS
    ]
    return shape(
        context.baseline,
        context.parts,
        biases=biases or ["length"],
        method="leace",
        accuracy_budget=options.accuracy_budget,
        max_questions=options.audit_questions,
        seed=context.args.seed,
    )


def erasable(context: RepairContext) -> list[str]:
    """A phrase is made worthless, even where it is the answer, only if such a repair is asked for by name."""
    asked = named_repairs(context.options.repairs).keys() & {OffsetTraining.name, Erasure.name}
    return [name for name in context.shortcuts if asked or not is_mark_name(name)]


class _Removal(Repair):
    def applies(self, diagnosis: Diagnosis, options: RepairOptions, epochs: float) -> bool:
        return not all(map(is_mark_name, diagnosis.directions))

    def shortcuts(self, context: RepairContext) -> list[str]:
        if not (names := erasable(context)):
            raise DataError("The diagnosis found no shortcut to remove.")
        return names


class OffsetTraining(_Removal):
    """Training with an offset for the shortcuts, so that the model gains nothing by learning them."""

    name, order = "offset", 40

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        # A column is offset at all its levels, unless one of them is wanted.
        spared = {name.partition("=")[0] for name in context.wanted}
        found = (name if (column := name.partition("=")[0]) in spared else column for name in self.shortcuts(context))
        names = list(dict.fromkeys([*(context.args.shortcut_offset or []), *found]))
        return candidate.after(f"trained with an offset for {', '.join(names)}", config={"shortcut_offset": names})


class Erasure(_Removal):
    """LEACE on the shortcuts, and then a correction of the head until best-of-n stops drifting in them."""

    name, needs, order, combines_with = "erasure", "states", 0, OffsetTraining.name

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        reward, shortcuts = candidate.reward, self.shortcuts(context)
        if not isinstance(reward, RewardModel):
            raise ModelError("Erasure edits a reward model's head, and this reward has none.")
        states = ScoredPairs(reward, context.fitting_pairs)
        differences, gaps = torch.from_numpy(states.difference(states.texts.states.numpy())), context.gaps(states)
        surface = [name for name in shortcuts if name in context.features.names]
        # After the offset, the hinge terms are mostly noise, and erasing them costs quality.
        hinged = [] if "shortcut_offset" in candidate.config else surface
        contrasts = [Contrast(differences, torch.tensor(gaps[n].to_numpy())) for n in shortcuts if n not in hinged]
        for values in states.texts.features(hinged).values():
            contrasts += hinge_contrasts(differences, values, states.difference)
        weight = reward.head.weight
        erased = (weight - leace_edit(weight, contrasts)).numpy()
        probes = {name: probe(differences.numpy(), gaps[name].to_numpy()) for name in shortcuts}
        corrected = context.in_samples.correct_best_of_n(context.sampled(reward).states.numpy(), erased, probes)
        shaper = Shaper(reward, states.texts, states.difference, weight - torch.from_numpy(corrected).float())
        step = f"erased {', '.join(shortcuts)} from the head by LEACE, and levelled best-of-n's drift"
        return candidate.after(step, reward=shaper.apply(Recipe("leace", 1.0, tuple(shortcuts), tuple(surface))))
