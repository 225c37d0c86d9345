"""Gathers pairs into a Dataset, holding their text as Arrow and not as Python objects."""

import re
from collections import Counter, defaultdict
from typing import Any

from datasets import Dataset, concatenate_datasets

from robust_rlhf.data.cells import is_blank
from robust_rlhf.data.prompts import chat_texts
from robust_rlhf.data.tool_cells import table_of
from robust_rlhf.errors import DataError

TEXT_COLUMNS = ("prompt", "chosen", "rejected")
CHUNK = 10_000
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,14}")


class PairTable:
    def __init__(self, as_chat: bool) -> None:
        self.as_chat, self.size = as_chat, 0
        self._waiting: list[Any] = []
        self._chunks: list[Dataset] = []
        self._others: dict[str, list[Any]] = defaultdict(list)
        self._places: list[str] = []

    def add(self, pair: dict[str, Any], place: str) -> None:
        self._waiting.append([pair[name] for name in TEXT_COLUMNS])
        for name, value in pair.items():
            if name not in TEXT_COLUMNS:
                self._filled(name).append(value)
        self._places.append(place)
        self.size += 1
        if len(self._waiting) == CHUNK:
            self._close_chunk()

    def dataset(self) -> Dataset:
        self._close_chunk()
        self._identify()
        others = []
        # One column at a time, so that a million pairs never have a second copy of them all.
        for name in list(self._others):
            others.append(table_of({name: self._filled(name)}))
            del self._others[name]
        if any(chunk.features != self._chunks[0].features for chunk in self._chunks):
            # The chunks chose different types for their messages, so all are typed again as one.
            self._waiting = [list(row.values()) for chunk in self._chunks for row in chunk.to_list()]
            self._chunks = []
            self._close_chunk()
        return concatenate_datasets([concatenate_datasets(self._chunks), *others], axis=1)

    def _filled(self, name: str) -> list[Any]:
        """The column, with None for the pairs that lacked it."""
        column = self._others[name]
        column.extend([None] * (self.size - len(column)))
        return column

    def _close_chunk(self) -> None:
        texts, self._waiting = self._waiting, []
        if self.as_chat or len({type(prompt) for prompt, _, _ in texts}) > 1:
            texts = [chat_texts(*text) for text in texts]
        if texts:
            columns = dict(zip(TEXT_COLUMNS, map(list, zip(*texts, strict=True)), strict=True))
            self._chunks.append(table_of(columns))

    def _identify(self) -> None:
        """Keep the user's `pair_id`, or number the pairs. Whole numbers are the same ids in every file type."""
        ids = self._others["pair_id"]
        if all(map(is_blank, ids)):
            ids[:] = range(self.size)
            return
        counts = Counter(map(str, ids))
        for pair_id, place in zip(ids, self._places, strict=True):
            if is_blank(pair_id) or counts[str(pair_id)] > 1:
                raise DataError(f"{place}: pair_id {pair_id!r} is missing or repeated. Fix or drop the column.")
        if all(_WHOLE_NUMBER.fullmatch(str(pair_id)) for pair_id in ids):
            ids[:] = map(int, ids)
