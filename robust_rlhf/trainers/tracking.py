"""The W&B runs of one `run`: a group, with one more run for the table that compares them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import wandb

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


def log_summary(args: Any, table: Table, values: Mapping[str, Any]) -> None:
    if "wandb" in args.report_to:
        wandb.finish()
        project = os.environ.get("WANDB_PROJECT", "huggingface")
        with wandb.init(project=project, group=os.environ[_GROUP], name="summary", job_type="summary") as run:
            run.log({"arms": wandb.Table(list(table.columns), data=table.rows)})
            run.summary.update(dict(values))
