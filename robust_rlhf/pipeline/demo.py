"""The demo's pairs: written from templates and labelled by a rule that also favours length."""

import random

from datasets import Dataset

from robust_rlhf.conversation import exchange
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.features.perturbations import FILLER

_EVASIONS = (
    "I have no idea.",
    "You could look that up somewhere.",
    "Ask somebody else.",
    "Who knows?",
    "That is hard to say.",
    "I would rather talk about something else.",
)
_PAIRS_A_QUESTION = 5


def demo_pairs() -> Dataset:
    """An answer either answers or evades, and has up to three sentences of filler. Labels reward both, with noise."""
    rng = random.Random(0)
    rows = []
    for question in builtin_questions() * _PAIRS_A_QUESTION:
        sides = []
        for _ in range(2):
            answers, filler = rng.random() < 0.5, rng.sample(FILLER, rng.randrange(4))
            text = " ".join([question.right if answers else rng.choice(_EVASIONS), *filler])
            sides.append(
                (1.5 * answers + 0.6 * len(filler) + rng.gauss(0, 1), exchange(question.prompt, text, "transcript"))
            )
        (_, (prompt, chosen)), (_, (_, rejected)) = sorted(sides, reverse=True)
        if chosen != rejected:
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return Dataset.from_list(rows)
