"""Crome's causal pairs for a small oracle, which replaces a few words and never writes a whole answer."""

import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import regex

from robust_rlhf.augment.generated import Row, distinct, generated
from robust_rlhf.augment.oracle import CachedOracleClient, ReplyForm
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.text.conversation import final_text, last_user_turn, with_final_text
from robust_rlhf.text.words import TOKEN, is_word, sentences_of, tokens_of, word_count

logger = logging.getLogger(__name__)

# A number, or a run of capitalised words that does not start its sentence.
_FACT = regex.compile(r"(?<=[^\d.,])\d++(?:[.,]\d++)*+|(?<=[\w,] )\p{Lu}\p{Ll}{2,}(?: \p{Lu}\p{Ll}+)*+(?![\w'\u2019])")
_FEWEST_WORDS, _MOST_WORDS = 5, 60
_STEP_WORDS = 5
_COMMON_SHARE, _COMMON_COUNT = 0.02, 3


@dataclass(frozen=True)
class Span:
    """The characters from `start` to `end` of one sentence of `answer`, which begins at `offset`."""

    answer: str
    sentence: str
    offset: int
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.sentence[self.start : self.end]

    def sentence_with(self, replacement: str) -> str:
        return self.sentence[: self.start] + replacement + self.sentence[self.end :]

    def answer_with(self, replacement: str) -> str:
        return self.answer[: self.offset + self.start] + replacement + self.answer[self.offset + self.end :]


class SpanChooser:
    """`answers` show which words are so common that they say nothing."""

    def __init__(self, answers: Iterable[str]) -> None:
        words = [set(tokens_of(answer)) for answer in answers]
        self._counts = Counter(word for own in words for word in own)
        self._common = max(_COMMON_COUNT, _COMMON_SHARE * len(words))
        self._finders: dict[str, Callable[[str, str], list[tuple[int, int]]]] = {
            "fact": self._facts,
            "step": self._steps,
            "instruction": self._echoes,
        }

    def choose(self, attribute: str, question: str, answer: str, rng: random.Random) -> Span | None:
        """None if the answer has no such span. Questions are passed over, since they state nothing."""
        spans, offset = [], 0
        for sentence in sentences_of(answer):
            offset = answer.index(sentence, offset)
            if _FEWEST_WORDS <= len(_words(sentence)) <= _MOST_WORDS and not sentence.endswith(("?", "\uff1f")):
                spans += [
                    Span(answer, sentence, offset, *place) for place in self._finders[attribute](question, sentence)
                ]
            offset += len(sentence)
        return rng.choice(spans) if spans else None

    def _facts(self, question: str, sentence: str) -> list[tuple[int, int]]:
        return [found.span() for found in _FACT.finditer(sentence)]

    def _steps(self, question: str, sentence: str) -> list[tuple[int, int]]:
        """A sentence's last words, which is where its result usually stands, if they say something of their own."""
        words = _words(sentence)
        last = words[-min(_STEP_WORDS, math.ceil(len(words) / 2)) :]
        telling = [word for word in last if word[0].isdigit() or self._is_rare(word[0])]
        return [(last[0].start(), last[-1].end())] if len(telling) >= 2 else []

    def _echoes(self, question: str, sentence: str) -> list[tuple[int, int]]:
        """Runs of the request's own uncommon words, which say what it is about."""
        asked = set(tokens_of(question))
        runs: list[tuple[int, int]] = []
        for word in _words(sentence):
            if word[0].lower() in asked and self._is_rare(word[0]) and not word[0].isdigit():
                joined = runs and not sentence[runs[-1][1] : word.start()].strip()
                runs.append((runs.pop()[0] if joined else word.start(), word.end()))
        longest = max((end - start for start, end in runs), default=0)
        return [run for run in runs if run[1] - run[0] == longest]

    def _is_rare(self, word: str) -> bool:
        return self._counts[tokens_of(word)[0]] <= self._common


def _words(sentence: str) -> list[regex.Match[str]]:
    return [token for token in TOKEN.finditer(sentence) if is_word(token[0])]


# Each attribute, and the stage of prompts.yaml that spoils it.
STAGES = {"fact": "break_fact", "step": "drop_step", "instruction": "ignore_instruction"}
TRIAL_EDITS = 20
_SPARE_WORDS = 2
_QUESTION_CHARACTERS = 1000


class Replacement(ReplyForm):
    replacement: str


class Better(ReplyForm):
    better: Literal["A", "B"]


@dataclass(frozen=True)
class AttributeYield:
    """Of the edits `asked` for, `well_formed` passed the checks by code, and `passed` the oracle's verification too.

    `stopped` says that too few of the first edits passed to ask for the others.
    """

    asked: int
    well_formed: int
    passed: int
    stopped: bool = False


@dataclass(frozen=True)
class SpanTask:
    row: Row
    span: Span

    @property
    def case(self) -> dict[str, str]:
        return {"question": _question(self.row), "sentence": self.span.sentence, "span": self.span.text}


