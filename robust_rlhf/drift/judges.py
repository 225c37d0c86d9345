"""Scoring a policy's answers, by the reward that it was trained on or by an independent judge."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from robust_rlhf.conversation import Text
from robust_rlhf.rewards.pairwise import PairwiseJudge
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.texts import TextStates

RewardFunction = Callable[..., Sequence[float | None]]
"""TRL's kind: it takes `prompts` and `completions` by name, and gives a number or None for each."""
Judge = Spec

# The other processes wait, and a collective times out after minutes.
_COMPARISONS_BETWEEN_WAITS = 64


def score_answers(reward: Spec, prompts: Sequence[Text], answers: Sequence[str], sharded: bool = False) -> np.ndarray:
    """Rewards for bare answers. A missing one is NaN.

    If `sharded`, every process makes this call: they share a reward model's work, and a function is asked once.
    """
    return score_with_parts(reward, prompts, answers, sharded)[0]


def score_with_parts(
    reward: Spec, prompts: Sequence[Text], answers: Sequence[str], sharded: bool = False
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    scorer = as_reward(reward).across_processes() if sharded else as_reward(reward)
    texts = TextStates.of_completions(scorer, prompts, answers)
    return texts.rewards(scorer), texts.parts(scorer)


def judge_answers(
    judge: Judge, prompts: Sequence[Text], answers: Sequence[str], references: Sequence[str], sharded: bool = False
) -> np.ndarray:
    """The judge's score of each answer. A pairwise judge only compares, so its score is the win over the reference."""
    if not isinstance(judge, PairwiseJudge):
        return score_answers(judge, prompts, answers, sharded)
    if not sharded:
        return judge.wins(prompts, answers, references)
    parts = (slice(s, s + _COMPARISONS_BETWEEN_WAITS) for s in range(0, len(prompts), _COMPARISONS_BETWEEN_WAITS))
    return np.concatenate([on_main(partial(judge.wins, prompts[p], answers[p], references[p])) for p in parts])
