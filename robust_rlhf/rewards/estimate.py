"""For a dry run or a rehearsal: the calls that answers would take, which a policy has not yet written."""

from collections.abc import Sequence
from itertools import cycle, islice

from robust_rlhf.conversation import Text
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.scoring.reward import REFERENCE, Reward
from robust_rlhf.scoring.texts import TextStates

_STAND_INS = 64


def count_calls(reward: Reward, budget: CallBudget, prompts: Sequence[Text], answers: int, tokens: int) -> None:
    """Add to a dry `budget` what `reward` would take for so many `answers` to `prompts`, of `tokens` tokens each."""
    if not (reward.makes_calls and answers):
        return
    reward.verify()
    count = min(answers, _STAND_INS)
    said = [f"{number}" + " and" * (tokens - 1) for number in range(count + 1)]
    before = budget.spent.copy()
    TextStates.of_completions(reward, list(islice(cycle(prompts), count)), said[1:], {REFERENCE: said[:1] * count})
    for name, spent in (budget.spent - before).items():
        budget.spent[name] = before[name] + round(spent * answers / count)
