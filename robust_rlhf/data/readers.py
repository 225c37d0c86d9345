"""What every reader of pairs has: its options, its questions about unused columns, and its choice of whom to pair."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import comb
from typing import Any, Literal, get_args

from datasets import Dataset

from robust_rlhf.data.cells import Numbers, is_blank
from robust_rlhf.data.files import Row
from robust_rlhf.data.layouts import Layout, PromptLayout, columns_hint, has_sided_verdict, is_verdict_column
from robust_rlhf.data.prompts import context_text, lacks
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.text.columns import SYNONYMS, plain_name, words
from robust_rlhf.text.conversation import Text

_MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
_ROLES = dict.fromkeys((*SYNONYMS["context"], "contexts", "instruction", "history"), "context")
_ROLES |= dict.fromkeys(SYNONYMS["system"], "system")
_SIDE_WORDS = {"a", "b", "first", "second", "left", "right", "true", "false", "tie", *"0123"}
_SHORTEST_ECHO = 16
_MOST_VERDICTS = 7


class TwoReadingsError(DataError):
    """The rows can be read as they stand, but a column suggests that this would be wrong."""

    def __init__(self, question: str) -> None:
        super().__init__(f"{question} In Python, give these roles to the loader as `columns`.")


class PromptDoubts:
    """Watches the rows go by, and then asks about what their prompts lack. `given` is the user's `--columns`."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._question: str | None = None

    def see(self, unused: Mapping[str, Any], prompt: Text) -> None:
        """`unused` holds the row's columns that have no role."""
        for name, value in unused.items():
            key = plain_name(name)
            if key in _MEDIA and not is_blank(value) and value not in ([], "[]"):
                raise DataError(
                    f"{name!r} is filled, and only text is supported; if the text is enough, drop the column"
                )
            role = _ROLES.get(key)
            if role and role not in self._given and not self._question and is_missing_from(prompt, name, value):
                self._question = (
                    f"The column {name!r} has text that is not in the prompt: {str(value)[:40]!r}. To add it, pass "
                    f"{columns_hint(self._given, **{role: name})}. If the prompt needs no such column, pass "
                    f"{columns_hint(self._given, **{role: ''})}."
                )

    def settle(self) -> None:
        if self._question:
            raise TwoReadingsError(self._question)


class PairDoubts(PromptDoubts):
    """Also watches for a verdict that was passed over, and for answers that repeat their prompt."""

    def __init__(self, given: Mapping[str, str], layout: Layout, unused: Iterable[str]) -> None:
        super().__init__(given)
        self._layout, self._unused = layout, list(unused)
        self._is_open = not (layout.has_verdict or "verdict" in given)
        self._labels = list(filter(is_verdict_column, self._unused)) if self._is_open and not layout.sides else []
        self._verdicts: dict[str, set[str]] = defaultdict(set)
        self._pairs = self._echoes = 0

    def see_pair(self, row: Mapping[str, Any], pair: Mapping[str, Any]) -> None:
        prompt = pair["prompt"]
        if self._layout.prompt and is_blank(prompt):
            raise DataError(f"{self._layout.prompt!r} is empty")
        if not (pair["chosen"] or pair["rejected"]):
            raise DataError("both answers are empty")
        self.see({name: row.get(name) for name in self._unused}, prompt)
        for name in self._labels:
            if not is_blank(row.get(name)) and len(self._verdicts[name]) <= _MOST_VERDICTS:
                self._verdicts[name].add(str(row[name]))
        self._pairs += 1
        if isinstance(prompt, str) and len(prompt) >= _SHORTEST_ECHO:
            self._echoes += pair["chosen"].startswith(prompt) or pair["rejected"].startswith(prompt)

    def settle(self) -> None:
        super().settle()
        given, (first, second) = self._given, self._layout.answers[:2]
        roles = {role: name for role, name in given.items() if role not in ("chosen", "rejected")}
        roles |= {"first": first, "second": second}
        hints = {
            f"{name!r} says": columns_hint(roles, verdict=name)
            for name, values in self._verdicts.items()
            if 1 < len(values) <= _MOST_VERDICTS and all(_SIDE_WORDS & set(words(value)) for value in values)
        }
        is_ranked_by_user = self._is_open and "chosen" in given and "chosen" not in words(first)
        if not hints and is_ranked_by_user and has_sided_verdict(n for n in self._unused if "chosen" not in words(n)):
            hints = {"other columns say": columns_hint(roles)}
        if hints:
            readings = " ".join(f"If {who} which answer won, pass {hint}." for who, hint in hints.items())
            raise TwoReadingsError(f"{readings} If {first!r} wins every pair, pass {columns_hint(given, verdict='')}.")
        if self._echoes > self._pairs / 2 and self._layout.prompt and "prompt" not in given:
            raise TwoReadingsError(
                f"In {self._echoes:,} pairs an answer starts with its prompt. If the answers are whole texts, pass "
                f"{columns_hint(given, prompt='')}. If they do say it again, pass "
                f"{columns_hint(given, prompt=self._layout.prompt)}."
            )


def is_missing_from(prompt: Text, name: str, value: Any) -> bool:
    """Whether a column holds text or messages that the prompt lacks. A list in `history` is always part of it."""
    if not isinstance(value, str | list) or (name == "history" and str(value).lstrip().startswith("[")):
        return False
    try:
        return value != "[]" and lacks(prompt, context_text(value, name))
    except DataError:
        return False


Pairing = Literal["all", "best_vs_worst", "best_vs_rest"]
Values = Mapping[str, Any]
Rows = Callable[[], Iterable[Values]]
"""Gives all of a source's rows, as often as it is called, to settle what no single row shows."""
MAX_PAIRS = 20_000


@dataclass(frozen=True)
class ReadOptions:
    """`load_pairs` describes each."""

    columns: Mapping[str, str] = field(default_factory=dict)
    verdicts: Mapping[Any, str] = field(default_factory=dict)
    ties: bool = True
    as_chat: bool = False
    skip_bad_rows: bool = False
    pairing: Pairing = "all"

    def __post_init__(self) -> None:
        if self.pairing not in get_args(Pairing):
            raise ConfigError(f"pairing is one of {', '.join(get_args(Pairing))}, not {self.pairing!r}.")


class PairReader(ABC):
    """Attributes:
    kept: the columns that have no role.
    left_out: the answers that are in no pair, counted by the reason.
    """

    layout: PromptLayout
    kept: list[str]
    doubts: PromptDoubts

    def __init__(self, options: ReadOptions) -> None:
        self.options, self.numbers, self.left_out = options, Numbers(), Counter[str]()

    def groups(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """The rows of each prompt."""
        return ([row] for row in rows)

    @abstractmethod
    def pairs(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        """Of one prompt's rows, each with the winner first."""

    def finish(self, pairs: Dataset) -> Dataset:
        return pairs


def matches(merits: Sequence[float], pairing: Pairing) -> list[tuple[int, int]]:
    """Two positions for each pair, in the order of the list. Of equal answers, the first is best and the last worst."""
    positions = range(len(merits))
    if len(merits) < 2:
        return []
    if pairing == "all":
        if comb(len(merits), 2) > MAX_PAIRS:
            raise DataError(f"{len(merits):,} answers give over {MAX_PAIRS:,} pairs; pass `--pairing best_vs_rest`")
        return list(combinations(positions, 2))
    best = max(positions, key=merits.__getitem__)
    others = [at for at in positions if at != best]
    if pairing == "best_vs_worst":
        others = [min(reversed(others), key=merits.__getitem__)]
    return [(min(best, other), max(best, other)) for other in others]
