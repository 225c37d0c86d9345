"""What goes to W&B apart from a trainer's log: the group and summary of a `run`, and the memorization report."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import wandb
from transformers import TrainingArguments

from robust_rlhf.report.memorization import shared_tables
from robust_rlhf.report.memorization_results import MemorizationResult
from robust_rlhf.report.page import Table

_GROUP = "WANDB_RUN_GROUP"


@contextmanager
def grouped(name: str) -> Iterator[None]:
    """Runs that start inside share the group `name`, unless the user has set one."""
    ours = _GROUP not in os.environ
    os.environ.setdefault(_GROUP, name)
    if wandb.run is None and ours:
        # W&B reads the environment once for each session.
        wandb.teardown()
    try:
        yield
    finally:
        if ours:
            del os.environ[_GROUP]


def log_summary(args: TrainingArguments, table: Table, values: Mapping[str, Any]) -> None:
    if "wandb" in args.report_to:
        wandb.finish()
        with _run(group=os.environ[_GROUP], name="summary", job_type="summary") as run:
            run.log({"arms": _table(table)})
            run.summary.update(dict(values))


def log_memorization(result: MemorizationResult, show_text: bool = False, **beside: Any) -> None:
    """Add the map and the tables to the active run. They hold no training text unless `show_text`."""
    points = wandb.Table(["TG", "TM"], data=[list(point) for point in result.points])
    title = "Memorization map" + " (estimate)" * result.basis.estimated
    tables = {name: _table(table) for name, table in shared_tables(result, show_text).items()}
    logged = {"map": wandb.plot.scatter(points, "TG", "TM", title), **tables}
    wandb.log({f"memorization/{name}": value for name, value in logged.items()} | beside)


def report_memorization(result: MemorizationResult, to: Sequence[str], name: str | None, show_text: bool) -> None:
    if "wandb" in to:
        with _run(name=name):
            log_memorization(result, show_text)


def _run(**settings: Any) -> Any:
    """A run of its own, in the project that the trainers use."""
    return wandb.init(project=os.environ.get("WANDB_PROJECT", "huggingface"), **settings)


def _table(table: Table) -> Any:
    return wandb.Table(list(table.columns), data=table.rows)
