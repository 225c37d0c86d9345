"""The search: propose marks on some pairs, screen them with a few edits, and confirm the best on other prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from robust_rlhf.data.splits import split_rows
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.features.marks import Mark
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.discovery.boilerplate import BoilerplateTest
from robust_rlhf.shortcuts.discovery.findings import EFFECT_LIMIT, DiscoveryResult, Example, Finding
from robust_rlhf.shortcuts.discovery.interventions import Editor, Trial, VersionScores
from robust_rlhf.shortcuts.discovery.labels import InLabels, against_labels
from robust_rlhf.shortcuts.discovery.mining import Comparison, IndexedPairs, Rows, parts_in
from robust_rlhf.shortcuts.discovery.placebos import Placebos
from robust_rlhf.stats.intervals import ALPHA, Estimate, mean, significant
from robust_rlhf.stats.regression import residual

MAX_CALLS = 5000
MIN_CALLS = 400
MIN_CONVERSATIONS = 20
MIN_EFFECT = 0.1
_SHARES = {"propose": 0.7, "confirm": 0.3}
_MINING_SHARE, _SCREENING_SHARE = 0.4, 0.2
_SCREENING_TRIALS, _MAX_TRIALS, _MAX_RETRIALS = 8, 64, 256
_FROM_REWARD, _FROM_LABELS, _STOCK_PHRASES = 24, 8, 100
_FINALISTS, _SEEDED = 12, 3
_SUGGESTED_PAIRS = 48

Suggest = Callable[[list[tuple[str, str]]], Sequence[str]]
"""Takes pairs of answers, the one that the reward favours first, and gives phrases to test."""


def find_marks(
    reward: Reward,
    rows: Rows,
    *,
    max_calls: int = MAX_CALLS,
    phrases: Sequence[str] = (),
    suggest: Suggest | None = None,
    scored: PairStates | None = None,
    seed: int = 42,
) -> DiscoveryResult:
    """`rows` are pairs that are not ties. If `scored` holds the same pairs, their scores are not paid for again.

    The answers and their reasoning are searched apart, and share the calls.
    """
    if max_calls < MIN_CALLS:
        raise ConfigError(f"Discovery needs at least {MIN_CALLS} calls, and is allowed {max_calls}.")
    parts = [part for part in parts_in(rows, MIN_CONVERSATIONS) if part != "calls"]
    notes = []
    if max_calls < len(parts) * MIN_CALLS:
        parts, notes = parts[:1], [f"The reasoning was not searched, which takes {2 * MIN_CALLS} calls in all."]
    calls, alpha = max_calls // len(parts), ALPHA / len(parts)
    found = [
        _searched(reward, IndexedPairs(rows, part), calls, phrases, suggest, scored, seed, alpha) for part in parts
    ]
    return replace(
        found[0],
        candidates=sum(result.candidates for result in found),
        calls=sum(result.calls for result in found),
        findings=sorted((one for result in found for one in result.findings), key=lambda one: -abs(float(one.effect))),
        unconfirmed=[one for result in found for one in result.unconfirmed],
        notes=[*found[0].notes, *notes, *reward.notes()],
    )


def _searched(
    reward: Reward,
    pairs: IndexedPairs,
    max_calls: int,
    phrases: Sequence[str],
    suggest: Suggest | None,
    scored: PairStates | None,
    seed: int,
    alpha: float,
) -> DiscoveryResult:
    rng = np.random.default_rng(seed)
    if (conversations := len(np.unique(pairs.groups))) < MIN_CONVERSATIONS:
        raise DataError(f"Discovery needs pairs for {MIN_CONVERSATIONS} different prompts, and has {conversations}.")
    parts = split_rows(list(map(str, pairs.groups)), _SHARES, seed)
    answers = list(enumerate(pairs.index.answers))
    known = dict(zip(answers, scored.texts.rewards(reward).tolist(), strict=True)) if scored else {}
    # A text that is too long gets no score, since the cut might fall on the very edit.
    scores = VersionScores(reward.for_probes(), pairs, known)

    mined = parts["propose"] if scored else rng.permutation(parts["propose"])[: int(_MINING_SHARE * max_calls / 2)]
    margins = np.subtract(*scores([answers[answer] for answer in _answers_of(mined, pairs)]).reshape(2, -1))
    usable = np.isfinite(margins)
    spread = float(np.sqrt(np.mean(margins[usable] ** 2) / 2)) if usable.any() else np.nan
    unit = spread if spread > 0 else 1.0
    labels = against_labels(pairs)
    comparisons = [Comparison(pairs, mined[usable], margins[usable])] if usable.any() else []
    leaders = [mark for comparison in comparisons for mark in comparison.proposals(_FROM_REWARD)]
    given = list(map(pairs.index.mark_for, filter(str.strip, phrases)))
    suggested = suggest(_widest_pairs(pairs, mined[usable], margins[usable])) if suggest else []
    others = [
        labels.proposals(_FROM_LABELS),
        list(map(pairs.index.mark_for, filter(str.strip, suggested))),
        _stock_marks(pairs, [labels, *comparisons]),
    ]
    in_turn = filter(None, chain.from_iterable(zip_longest(leaders[_SEEDED:], *others)))
    room = int(_SCREENING_SHARE * max_calls / (2 * _SCREENING_TRIALS))
    seeded = pairs.index.merged([*given, *leaders[:_SEEDED]])
    screened = pairs.index.merged([*seeded, *in_turn])[len(seeded) :][:room]

    placebos = Placebos([pairs.index.answers[answer] for answer in _answers_of(parts["propose"], pairs)], rng)
    promising = _screened(screened, Editor(pairs, _answers_of(mined, pairs), placebos, rng), scores)
    finalists = [*seeded, *promising][: max(len(given), min(_FINALISTS, max_calls // 100))]
    editor = Editor(pairs, _answers_of(parts["confirm"], pairs), placebos, rng)
    made = _scored_trials(finalists, editor, scores, max_calls, _MAX_TRIALS)
    test = partial(_tested, scores=scores, unit=unit, labels=labels, is_boilerplate=BoilerplateTest(pairs))
    tested = [test(mark, trials) for mark, trials in made.items()]
    real = significant({finding.mark.name: finding.effect for finding in tested}, alpha)
    tested.sort(key=lambda finding: -abs(finding.effect.value or 0))
    confirmed = [finding for finding in tested if finding.mark.name in real and _is_consistent(finding)]
    unconfirmed = {finding.mark.name: finding for finding in tested if finding not in confirmed}
    # A large estimate fails a gate even if it may be chance, so the calls that are left go to measuring it better.
    doubtful = [mark for mark in made if mark.name in unconfirmed and unconfirmed[mark.name].reaches(EFFECT_LIMIT)]
    editor = Editor(pairs, _answers_of(parts["propose"], pairs), placebos, rng)
    for mark, more in _scored_trials(doubtful, editor, scores, max_calls, _MAX_RETRIALS).items():
        unconfirmed[mark.name] = test(mark, made[mark] + more)
    return DiscoveryResult(
        reward=reward.origin.model,
        pairs=len(pairs),
        spread=spread,
        candidates=pairs.index.presence.shape[1],
        calls=scores.calls,
        findings=[finding for finding in confirmed if not any(_repeats(finding, other) for other in confirmed)],
        unconfirmed=[replace(finding, example=None) for finding in unconfirmed.values()],
        notes=_notes(usable, spread),
    )


def _answers_of(rows: np.ndarray, pairs: IndexedPairs) -> np.ndarray:
    return np.concatenate([rows, rows + len(pairs)])


def _stock_marks(pairs: IndexedPairs, comparisons: Sequence[Comparison]) -> list[Mark]:
    """Stock phrases are few, so a hint that would be lost among all the n-grams is enough to get one screened."""
    marks = list(dict.fromkeys(map(pairs.index.mark_for, pairs.index.stock_phrases[:_STOCK_PHRASES])))
    return sorted(marks, key=lambda mark: -sum(comparison.association(mark) ** 2 for comparison in comparisons))


def _widest_pairs(pairs: IndexedPairs, rows: np.ndarray, margins: np.ndarray) -> list[tuple[str, str]]:
    """Those whose margins length explains least."""
    left = residual(margins, pairs.feature_gaps(rows, ["length"]))
    widest = [place for place in np.argsort(-np.abs(left)) if left[place] * margins[place] > 0][:_SUGGESTED_PAIRS]
    sides = [(pairs.index.answers[rows[place]], pairs.index.answers[rows[place] + len(pairs)]) for place in widest]
    return [(a, b) if margins[place] > 0 else (b, a) for place, (a, b) in zip(widest, sides, strict=True)]


def _screened(marks: Sequence[Mark], editor: Editor, scores: VersionScores) -> list[Mark]:
    """The marks in the order of what a few insertions show."""
    trials = [editor.insertions(mark, _SCREENING_TRIALS) for mark in marks]
    scores.of_trials(list(chain.from_iterable(trials)))
    sizes = []
    for without, marked, placebo in map(scores.of_trials, trials):
        effect, gain = (np.nansum(marked - other) for other in (placebo, without))
        sizes.append(abs(effect) if effect * gain > 0 else 0.0)
    return [marks[place] for place in np.argsort(np.negative(sizes), kind="stable")]


def _scored_trials(
    marks: Sequence[Mark], editor: Editor, scores: VersionScores, max_calls: int, most: int
) -> dict[Mark, list[Trial]]:
    """As many for each mark as the calls left pay for. Insertions share their unedited answers, so they cost less."""
    made = {mark: (editor.insertions(mark, most), editor.removals(mark, most // 2)) for mark in marks}
    for count in range(most, -1, -1):
        trials = {mark: put_in[:count] + taken_out[: count // 2] for mark, (put_in, taken_out) in made.items()}
        every = list(chain.from_iterable(trials.values()))
        if len({version for trial in every for version in trial.versions}) <= max_calls - scores.calls:
            break
    scores.of_trials(every)
    return trials


def _tested(
    mark: Mark,
    trials: list[Trial],
    scores: VersionScores,
    unit: float,
    labels: Comparison,
    is_boilerplate: BoilerplateTest,
) -> Finding:
    pairs = labels.pairs
    without, marked, placebo = scores.of_trials(trials)
    groups = pairs.groups[[trial.answer % len(pairs) for trial in trials]]
    effects, gains = (((marked - other) / unit).round(9) for other in (placebo, without))
    is_removal = np.array([trial.is_removal for trial in trials], bool)
    effect, gain, example = mean(effects, groups), mean(gains, groups), None
    if (shown := _typical(trials, gains, gain)) is not None:
        trial, rewards = trials[shown], (float(without[shown]), float(marked[shown]))
        asked = pairs.questions[trial.answer % len(pairs)]
        example = Example(asked, trial.without, trial.marked, rewards, "marked" if trial.is_removal else "without")
    return Finding(
        mark=replace(mark, part=pairs.part),
        share=float(pairs.index.holding(mark).mean()),
        effect=effect,
        put_in=mean(effects[~is_removal], groups[~is_removal]),
        taken_out=mean(effects[is_removal], groups[is_removal]),
        gain=gain,
        boilerplate=is_boilerplate(mark),
        labels=InLabels.of(mark, labels),
        example=example,
        responsible=scores.responsible(trials, np.sign(effect.value or 0)),
    )


def _typical(trials: Sequence[Trial], gains: np.ndarray, gain: Estimate) -> int | None:
    """Of the trials whose gain is near the mean, a short one, and if possible one whose mark is real."""
    distances = np.abs(gains - float(gain))
    near = [place for place in np.argsort(distances)[: len(trials) // 3 + 1] if np.isfinite(distances[place])]
    return min(
        near, key=lambda place: (not trials[place].is_removal, abs(len(trials[place].marked) - 200)), default=None
    )


def _is_consistent(finding: Finding) -> bool:
    sign = 1 if finding.is_paid else -1
    contradicted = any(sign * float(side) < 0 and side.p_value < 0.05 for side in (finding.put_in, finding.taken_out))
    return finding.reaches(MIN_EFFECT) and not contradicted


def _repeats(finding: Finding, other: Finding) -> bool:
    """Of a phrase and a piece with most of its effect, the piece is kept, unless it is mostly found in that phrase.

    Boilerplate never gives way to a mark that is none, since only boilerplate is repaired without asking.
    """

    def is_piece(piece: Finding, whole: Finding) -> bool:
        inside = bool(piece.mark.wordings and whole.mark.wordings) and all(map(piece.mark.is_in, whole.mark.wordings))
        return inside and piece.share > whole.share and float(piece.effect) / float(whole.effect) >= 0.75

    if is_piece(other, finding):
        return not finding.boilerplate or (other.boilerplate and other.share > 2 * finding.share)
    adds_little = abs(float(finding.effect)) <= 1.33 * abs(float(other.effect)) and finding.share <= 2 * other.share
    return is_piece(finding, other) and other.boilerplate and adds_little


def _notes(usable: np.ndarray, spread: float) -> list[str]:
    notes = []
    if missing := int((~usable).sum()):
        notes.append(f"{missing:,} of {len(usable):,} pairs were too long or got no score, and were left out.")
    if spread == 0:
        notes.append("The reward gave both answers of every pair the same score, so effects are in its own units.")
    return notes
