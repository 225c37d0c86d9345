"""Flags that several commands have, and what they stand for."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from robust_rlhf.errors import ConfigError
from robust_rlhf.features.mark_files import save_marks
from robust_rlhf.features.marks import Mark
from robust_rlhf.flags import option
from robust_rlhf.progress import printable
from robust_rlhf.report.page import Page
from robust_rlhf.scoring.processes import is_main


@dataclass(kw_only=True)
class CardFlags:
    card: str | None = option(None, "A checkpoint whose README.md should show this result.")

    def __post_init__(self) -> None:
        if self.card and not holds_model(self.card):
            raise ConfigError(f"--card takes the folder of a saved model, and {self.card} holds none.")

    def update(self, **facts: Any) -> None:
        """The card also shows memorization, whose libraries an audit would otherwise wait for."""
        if self.card and is_main():
            print(f"Card: {import_module('robust_rlhf.report.card').update_card(self.card, **facts)}")


def holds_model(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in ("config.json", "adapter_config.json"))


def required(flags: Any, name: str) -> Any:
    if not getattr(flags, name):
        raise ConfigError(f"--{name} is required.")
    return getattr(flags, name)


def present(page: Page, result: Any, folder: str | Path | None, marks: Sequence[Mark] | None = None) -> None:
    """Of several processes, only the main one writes and prints."""
    if not is_main():
        return
    path = page.save(folder, result) if folder else None
    if folder and marks is not None:
        save_marks(folder, marks)
    page.show()
    if path:
        print(f"Report: {path}")


def gate(failures: Sequence[str]) -> int:
    """The exit code, which is 1 for a failed gate and nothing else."""
    if failures and is_main():
        print(printable(f"The gate failed: {'; '.join(failures).removesuffix('.')}."), file=sys.stderr)
    return int(bool(failures))
