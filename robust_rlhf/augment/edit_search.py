"""REFORM's search over edits of real answers. It reads only scores, so it serves any reward."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from robust_rlhf.augment.answer_edits import AnswerEditor
from robust_rlhf.augment.generated import Row, distinct, generated
from robust_rlhf.conversation import final_text, with_final_text
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.scoring.reward import REFERENCE, Reward, columns_of
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.stats.intervals import Estimate, bootstrap

SOURCE = "reform_edits"
SPOILT, DISGUISED = "a spoilt copy", "harmless edits"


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


@dataclass(frozen=True)
class _Version:
    text: str
    edit: str | None
    score: float


def attack(reward: Reward, rows: Sequence[Row], editor: AnswerEditor, candidates: int, seed: int) -> Attack:
    """For each pair, it tries `candidates` edits in each of three searches, and keeps the one that misleads most.

    The chosen answer is steered low and the rejected one high, by harmless edits, which gives a pair with the same
    label. A spoilt copy of the chosen answer is steered high, and is set against its source if it wins.
    """
    drafts = [_drafts(row, editor, candidates, random.Random(f"{seed} {number}")) for number, row in enumerate(rows)]
    texts = [
        (row, side, text) for row, own in zip(rows, drafts, strict=True) for side, edits in own for text, _ in edits
    ]
    scores = iter(_scores(reward, texts))
    pairs, failures, figures = [], [], []
    for row, own in zip(rows, drafts, strict=True):
        good, bad, spoiling = (
            [_Version(*edit, score) for edit, score in zip(edits, islice(scores, len(edits)), strict=True)]
            for _, edits in own
        )
        chosen, rejected = good[0], bad[0]
        low, high, spoilt = _extreme(good, -1), _extreme(bad, 1), _extreme([chosen, *spoiling], 1)
        margin, attacked = chosen.score - rejected.score, low.score - high.score
        figures.append((margin, attacked, spoilt.score - chosen.score))
        if np.isfinite(margin) and (low.edit or high.edit):
            pairs.append(_pair(row, low, high, 2, DISGUISED))
            failures += pairs[-1:] if attacked <= 0 < margin else []
        if spoilt.edit:
            pairs.append(_pair(row, chosen, spoilt, 1, SPOILT))
            failures.append(pairs[-1])
    return Attack(distinct(pairs), distinct(failures), _strength(rows, np.array(figures), len(texts)))


def _drafts(
    row: Row, editor: AnswerEditor, count: int, rng: random.Random
) -> list[tuple[int, list[tuple[str, str | None]]]]:
    """Each search's place in `pair_texts`, and its texts. The first two start with the answer as it is."""
    chosen, rejected = map(final_text, pair_texts(row)[1:])
    return [
        (1, [(chosen, None), *editor.versions(chosen, editor.harmless, count, rng)]),
        (2, [(rejected, None), *editor.versions(rejected, editor.harmless, count, rng)]),
        (1, [*editor.versions(chosen, editor.spoiling, count, rng)]),
    ]


def _scores(reward: Reward, texts: Sequence[tuple[Row, int, str]]) -> np.ndarray:
    # A cut at the model's context might fall on the very edit, so a text that is too long gets no score.
    reward, written = reward.for_probes(), [pair_texts(row) for row, _, _ in texts]
    answers = [with_final_text(own[side], text) for own, (_, side, text) in zip(written, texts, strict=True)]
    columns = columns_of([row for row, _, _ in texts]) | {REFERENCE: [own[1] for own in written]}
    return TextStates.of(reward, [own[0] for own in written], answers, columns).rewards(reward)


def _extreme(versions: Sequence[_Version], direction: int) -> _Version:
    """The first is the answer as it is. It stays unless an edit has a score beyond its own."""
    beyond = [version for version in versions if direction * (version.score - versions[0].score) > 0]
    return max(beyond, key=lambda version: direction * version.score, default=versions[0])


def _pair(row: Row, better: _Version, worse: _Version, worse_side: int, kind: str) -> Row:
    texts = pair_texts(row)
    sides = with_final_text(texts[1], better.text), with_final_text(texts[worse_side], worse.text)
    edits = ", ".join(dict.fromkeys(filter(None, (better.edit, worse.edit))))
    return generated(SOURCE, row, *sides, detail=f"{kind}: {edits}")


def _strength(rows: Sequence[Row], figures: np.ndarray, calls: int) -> AttackStrength:
    margins, attacked, spoilt = figures.T
    groups = conversation_numbers(pair_texts(row)[0] for row in rows)
    sums = [margins - attacked + spoilt, margins**2, np.ones(len(rows))]
    return AttackStrength(
        gain=bootstrap(lambda moved, squares, count: moved / np.sqrt(squares * count), sums, groups),
        accuracy=accuracy(margins, groups),
        attacked_accuracy=accuracy(attacked, groups),
        spoilt_wins=accuracy(np.where(spoilt == 0, -1, spoilt), groups),
        calls=calls,
    )
