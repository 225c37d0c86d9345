"""Flags that several commands have, and what they stand for."""

import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from robust_rlhf.data.pairs import LoadReport, decided, read_pairs
from robust_rlhf.drift.judges import Judge, ServerJudge
from robust_rlhf.errors import ConfigError
from robust_rlhf.report.page import Page
from robust_rlhf.scoring.processes import is_main, join, on_main
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.trainers.flags import option
from robust_rlhf.workspace import claimed


@dataclass(kw_only=True)
class SourceFlags:
    dataset_name: str | None = option(None, "A file, a folder or a Hub name.")
    dataset_config: str | None = option(None, "The Hub dataset's configuration, or a subfolder.")
    dataset_train_split: str = option("train", "Which split to read.")


@dataclass(kw_only=True)
class LayoutFlags:
    columns: list[str] | None = option(
        None, "ROLE=COLUMN, for columns that are not recognised: prompt=q first=x second=y verdict=v."
    )
    verdicts: list[str] | None = option(None, "VALUE=first|second|tie, for ambiguous verdicts: 0=tie 1=first 2=second.")
    ties: bool = option(True, "Keep tied pairs. --no_ties counts them and leaves them out.")
    as_chat: bool = option(False, "Turn plain text into messages, so that the chat template applies.")
    skip_bad_rows: bool = option(False, "Count broken rows and leave them out, instead of stopping.")

    def read(self, source: Any, split: str | None = None, config: str | None = None) -> tuple[Dataset, LoadReport]:
        pairs, loaded = read_pairs(source, split=split, config=config, **self.options)
        return pairs if self.ties else decided(pairs), loaded

    def read_source(self, flags: Any) -> tuple[Dataset, LoadReport]:
        return self.read(required(flags, "dataset_name"), flags.dataset_train_split, flags.dataset_config)

    @property
    def options(self) -> dict[str, Any]:
        mappings = {name: mapping(getattr(self, name), name) for name in ("columns", "verdicts")}
        return {**mappings, "as_chat": self.as_chat, "skip_bad_rows": self.skip_bad_rows}


@dataclass(kw_only=True)
class ScoringFlags:
    model_name_or_path: str | None = option(None, "The reward model: a checkpoint, an adapter or a Hub name.")
    model_revision: str | None = option(None, "Its revision on the Hub.")
    dtype: str = option("auto", "The precision to load it in.")
    trust_remote_code: bool = option(False, "Allow the model's own code to run.")
    batch_size: int = option(16, "Texts scored at once.")
    max_length: int | None = option(None, "The most tokens to read. The default is the model's context.")
    text_pair: bool = option(False, "Give prompt and answer as two segments, as OpenAssistant's DeBERTa models expect.")
    cache_dir: str | None = option(
        None, "Where computed states are kept. The default is the Hugging Face assets cache."
    )

    def load(self) -> RewardModel:
        encoding: dict[str, Any] = {"text_pair": True} if self.text_pair else {}
        return RewardModel.from_pretrained(
            required(self, "model_name_or_path"),
            revision=self.model_revision,
            dtype=self.dtype,
            trust_remote_code=self.trust_remote_code,
            batch_size=self.batch_size,
            max_length=self.max_length,
            **encoding,
        )


@dataclass(kw_only=True)
class JudgeFlags:
    judge: str | None = option(
        None, "An independent judge: a reward model, module:function, or the model's name at --judge_url."
    )
    judge_url: str | None = option(None, "An OpenAI-compatible server. Its key is read from OPENAI_API_KEY.")

    def load(self, trust_remote_code: bool) -> Judge | None:
        if self.judge_url:
            return ServerJudge(self.judge_url, required(self, "judge"))
        return load_reward(self.judge, trust_remote_code) if self.judge else None


@dataclass(kw_only=True)
class CardFlags:
    card: str | None = option(None, "A checkpoint whose README.md should show this result.")

    def __post_init__(self) -> None:
        if self.card and not holds_model(self.card):
            raise ConfigError(f"--card takes the folder of a saved model, and {self.card} holds none.")


def holds_model(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in ("config.json", "adapter_config.json"))


def load_reward(name: str, trust_remote_code: bool) -> Any:
    """A reward model, or for `module:function` that function, from the working directory or an installed package."""
    if ":" not in name or Path(name).exists():
        return RewardModel.from_pretrained(name, trust_remote_code=trust_remote_code)
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Cannot import {name}: {error}") from error


def required(flags: Any, name: str) -> Any:
    if not getattr(flags, name):
        raise ConfigError(f"--{name} is required.")
    return getattr(flags, name)


def prepare_output(folder: str | None) -> None:
    """Fail now, and not after the work, if the folder cannot be written."""
    if folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def writing_to(folder: str | Path | None) -> Iterator[None]:
    """Join the launch's other processes, and hold `folder` against other runs. Every process must call it."""
    join()
    with ExitStack() as held:

        def claim() -> None:
            if folder:
                prepare_output(str(folder))
                held.enter_context(claimed(folder))

        on_main(claim)
        yield


def present(page: Page, result: Any, folder: str | Path | None) -> None:
    """Of several processes, only the main one writes and prints."""
    if not is_main():
        return
    path = page.save(folder, result) if folder else None
    page.show()
    if path:
        print(f"Report: {path}")


def mapping(items: Any, flag: str) -> dict[str, str]:
    """From KEY=VALUE items, or from a YAML mapping."""
    if isinstance(items, dict):
        return items
    if bad := [item for item in items or [] if "=" not in item]:
        raise ConfigError(f"--{flag} takes KEY=VALUE items, not {bad[0]!r}.")
    return {key.strip(): value.strip() for key, value in (item.rsplit("=", 1) for item in items or [])}
