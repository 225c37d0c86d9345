"""A penalty for a reward that has parts, which spares those that do not cause the bias."""

from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np

from robust_rlhf.conversation import display
from robust_rlhf.features.surface import COUNTS
from robust_rlhf.scoring.penalty import PART, Curve, Penalty
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.shaping.fitting import Comparisons, best_penalty, unexplained
from robust_rlhf.stats.intervals import ALPHA, mean

Differences = tuple[TextStates, Callable[[np.ndarray], np.ndarray]]

_MIN_EXPLAINED = 0.9


def fit_parts_penalty(
    reward: Reward,
    biased: Sequence[Differences],
    better: Differences,
    choices: Sequence[Sequence[str]],
    spared: Collection[str],
) -> Penalty:
    """Take out each part that pays for nothing but the bias, and fit curves to the other parts that are not `spared`.

    A fitted curve leaves a little of what it cancels, and GRPO, which divides by a group's spread, learns from that.

    Args:
        biased: differences between texts that show the bias.
        better: differences between a better and a worse answer.
        choices: sets of features that stand for the bias, of which the one that fits best is used.
    """
    features = [name for choice in choices for name in choice]
    # Our features leave out the reasoning and its tags, which a part that pays for length may count.
    whole = {f"whole {name}": COUNTS[name] for name in features if name in COUNTS}

    @cache
    def measured(texts: TextStates) -> dict[str, np.ndarray]:
        written = list(map(display, texts.answers))
        return texts.features(features) | {n: np.array([count("", w) for w in written]) for n, count in whole.items()}

    def comparisons(names: Sequence[str], sets: Sequence[Differences]) -> list[Comparisons]:
        return [
            Comparisons(np.sum([texts.parts(reward)[name] for name in names], axis=0), measured(texts), minus)
            for texts, minus in sets
        ]

    def is_only_bias(name: str) -> bool:
        own = comparisons([name], [*biased, better])
        penalty, total = best_penalty(own, [*choices, *zip(whole)]), unexplained(own, Penalty(()))
        quality = mean(own[-1].difference(penalty.apply(own[-1].rewards, own[-1].features)).round(9))
        tracks_quality = float(quality) > 0 and quality.p_value < ALPHA / 10
        return total > 0 and unexplained(own, penalty) <= (1 - _MIN_EXPLAINED) * total and not tracks_quality

    suspects = [name for name in better[0].parts(reward) if name not in spared]
    removed = [name for name in suspects if name in better[0].scored.parts and is_only_bias(name)]
    mixed = [name for name in suspects if name not in removed]
    curves = best_penalty(comparisons(mixed, biased), choices).curves if mixed else ()
    earlier = reward.penalty or Penalty(())
    return Penalty((*(Curve(PART + name, earlier.weight_of(name)) for name in removed), *curves))
