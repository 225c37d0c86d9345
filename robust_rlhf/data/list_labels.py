"""Scores, ranks, an order or a winner, as one utility for each of a prompt's answers."""

import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from robust_rlhf.columns import words
from robust_rlhf.data.cells import Numbers, as_truth, is_blank
from robust_rlhf.data.hints import verdicts_hint
from robust_rlhf.data.list_layouts import ListLayout
from robust_rlhf.data.nested import unpacked
from robust_rlhf.data.verdicts import verdict_key
from robust_rlhf.errors import DataError

_FILLER = {"model", "response", "answer", "output", "completion", "option", "candidate"}


class LabelReader:
    """`meanings` is the user's `--verdicts`, in which `0=first` or `1=first` says where an index starts."""

    def __init__(self, layout: ListLayout, meanings: Mapping[Any, str]) -> None:
        self._layout, self._numbers = layout, Numbers()
        self._meanings = {verdict_key(value): str(meaning).partition(":")[0] for value, meaning in meanings.items()}
        self._starts = {start for start in (0, 1) if self._meanings.get(start) == "first"}
        self._is_told, self._has_indices = bool(self._starts), False

    def survey(self, verdict: Any, count: int) -> None:
        """Sees every row's verdict before any is read. A 0 shows an index to start at 0, and `count` at 1."""
        if isinstance(index := verdict_key(verdict), float) and self._meanings.get(index) != "tie":
            self._has_indices = True
            if not self._is_told and index in (0, count):
                self._starts.add(int(index > 0))

    def settle(self) -> None:
        numbers = [word for word in words(self._layout.answers[0]) if word.isdecimal()]
        if not self._starts and self._layout.shape == "columns" and numbers:
            self._starts = {int(numbers[-1])}
        if self._has_indices and len(self._starts) != 1:
            raise DataError(
                f"The verdict {self._layout.labels[0]!r} is ambiguous: it may count the answers from 0 or from 1. "
                f"Pass {verdicts_hint({0: 'first'})} or {verdicts_hint({1: 'first'})}. If a number stands for a tie, "
                "add that too, as in `0=tie`."
            )

    def utilities(self, label: Any, texts: Sequence[Any]) -> list[float | None]:
        """More is better, and None is an answer that was not rated."""
        kind, label = self._layout.kind, unpacked(label)
        if not self._layout.labels:
            return [-float(at) for at in range(len(texts))]
        if kind == "order":
            return self._by_order(label, texts)
        if kind == "verdict" and not isinstance(label, list):
            winner = self._winner(label, texts)
            return [float(at == winner) for at in range(len(texts))]
        name, count, sign = self._layout.labels[0], len(texts), -1 if kind == "ranks" else 1
        if not isinstance(label, list) or len(label) != count:
            found = len(label) if isinstance(label, list) else repr(label)
            raise DataError(f"{count} answers need {count} values in {name!r}, and it has {found}")
        return [None if (number := self._number(value, name)) is None else sign * number for value in label]

    def is_tie(self, verdict: Any) -> bool:
        if self._layout.kind != "verdict" or isinstance(verdict, list):
            return False
        return self._meanings.get(verdict_key(verdict)) == "tie" or verdict_key(verdict) in ("tie", "draw", "equal")

    def _number(self, value: Any, name: str) -> float | None:
        with suppress(DataError):
            if not is_blank(value):
                return float(as_truth(value))
        return self._numbers.read(value, name)

    def _winner(self, verdict: Any, texts: Sequence[Any]) -> int | None:
        if is_blank(verdict):
            raise DataError(f"the verdict {self._layout.labels[0]!r} is missing")
        return None if self.is_tie(verdict) else self._position(verdict, texts, min(self._starts, default=0))

    def _by_order(self, order: Any, texts: Sequence[Any]) -> list[float | None]:
        items = [item.strip() for item in order.replace(">", ",").split(",")] if isinstance(order, str) else order or []
        start = 0 if 0 in map(verdict_key, items) else 1
        positions = [self._position(item, texts, start) for item in items]
        if sorted(positions) != list(range(len(texts))):
            raise DataError(f"the order {order!r} must name each of the {len(texts)} answers once")
        return [-float(positions.index(at)) for at in range(len(texts))]

    def _position(self, value: Any, texts: Sequence[Any], start: int) -> int:
        """Of the answer that `value` names: by its index, its text, its column or its letter."""
        key, columns = verdict_key(value), self._layout.answers if self._layout.shape == "columns" else ()
        if isinstance(key, float):
            found = [at for at in range(len(texts)) if at + start == key]
        else:
            found = [at for at, text in enumerate(texts) if text == value][:1]
            names = [set(words(name)) for name in columns] or [{letter} for letter in string.ascii_lowercase]
            rest = set(words(value)) - _FILLER
            found = found or [at for at, name in enumerate(names[: len(texts)]) if rest and rest <= name]
        if len(found) != 1:
            raise DataError(f"{value!r} in {self._layout.labels[0]!r} names none of the {len(texts)} answers")
        return found[0]
