"""The data that TRL's dataset flags stand for, where `--dataset_name` may also be a local file."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from robust_rlhf.cli.data_flags import LayoutFlags
from robust_rlhf.cli.shared import required
from robust_rlhf.data.kept_splits import kept_split
from robust_rlhf.data.layouts import is_known_column
from robust_rlhf.data.prompt_sets import load_prompts
from robust_rlhf.data.sources import has_split, load_from_hub, read_rows
from robust_rlhf.data.split_names import split_named_by
from robust_rlhf.data.splits import group_keys, split_rows
from robust_rlhf.data.streams import marked_rows, stream_pairs, stream_prompts
from robust_rlhf.errors import AlreadyTokenizedError
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.trainers import launch

logger = logging.getLogger(__name__)

_SHARES = {"train": 0.9, "test": 0.1}


@dataclass(frozen=True)
class TrainingData:
    """Each reader gives the training data, and the held-out data if the trainer evaluates. `folder` keeps a split."""

    script: Any
    mixture: Any
    layout: LayoutFlags
    evaluated: bool
    folder: str = ""

    def pairs(self) -> tuple[Any, Any]:
        def read(source: Any, split: str, config: str | None) -> Any:
            try:
                return self.layout.read(source, split, config)[0]
            except AlreadyTokenizedError:
                return Dataset.from_list([row.values for row in read_rows(source, is_known_column, split, config)])

        return self._both(read, partial(stream_pairs, ties=self.layout.ties, **self.layout.options))

    def prompts(self) -> tuple[Any, Any]:
        options = {"columns": self.layout.options["columns"], "chat": self.layout.as_chat}
        return self._both(partial(load_prompts, **options), partial(stream_prompts, **options))

    def _both(self, read: Callable[[Any, str, str | None], Any], convert: Callable[[Any], Any]) -> tuple[Any, Any]:
        script = self.script
        source = launch.get_dataset(self.mixture) if self.mixture.datasets else required(script, "dataset_name")
        is_file = isinstance(source, str) and Path(source).expanduser().is_file()

        def part(split: str) -> Any:
            if isinstance(source, dict) and isinstance(source.get(split), IterableDataset):
                return convert(marked_rows(source[split], split))
            if script.dataset_streaming and isinstance(source, str) and not is_file:
                return convert(marked_rows(load_from_hub(source, split, script.dataset_config, streaming=True), split))
            return read(source, split, script.dataset_config)

        with split_named_by("--dataset_train_split"):
            data = part(script.dataset_train_split)
        if not self.evaluated:
            return data, None
        with split_named_by("--dataset_test_split"):
            if not is_file or has_split(source, script.dataset_test_split):
                return data, part(script.dataset_test_split)
        logger.info("The file has no test split, so a tenth of its conversations are held out.")
        if self.folder and "prompt" in data.column_names:
            parts: Any = on_main(
                lambda: kept_split(self.folder, data, lambda keys: split_rows(keys(data), _SHARES, seed=0))
            )
        else:
            keys = group_keys(data) if "prompt" in data.column_names else list(map(str, range(len(data))))
            parts = split_rows(keys, _SHARES, seed=0)
        train, test = parts.values()
        return data.select(train), data.select(test)