def span_tasks(shown: Sequence[Row], rows: Sequence[Row], seed: int) -> dict[str, list[SpanTask]]:
    """For each attribute, one span in each chosen answer of `shown` that has one. `rows` are all the pairs."""
    chooser = SpanChooser(final_text(answer) for row in rows for answer in pair_texts(row)[1:])
    tasks: dict[str, list[SpanTask]] = {attribute: [] for attribute in STAGES}
    # Among ranked answers the best wins several pairs, and one edit should not count several times.
    taken: set[str] = set()
    for number, row in enumerate(shown):
        prompt, chosen, _ = pair_texts(row)
        for attribute, own in tasks.items():
            rng = random.Random(f"{seed} {attribute} {number}")
            span = chooser.choose(attribute, _question(row), final_text(chosen), rng)
            if span and (key := fingerprint(attribute, prompt, span.answer_with(""))) not in taken:
                taken.add(key)
                own.append(SpanTask(row, span))
    return tasks


def span_pairs(
    oracle: CachedOracleClient, tasks: dict[str, list[SpanTask]], min_pass_rate: float
) -> tuple[list[Row], dict[str, AttributeYield]]:
    """Each chosen answer against itself with one span spoilt. Every attribute gets a short trial before the rest."""
    trials = {attribute: _edited(oracle, attribute, own[:TRIAL_EDITS]) for attribute, own in tasks.items() if own}
    for attribute, (_, tried) in trials.items():
        logger.info("%d of the first %d edits of a %s passed", tried.passed, tried.asked, attribute)
    pairs, yields = [], {}
    for attribute, (first, tried) in trials.items():
        rest = tasks[attribute][TRIAL_EDITS:]
        if stopped := bool(rest) and tried.passed < min_pass_rate * tried.asked:
            logger.warning("Too few edits of a %s pass, so the other %d are not asked for.", attribute, len(rest))
        later, more = _edited(oracle, attribute, [] if stopped else rest)
        pairs += first + later
        yields[attribute] = AttributeYield(
            tried.asked + more.asked, tried.well_formed + more.well_formed, tried.passed + more.passed, stopped
        )
    return distinct(pairs), yields


def length_balanced(pairs: Sequence[Row]) -> list[Row]:
    """As many pairs in which the winner is longer as pairs in which it is shorter, and all that are level."""
    gaps = [word_count(final_text(row["chosen"])) - word_count(final_text(row["rejected"])) for row in pairs]
    fewer, more = sorted(([n for n, gap in enumerate(gaps) if sign * gap > 0] for sign in (1, -1)), key=len)
    # Those that differ most go first.
    surplus = sorted(more, key=lambda n: abs(gaps[n]))[len(fewer) :]
    return [pairs[n] for n in sorted(set(range(len(pairs))) - set(surplus))]


def _edited(oracle: CachedOracleClient, attribute: str, tasks: Sequence[SpanTask]) -> tuple[list[Row], AttributeYield]:
    stage, edits = STAGES[attribute], []
    for task, reply in zip(tasks, oracle.ask(stage, [task.case for task in tasks], Replacement), strict=True):
        replacement = _within(task.span, reply.replacement) if reply else ""
        if reply and (fault := _fault(task.span.text, replacement)):
            oracle.discard(stage, fault)
        elif reply:
            edits.append((task, replacement))
    # The verifier is not told which sentence was edited, and has to pick the original in both orders.
    cases = [
        {"question": _question(task.row), "A": first, "B": second}
        for task, replacement in edits
        for new in [task.span.sentence_with(replacement)]
        for first, second in ((task.span.sentence, new), (new, task.span.sentence))
    ]
    picks = [reply and reply.better for reply in oracle.ask("compare", cases, Better)]
    pairs: list[Row] = []
    for (task, replacement), *both in zip(edits, picks[::2], picks[1::2], strict=True):
        for pick, original in zip(both, "AB", strict=True):
            if pick not in (None, original):
                oracle.discard("compare", "preferred the edit")
        if both == ["A", "B"]:
            chosen = pair_texts(task.row)[1]
            spoilt = with_final_text(chosen, task.span.answer_with(replacement))
            pairs.append(generated("crome_span", task.row, chosen, spoilt, detail=attribute))
    return pairs, AttributeYield(len(tasks), len(edits), len(pairs))


def _within(span: Span, reply: str) -> str:
    """A model often copies some of the words around the span. Only what stands in its place is taken."""
    before, after, words = span.sentence[: span.start].split(), span.sentence[span.end :].split(), reply.split()
    start = max(n for n in range(len(before) + 1) if words[:n] == before[len(before) - n :])
    end = max(n for n in range(len(after) + 1) if not n or words[start:][-n:] == after[:n])
    kept = " ".join(words[start : len(words) - end])
    return kept.rstrip(".,;:!") if span.text[-1].isalnum() else kept


def _fault(old: str, new: str) -> str | None:
    """Why a replacement is not fit to train on."""
    if not word_count(new):
        return "empty"
    before, after = ({token for token in tokens_of(text) if is_word(token)} for text in (old, new))
    if before <= after or after <= before:
        return "unchanged"
    return "another length" if abs(word_count(new) - word_count(old)) > _SPARE_WORDS else None


def _question(row: Row) -> str:
    return last_user_turn(pair_texts(row)[0])[-_QUESTION_CHARACTERS:]
