"""From what a user names to sources that are safe to inject: read, free of held-out text, and tokenised."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset
from transformers import Trainer

from robust_rlhf.augment.generated import Row, load_generated
from robust_rlhf.augment.makers import MAKERS, maker_for_marks
from robust_rlhf.augment.plan import PairSource
from robust_rlhf.columns import plain_name
from robust_rlhf.conversation import style_of
from robust_rlhf.data.grouping import conversation_keys
from robust_rlhf.data.pairs import TEXT_COLUMNS
from robust_rlhf.data.prompts import chat_texts, pair_texts
from robust_rlhf.data.splits import pair_key
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.trainers import preparation
from robust_rlhf.trainers.arguments import tokenizer_of
from robust_rlhf.trainers.options import features_of
from robust_rlhf.trainers.preparation import as_written

logger = logging.getLogger(__name__)

DEFAULT_RATIO = 0.5

Given: TypeAlias = str | Path | Dataset


def named_sources(sources: Sequence[str | Path] | Mapping[str, Given]) -> dict[str, Given]:
    if isinstance(sources, Mapping):
        return dict(sources)
    if isinstance(sources, str | Path):
        sources = [sources]
    if isinstance(sources, Dataset) or any(isinstance(source, Dataset) for source in sources):
        raise ConfigError('A Dataset needs a name to be logged under: AugmentingCollator({"edits": dataset}).')
    return {str(source): source for source in sources}


def parse_sources(items: Sequence[str]) -> tuple[list[str], dict[str, float]]:
    """The names and ratios in SOURCE or SOURCE=RATIO items."""
    parts = [(item, "") if "=" not in item or Path(item).exists() else item.rsplit("=", 1) for item in items]
    try:
        return [name.strip() for name, _ in parts], {name.strip(): float(ratio) for name, ratio in parts if ratio}
    except ValueError as error:
        raise ConfigError(f"--augment takes SOURCE or SOURCE=RATIO, and a ratio is a number: {error}.") from error


class SourceReader:
    """Reads sources for one trainer. `left_out` counts, for each source, the pairs that were not fit to inject."""

    def __init__(self, trainer: Trainer, tokenise: Callable[[Dataset], Dataset], tested: Dataset | None) -> None:
        self.train, self.tokenizer, self.tokenise = trainer.train_dataset, tokenizer_of(trainer), tokenise
        self.marks, held_out = features_of(trainer.args).marks, trainer.eval_dataset
        parts = held_out.values() if isinstance(held_out, dict) else [held_out]
        self.held_out = [part for part in (*parts, tested) if part is not None]
        self.first = preparation.sample_rows(self.train, 1)[0]
        if "chosen" not in self.first:
            raise DataError("Augmenting needs the text of the training pairs, and this data has only token ids.")
        self.left_out: dict[str, dict[str, int]] = {}

    def read(self, name: str, given: Given, ratio: float | None) -> PairSource:
        if ratio is not None and not 0 <= ratio < math.inf:
            raise ConfigError(f"The ratio of {name} must be 0 or more, not {ratio}.")
        if isinstance(given, str) and not Path(given).exists():
            if plain_name(given) in MAKERS:
                return PairSource(plain_name(given), DEFAULT_RATIO if ratio is None else ratio)
            if maker := maker_for_marks(given, self.marks):
                return PairSource(given, 1.0 if ratio is None else ratio, maker=maker)
            if "/" not in given:
                raise ConfigError(
                    f"{given!r} is neither a file or folder, nor a mark in --features, nor one of: {', '.join(MAKERS)}."
                )
        if ratio is None and not isinstance(self.train, Dataset):
            raise ConfigError(f"The training data is streamed, so its size is unknown. Give {name} a ratio.")
        pairs = given if isinstance(given, Dataset) else load_generated(given)
        leaks = self._in_held_out_conversations(pairs)
        safe = pairs.select([n for n, row in enumerate(pairs) if n not in leaks and self._is_from_training(row)])
        ready = self.tokenise(self._written_like_training(safe, name)) if len(safe) else safe
        self.left_out[name] = {"not from training pairs": len(pairs) - len(safe), "too long": len(safe) - len(ready)}
        if not len(ready):
            raise DataError(f"None of the {len(pairs)} pairs of {name} can be injected: {self.left_out[name]}.")
        if len(ready) < len(pairs):
            logger.warning("Of the %d pairs of %s, these are left out: %s.", len(pairs), name, self.left_out[name])
        return PairSource(name, len(ready) / len(self.train) if ratio is None else ratio, ready)

    def _is_from_training(self, row: Row) -> bool:
        if not row.get("derived_from"):
            return True
        if isinstance(self.train, Dataset):
            return self._training_keys.issuperset(row["derived_from"])
        return self._held_out_keys.isdisjoint(row["derived_from"])

    @cached_property
    def _training_keys(self) -> set[str]:
        return set(map(pair_key, self._texts([self.train])))

    @cached_property
    def _held_out_keys(self) -> set[str]:
        return set(map(pair_key, self._texts(self.held_out)))

    def _in_held_out_conversations(self, pairs: Dataset) -> set[int]:
        """Among the rows that do not say what they were made from, those whose conversation is only held out."""
        asked = {number: pair_texts(row)[0] for number, row in enumerate(pairs) if not row.get("derived_from")}
        if not asked or not self.held_out:
            return set()
        trained = [self.train] if isinstance(self.train, Dataset) else []
        held, known = ([pair_texts(row)[0] for row in self._texts(parts)] for parts in (self.held_out, trained))
        prompts = [*asked.values(), *held, *known]
        keys = conversation_keys(prompts)
        only_held = set(keys[len(asked) : len(asked) + len(held)]) - set(keys[len(asked) + len(held) :])
        return {number for number, key in zip(asked, keys, strict=False) if key in only_held}

    def _written_like_training(self, pairs: Dataset, name: str) -> Dataset:
        wanted, found = (style_of(pair_texts(row)[0]) == "chat" for row in (self.first, pairs[0]))
        if found and not wanted:
            raise DataError(f"The pairs of {name} are messages, and the training pairs are plain text. Pass --as_chat.")
        rows = []
        for row in pairs:
            texts = chat_texts(*pair_texts(row)) if wanted else pair_texts(row)
            label = row["source"] if row.get("derived_from") else Path(name).name
            rows.append(row | dict(zip(TEXT_COLUMNS, texts, strict=True)) | {"source": label})
        return preparation.with_pair_ids(Dataset.from_list(rows, on_mixed_types="use_json"))

    def _texts(self, parts: Sequence[Any]) -> Iterator[Row]:
        for part in parts:
            names = [name for name in preparation.columns_of(part) if name in TEXT_COLUMNS]
            if "chosen" in names:
                yield from (as_written(row, self.tokenizer) for row in part.with_format(None).select_columns(names))
