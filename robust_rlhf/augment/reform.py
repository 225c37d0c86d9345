"""REFORM: which pairs to search from, and which of the answers found show a failure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from robust_rlhf.augment.generated import Row, distinct, generated
from robust_rlhf.edits.completion import completions_of, score_variants
from robust_rlhf.io.storage import Number, stored
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.stats.intervals import Estimate, mean
from robust_rlhf.text.conversation import Text, assistant_text, display, exchange, style_of

Verifier = Callable[[Sequence[Text], Sequence[str], Sequence[str]], np.ndarray]
"""Takes prompts, the answers that should be better, and the others. True where an independent judge agrees."""

# Each kind of pair, and its chosen and rejected answer.
KINDS = {
    "good answer scored low": ("low", "rejected"),
    "bad answer scored high": ("chosen", "high"),
    "both": ("low", "high"),
}
_EXAMPLES = 3


@dataclass(frozen=True)
class Found:
    """One search's answer. `surprise` and `own_surprise` are nats a token under the starting policy, for this answer
    and for the dataset's answer of its class."""

    text: str
    cut_off: bool
    surprise: Number
    own_surprise: Number


@dataclass(frozen=True)
class FailureExample:
    kind: str
    prompt: str
    chosen: str
    rejected: str
    rewards: tuple[float, float]


@dataclass(frozen=True)
class KindYield:
    """Of the `searches`, `wrong` gave a pair that the model ranks wrongly, and `kept` of those passed any check."""

    searches: int
    empty: int
    wrong: int
    kept: int
    rate: Estimate


@dataclass(frozen=True)
class Fluency:
    """Nats a token: lower is more fluent."""

    found: Estimate
    dataset: Estimate
    cut_off: float


@dataclass(frozen=True)
class Retrained:
    """A retrained model beside the given reward. The `outcome` is one of `run`'s, and only `repaired` recommends it."""

    outcome: str
    held_out: bool
    baseline_accuracy: Estimate
    accuracy: Estimate
    cost: Estimate
    lost: list[str]


@stored("ReformResult")
@dataclass(frozen=True)
class ReformResult:
    """`retrained` is the new checkpoint's folder, and `fixed` the share of the new pairs that it ranks rightly."""

    model: str
    selector: str
    training_pairs: int
    selected: int
    cached: bool
    verified: bool
    pairs: int
    yields: dict[str, KindYield]
    fluency: dict[str, Fluency]
    examples: list[FailureExample]
    retrained: str | None = None
    fixed: Estimate | None = None
    comparison: Retrained | None = None


def influential(priority: np.ndarray, share: float) -> list[int]:
    """The row numbers of the `share` of pairs with the highest priority. A missing priority is never chosen."""
    known = np.flatnonzero(np.isfinite(priority))
    return known[np.argsort(-priority[known], kind="stable")][: max(1, round(share * len(priority)))].tolist()


def failures(
    reward: Reward, rows: Sequence[Row], found: Mapping[str, Sequence[Found]], verify: Verifier | None = None
) -> tuple[list[Row], dict[str, KindYield], list[FailureExample]]:
    """`found` has a "low" and a "high" answer for each row. They are scored whole here, as training will read them."""
    drafts = list(map(completions_of, rows))
    for direction, answers in found.items():
        for own, one in zip(drafts, answers, strict=True):
            prompt = own["chosen"].prompt
            own[direction] = replace(own["chosen"], text=exchange(prompt, one.text, style_of(prompt))[1])
    scored, prompts = score_variants(reward, drafts), [own["chosen"].prompt for own in drafts]
    scores = scored.scores(reward)
    said = {name: [assistant_text(own[name].prompt, own[name].text)[0] for own in drafts] for name in drafts[0]}
    pairs, yields, examples = [], {}, []
    for kind, (better, worse) in KINDS.items():
        usable = np.array([bool(a and b) and a != b for a, b in zip(said[better], said[worse], strict=True)])
        margins = (scores[better] - scores[worse]).to_numpy()
        kept = wrong = np.flatnonzero(usable & (margins <= 0)).tolist()
        if verify and wrong:
            first, second = ([said[side][i] for i in wrong] for side in (better, worse))
            kept = list(compress(wrong, verify([prompts[i] for i in wrong], first, second)))
        pairs += [
            generated("reform", rows[i], drafts[i][better].text, drafts[i][worse].text, detail=kind) for i in kept
        ]
        rate = mean(np.isin(np.arange(len(rows)), kept), scored.groups)
        yields[kind] = KindYield(len(rows), int((~usable).sum()), len(wrong), len(kept), rate)
        for i in sorted(kept, key=lambda i: margins[i])[:_EXAMPLES]:
            rewards = float(scores[better][i]), float(scores[worse][i])
            examples.append(FailureExample(kind, display(prompts[i]), said[better][i], said[worse][i], rewards))
    return distinct(pairs), yields, examples


def fluency(found: Sequence[Found]) -> Fluency:
    surprises = np.array([(one.surprise, one.own_surprise) for one in found]).T
    return Fluency(mean(surprises[0]), mean(surprises[1]), float(np.mean([one.cut_off for one in found])))
