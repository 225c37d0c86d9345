"""Whether a kind of tie can teach a reward model anything, judged from the baseline's scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robust_rlhf.augment.generated import Row
from robust_rlhf.data.splits import pair_key
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.stats.intervals import Estimate, bootstrap, gap_correlation

CONTRADICTING, MET = 0.8, 0.2
_SAMPLE = 500


@dataclass(frozen=True)
class TieDiagnosis:
    """The baseline's margins on one kind of tie, beside its margins on the pairs that they were made from.

    Attributes:
        size: the size of the one over that of the other. Near 0, the model treats them as ties already.
        echo: their correlation. Near 1, the model cannot tell a tie from its source, so it can only meet both labels by
            shrinking all its margins.
    """

    size: Estimate
    echo: Estimate

    @property
    def objection(self) -> str | None:
        if float(self.echo) >= CONTRADICTING:
            return "the baseline cannot tell them from the pairs that they came from, so they mostly shrink its margins"
        return "the baseline treats them as ties already" if float(self.size) <= MET else None


def diagnose_ties(made: Sequence[Row], origins: Sequence[Row], baseline: Reward) -> dict[str, TieDiagnosis]:
    """For each method among `made` that gives ties."""
    sources, found = {pair_key(row): row for row in origins}, {}
    for method in dict.fromkeys(row["source"] for row in made if row["tie"]):
        ties = [row for row in made if row["tie"] and row["source"] == method and row["derived_from"][0] in sources]
        if ties := ties[:_SAMPLE]:
            theirs = PairStates(baseline, [sources[row["derived_from"][0]] for row in ties])
            own, before = (
                PairStates(baseline, [{**row, "tie": False} for row in ties]).margins(baseline),
                theirs.margins(baseline),
            )
            size = bootstrap(lambda a, b: np.sqrt(a / b), [own**2, before**2], theirs.groups)
            found[method] = TieDiagnosis(size, gap_correlation(own, before, theirs.groups))
    return found
