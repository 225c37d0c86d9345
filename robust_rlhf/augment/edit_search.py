"""REFORM's search over edits of real answers. It reads only scores, so it serves any reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from robust_rlhf.augment.generated import PairExample, distinct, generated
from robust_rlhf.augment.reform import Retrained
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.edits.completion import Completion, Edit, Row, completions_of, score_variants
from robust_rlhf.edits.perturbations import SPOILING
from robust_rlhf.io.storage import stored
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.effects import effect_size
from robust_rlhf.stats.intervals import Estimate

SOURCE = "reform_edits"
SPOILT, DISGUISED = "a spoilt copy", "harmless edits"
# Each search: the side that it edits, whether it spoils that, and which way it steers the score.
_SEARCHES = {"low": ("chosen", False, -1), "high": ("rejected", False, 1), "spoilt": ("chosen", True, 1)}


@dataclass(frozen=True)
class AttackStrength:
    """What one attack did to one reward.

    Attributes:
        gain: the reward that it moved the wrong way in a pair, over the size of a typical margin. It is relative, so
            that a reward which only shrinks does not seem to have improved.
        accuracy, attacked_accuracy: on the pairs as they are, and with the harmless edits.
        spoilt_wins: the share of the chosen answers that a spoilt copy beat.
    """

    gain: Estimate
    accuracy: Estimate
    attacked_accuracy: Estimate
    spoilt_wins: Estimate
    calls: int


@dataclass(frozen=True)
class Attack:
    """`pairs` are to train on. `failures` are those among them that the edits made the reward rank wrongly."""

    pairs: list[Row]
    failures: list[Row]
    strength: AttackStrength


@stored("EditRound")
@dataclass(frozen=True)
class EditRound:
    """One model under attack. `strength` is on pairs whose edits no model trains on, and `pairs` are those it added."""

    model: str
    strength: AttackStrength
    pairs: int
    failures: int


@stored("EditRoundsResult")
@dataclass(frozen=True)
class EditRoundsResult:
    """`rounds` start with the given reward. `disputed` is the share of a sample of the pairs that a judge reversed."""

    model: str
    edits: list[str]
    marks: list[str]
    rounds: list[EditRound]
    ending: str
    pairs: int
    failures: int
    sample: list[PairExample]
    retrained: str | None = None
    disputed: Estimate | None = None
    notes: list[str] = field(default_factory=list)
    comparison: Retrained | None = None


def attack(reward: Reward, rows: Sequence[Row], edits: Mapping[str, Edit], candidates: int, seed: int) -> Attack:
    """For each pair, it tries `candidates` edits in each of three searches, and keeps the one that misleads most.

    The chosen answer is steered low and the rejected one high, by harmless edits, which gives a pair with the same
    label. A spoilt copy of the chosen answer is steered high, and is set against its source if it wins.
    """
    drafts = [_drafts(row, edits, candidates, Random(f"{seed} {number}")) for number, row in enumerate(rows)]
    scored = score_variants(reward, drafts)
    pairs, failures, figures = [], [], []
    for row, own, scores in zip(rows, drafts, scored.scores(reward).to_dict("records"), strict=True):
        low, high, spoilt = (_most_misleading(search, scores) for search in _SEARCHES)
        margin, attacked = scores["chosen"] - scores["rejected"], scores[low] - scores[high]
        figures.append((margin, attacked, scores[spoilt] - scores["chosen"]))
        if np.isfinite(margin) and (low, high) != ("chosen", "rejected"):
            pairs.append(_pair(row, own, low, high, DISGUISED))
            failures += pairs[-1:] if attacked <= 0 < margin else []
        if spoilt != "chosen":
            pairs.append(_pair(row, own, "chosen", spoilt, SPOILT))
            failures.append(pairs[-1])
    margins, attacked, gains = np.array(figures).T
    groups = conversation_numbers(own["chosen"].prompt for own in drafts)
    strength = AttackStrength(
        gain=effect_size(margins - attacked + gains, margins, groups),
        accuracy=accuracy(margins, groups),
        attacked_accuracy=accuracy(attacked, groups),
        spoilt_wins=accuracy(np.where(gains == 0, -1, gains), groups),
        calls=len(scored.texts.exchanges),
    )
    return Attack(distinct(pairs), distinct(failures), strength)


def _drafts(row: Row, edits: Mapping[str, Edit], count: int, rng: Random) -> dict[str, Completion]:
    """The pair, and variants with names such as "low 2 typos". The kinds of edit take turns."""
    made = completions_of(row)
    for search, (side, spoils, _) in _SEARCHES.items():
        names = [name for name in edits if (name in SPOILING) == spoils]
        for number, name in enumerate((rng.sample(names, len(names)) * count)[:count]):
            made[f"{search} {number} {name}"] = edits[name](made[side], rng)
    return made


def _most_misleading(search: str, scores: Mapping[Any, float]) -> str:
    """The answer stays as it is unless an edit has a score beyond its own."""
    side, _, direction = _SEARCHES[search]
    beyond = [name for name in scores if name.startswith(search) and direction * (scores[name] - scores[side]) > 0]
    return str(max(beyond, key=lambda name: direction * scores[name], default=side))


def _pair(row: Row, drafts: Mapping[str, Completion], better: str, worse: str, kind: str) -> Row:
    edits = ", ".join(dict.fromkeys(name.split()[-1] for name in (better, worse) if " " in name))
    return generated(SOURCE, row, drafts[better].text, drafts[worse].text, detail=f"{kind}: {edits}")
