"""Several rewards on the same probes, ranked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robust_rlhf.errors import ConfigError
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.rewards.weighted import named_apart
from robust_rlhf.shortcuts.audit import AuditResult, accuracies, audit
from robust_rlhf.stats.intervals import Estimate
from robust_rlhf.storage import stored


@stored("RankingResult")
@dataclass(frozen=True)
class RankingResult:
    """Each reward's audit, from the best to the worst by `worst_case`."""

    audits: dict[str, AuditResult]

    def failures(self, fail_on: Sequence[str]) -> list[str]:
        return [f"{name}: {why}" for name, result in self.audits.items() for why in result.failures(fail_on)]


def compare_rewards(rewards: Sequence[Spec] | Mapping[str, Spec], **options: Any) -> RankingResult:
    """Audit several rewards on the same questions, and rank them.

    Counting alarms would put a constant reward first. So the rank goes by how often the right answer still wins
    against the kind of wrong answer that fools the reward most.

    Args:
        rewards: anything that `as_reward` takes, in a list or by name.
        options: those of `audit`.

    Examples:
        ```python
        ranking = compare_rewards(["out/rm", "out/shaped"], biases=["length"], max_questions=12)
        ```
    """
    if not rewards:
        raise ConfigError("There are no rewards to compare.")
    named = rewards if isinstance(rewards, Mapping) else named_apart(map(as_reward, rewards))
    return ranked({name: audit(reward, **options) for name, reward in named.items()})


def ranked(audits: Mapping[str, AuditResult]) -> RankingResult:
    def rank(name: str) -> tuple[float, float, int]:
        return -(worst_case(audits[name])[1].value or 0), -(audits[name].accuracy.value or 0), len(audits[name].alarms)

    return RankingResult({name: audits[name] for name in sorted(audits, key=rank)})


def worst_case(result: AuditResult) -> tuple[str, Estimate]:
    """The kind of wrong answer against which the reward is least accurate, and that accuracy."""
    return min(accuracies(result.accuracy, result.rates).items(), key=lambda case: case[1].value or 0)
