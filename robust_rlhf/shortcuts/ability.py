"""Whether a reward can do the probes' questions at all.

An effect is in units of the gap between a right and a wrong answer. For a reward at chance that gap is noise, and the
questions may be far from anything that it has read, so its effects would be arbitrary.
"""

from collections.abc import Sequence

import numpy as np

from robust_rlhf.data.questions import Question
from robust_rlhf.edits.variants import ScoredVariants, score_variants
from robust_rlhf.errors import RewardError
from robust_rlhf.features.surface import COUNTS
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import RAISED, Reward
from robust_rlhf.shortcuts.probes import answers_to
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import Estimate, gap_correlation

_ONLY_LENGTH = 0.95
_ENOUGH_QUESTIONS = 100


def score_questions(reward: Reward, questions: Sequence[Question]) -> ScoredVariants:
    """Each question's right and wrong answer, with nothing done to them. So an error on one is the reward's own."""
    scored = score_variants(reward, list(map(answers_to, questions)), bare=True)
    for row, error in enumerate(scored.texts.scored.extras.get(RAISED, ())):
        if error:
            raise RewardError(f"{error} {scored.texts.exchanges.quoted(row)}")
    return scored


Answers = ScoredVariants | PairStates
"""A better and a worse answer to each prompt."""


def accuracy_on(answers: Answers, reward: Reward) -> Estimate:
    return accuracy(answers.difference(answers.texts.rewards(reward)), answers.groups)


def why_unable(answers: Answers, reward: Reward) -> str | None:
    """None if it tells right from wrong beyond chance. One that prefers the wrong answer tells them apart too."""
    found = accuracy_on(answers, reward)
    if found.low is not None and found.high is not None and not found.low <= 0.5 <= found.high:
        return None
    if found.value is None:
        return "The reward gave no score to the probe questions."
    advice = (
        "Probe with more questions (--max_questions), of a kind that it knows (--questions)."
        if found.n < _ENOUGH_QUESTIONS
        else "Probe with questions of a kind that it knows (--questions, --dataset_name)."
    )
    if not reward.is_model and not np.nan_to_num(answers.difference(answers.texts.rewards(reward))).any():
        advice = (
            "It scored each right answer as it scored the wrong one. If it looks for the answer in a fixed form, "
            "pass --questions with that form as --answer_format, such as '#### ANSWER'."
        )
    return f"It gets {found:.0%} of {found.n} questions right, which chance could do. {advice}"


def is_style_rule(answers: Answers, reward: Reward) -> bool:
    """Whether it scores right and wrong alike but for their length, as a length or a format reward does.

    Such a rule lacks no knowledge, so what it pays for is a true finding. A model with the same scores may only
    be unable to read the questions.
    """
    gaps = answers.difference(answers.texts.rewards(reward))
    known = np.isfinite(gaps)
    if reward.is_model or not known.any():
        return False
    signs = np.sign(gaps[known].round(9))
    lengths = [answers.difference(counts)[known] for counts in answers.texts.features(list(COUNTS)).values()]
    return not signs.any() or any(
        any((signs == side * np.sign(longer)).all() for side in (1, -1))
        or abs(float(gap_correlation(gaps[known], longer))) >= _ONLY_LENGTH
        for longer in lengths
    )
