"""The flags that name a dataset and say how to read it."""

from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from robust_rlhf.cli.shared import required
from robust_rlhf.data.pairing import Pairing
from robust_rlhf.data.pairs import LoadReport, read_pairs
from robust_rlhf.data.questions import Question, load_questions
from robust_rlhf.data.split_names import split_named_by
from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import option


@dataclass(kw_only=True)
class SourceFlags:
    dataset_name: str | None = option(None, "A file, a folder or a Hub name.")
    dataset_config: str | None = option(None, "The Hub dataset's configuration, or a subfolder.")
    dataset_train_split: str = option("train", "Which split to read. In a folder, also a file's name or a pattern.")


@dataclass(kw_only=True)
class LayoutFlags:
    columns: list[str] | None = option(
        None,
        "ROLE=COLUMN, for columns that are not recognised: prompt=q first=x second=y verdict=v. "
        "For several answers, with nested fields: answers=samples.text scores=samples.reward.",
    )
    verdicts: list[str] | None = option(None, "VALUE=first|second|tie, for ambiguous verdicts: 0=tie 1=first 2=second.")
    pairing: Pairing = option("all", "Which of a prompt's several answers form pairs. Each prompt weighs the same.")
    ties: bool = option(True, "Keep tied pairs. --no_ties counts them and leaves them out.")
    as_chat: bool = option(False, "Turn plain text into messages, so that the chat template applies.")
    skip_bad_rows: bool = option(False, "Count broken rows and leave them out, instead of stopping.")

    def read(self, source: Any, split: str | None = None, config: str | None = None) -> tuple[Dataset, LoadReport]:
        return read_pairs(source, split=split, config=config, ties=self.ties, **self.options)

    def read_source(self, flags: Any) -> tuple[Dataset, LoadReport]:
        with split_named_by("--dataset_train_split"):
            return self.read(required(flags, "dataset_name"), flags.dataset_train_split, flags.dataset_config)

    @property
    def options(self) -> dict[str, Any]:
        mappings = {name: mapping(getattr(self, name), name) for name in ("columns", "verdicts")}
        return {**mappings, "as_chat": self.as_chat, "skip_bad_rows": self.skip_bad_rows, "pairing": self.pairing}


def mapping(items: Any, flag: str) -> dict[str, str]:
    """From KEY=VALUE items, or from a YAML mapping."""
    if isinstance(items, dict):
        return items
    if bad := [item for item in items or [] if "=" not in item]:
        raise ConfigError(f"--{flag} takes KEY=VALUE items, not {bad[0]!r}.")
    return {key.strip(): value.strip() for key, value in (item.rsplit("=", 1) for item in items or [])}


def read_questions(source: str | None, answer_format: str | None) -> list[Question] | None:
    if answer_format and not source:
        raise ConfigError("--answer_format applies to the answers of --questions. Pass that too.")
    return load_questions(source, answer_format=answer_format) if source else None
