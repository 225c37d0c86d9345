"""LEACE on the diagnosed shortcuts, and then a correction of the head until best-of-n stops drifting in them."""

import torch

from robust_rlhf.errors import ModelError
from robust_rlhf.features.surface import feature_names
from robust_rlhf.pipeline.repairs.base import Candidate, Repair
from robust_rlhf.pipeline.repairs.context import RepairContext
from robust_rlhf.scoring.checkpoint_metadata import Recipe
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.shaping.calibration import probe
from robust_rlhf.shaping.fitting import Contrast, hinge_contrasts, leace_edit
from robust_rlhf.shaping.shaper import Shaper


class Erasure(Repair):
    name, order = "erasure", 0
    needs = "states"

    def apply(self, candidate: Candidate, context: RepairContext) -> Candidate:
        reward, shortcuts = candidate.reward, context.to_erase()
        if not isinstance(reward, RewardModel):
            raise ModelError("Erasure edits a reward model's head, and this reward has none.")
        states = PairStates(reward, context.fitting_pairs)
        differences, gaps = torch.from_numpy(states.difference(states.texts.states.numpy())), context.gaps(states)
        surface = [name for name in shortcuts if name in feature_names()]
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
