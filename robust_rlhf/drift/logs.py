"""Reads the rollouts that TRL, verl, ms-swift or W&B logged, or any table with named columns."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from robust_rlhf.data.cells import Numbers, as_answer, as_number, as_text, is_blank
from robust_rlhf.data.files import Row, broken_row
from robust_rlhf.data.sources import left_out
from robust_rlhf.drift.log_files import (
    HOW_TO_LOG,
    column_named,
    file_rows,
    find_log_files,
    find_roles,
    is_log_column,
    may_be_reward,
    one_by_one,
    split_exchange,
    without_feedback,
)
from robust_rlhf.drift.rollout_table import REWARDS, asked_in, thinned
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.flags import checked
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.text.columns import plain_name
from robust_rlhf.text.conversation import Text, spaced_text

_CHARACTERS_A_ROLLOUT = 1500
_UNFINISHED = "an unfinished end of the log"

Rollout = dict[str, Any]


@dataclass
class LogReport:
    """What was read. `columns` has the column of each role, and `dropped` counts what was left out, by reason."""

    files: int = 0
    rollouts: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class LogReader:
    """Takes the options of `analyze_rollouts`. It holds at most about twice `max_rollouts`, however long the log."""

    @checked
    def __init__(
        self,
        *,
        columns: Mapping[str, str] | None = None,
        reward_columns: Sequence[str] | None = None,
        feedback_pattern: str | None = None,
        skip_bad_rows: bool = False,
        max_rollouts: Annotated[int, Field(ge=256)] = 20_000,
    ) -> None:
        try:
            self._feedback = re.compile(feedback_pattern, re.DOTALL) if feedback_pattern else None
        except re.error as error:
            raise ConfigError(f"feedback_pattern is no regular expression: {error}.") from error
        self._given, self._reward_columns, self._skip_bad_rows = dict(columns or {}), reward_columns, skip_bad_rows
        self._limits = max_rollouts, max_rollouts * _CHARACTERS_A_ROLLOUT
        self._report, self._numbers = LogReport(), Numbers()
        self._dropped: Counter[str] = Counter()
        self._seen: Counter[str] = Counter()
        self._roles: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}
        self._not_numbers: dict[str, str] = {}

    def read(self, source: str | Path) -> tuple[pd.DataFrame, LogReport]:
        files = find_log_files(source, self._is_known)
        kept: list[pd.DataFrame] = []
        waiting: list[Rollout] = []
        size = 0
        for batch in self._new_batches(files):
            self._report.rollouts += len(batch)
            waiting += batch
            size += sum(len(rollout["answer"]) + len(rollout["reasoning"]) for rollout in batch)
            if len(waiting) > self._limits[0] or size > self._limits[1]:
                kept, waiting, size = [thinned(pd.concat([*kept, pd.DataFrame(waiting)]), *self._limits)], [], 0
        if not self._report.rollouts:
            raise DataError(f"{source} has no rollouts.{left_out(+self._dropped)} {HOW_TO_LOG}")
        table = thinned(pd.concat([*kept, pd.DataFrame(waiting)] if waiting else kept), *self._limits)
        self._report.files, self._report.dropped = len(files), dict(+self._dropped)
        self._note_what_was_seen(len(files))
        return self._with_rewards_only(table), self._report

    def _is_known(self, name: str) -> bool:
        named = map(plain_name, [*self._given.values(), *(self._reward_columns or ())])
        return is_log_column(name) or plain_name(name) in named

    def _new_batches(self, files: list[Path]) -> Iterator[list[Rollout]]:
        """TRL logs a batch again at each step that reuses it, and a W&B table may repeat all the earlier rows."""
        previous: list[str] = []
        seen: dict[tuple[int, str], Path] = {}
        for place, file in enumerate(files, 1):
            rollouts = self._rollouts(file, place, is_last=place == len(files))
            if len(files) == 1:
                rollouts = self._counting_prompts(rollouts)
            for step, same_step in groupby(rollouts, lambda rollout: rollout["step"]):
                batch = list(same_step)
                keys = [fingerprint({**rollout, "step": 0}) for rollout in batch]
                repeated = len(previous) if len(previous) > 1 and keys[: len(previous)] == previous else 0
                if seen.setdefault((step, fingerprint(keys)), file) != file:
                    repeated = len(batch)
                self._dropped["rollouts that were logged twice"] += repeated
                previous = keys
                yield batch[repeated:]

    def _counting_prompts(self, rollouts: Iterator[Rollout]) -> Iterator[Rollout]:
        """In a lone table that has no steps, each run of answers to one prompt stands for a step."""
        for number, (_, group) in enumerate(groupby(rollouts, lambda rollout: rollout["prompt"]), 1):
            yield from group if "step" in self._report.columns else (one | {"step": number} for one in group)

    def _rollouts(self, file: Path, place: int, is_last: bool) -> Iterator[Rollout]:
        """A job that still runs, or was killed, may have written only a part of its last line or file."""
        unreadable, count = None, 0
        try:
            for row in file_rows(file, self._is_known, self._dropped):
                if unreadable:
                    self._refuse(unreadable)
                unreadable = row if row.problem else None
                if not unreadable:
                    count += 1
                    yield from self._of_row(row, place)
        except DataError:
            if count or unreadable or not (is_last and place > 1):
                raise
            self._dropped[_UNFINISHED] += 1
        if unreadable and is_last and (count or place > 1):
            self._dropped[_UNFINISHED] += 1
        elif unreadable:
            self._refuse(unreadable)

    def _of_row(self, batch: Row, place: int) -> Iterator[Rollout]:
        names = tuple(batch.values)
        if (completion := self._report.columns.get("completion")) and completion not in names:
            self._refuse(Row(batch.where, {}, f"{completion!r} is missing"))
            return
        if names not in self._roles:
            self._roles[names] = self._layout(list(names), batch.where)
        roles, rewards = self._roles[names]
        for row in one_by_one(batch, roles["completion"]):
            try:
                if row.problem:
                    raise DataError(row.problem)
                rollout = self._rollout(row, roles, rewards, place)
            except DataError as error:
                self._refuse(Row(row.where, {}, str(error)))
            else:
                yield rollout

    def _layout(self, names: list[str], where: str) -> tuple[dict[str, str], list[str]]:
        roles, first = find_roles(names, self._given, where), self._report.columns
        if "step" in first and "step" not in roles:
            roles["step"] = first["step"]
        self._report.columns = roles | first
        if self._reward_columns is None:
            return roles, [name for name in names if name not in roles.values() and may_be_reward(name)]
        return roles, self._rewards_named(names, where)

    def _rewards_named(self, names: list[str], where: str) -> list[str]:
        """The first row must have each. A later one may lack a reward that does not apply to it."""
        present = {plain_name(name) for name in names}
        wanted = [name for name in self._reward_columns or () if not self._roles or plain_name(name) in present]
        return [column_named(name, names, where) for name in wanted]

    def _refuse(self, row: Row) -> None:
        if not self._skip_bad_rows:
            raise broken_row(row.where, row.problem)
        self._dropped["bad rows"] += 1

    def _rollout(self, row: Row, roles: dict[str, str], rewards: list[str], place: int) -> Rollout:
        cells = {role: row.values.get(name) for role, name in roles.items()}
        step = as_number(cells.get("step", place))
        if step is None or step != int(step) or abs(step) > 2**53:
            raise DataError(f"{roles['step']!r} must be a whole number, not {cells['step']!r}")
        prompt, completion = self._texts(cells, roles)
        completion, had_feedback = without_feedback(completion, self._feedback)
        self._seen["feedback"] += had_feedback
        answer, reasoning = spaced_text(prompt, completion)
        # With no prompt, nothing says that two answers are to the same one.
        group = cells["group"] if not is_blank(cells.get("group")) else prompt if "prompt" in roles else row.where
        rollout = {"step": int(step), "prompt": fingerprint(group), "asked": asked_in(prompt)}
        rollout |= {"answer": answer.strip() if had_feedback else answer, "reasoning": reasoning}
        rollout |= {role: self._score(cells[role], roles[role]) for role in ("reward", "advantage") if role in roles}
        for name in rewards:
            value = row.values[name]
            for part, cell in value.items() if isinstance(value, dict) else [(name, value)]:
                try:
                    rollout[REWARDS + part] = self._score(cell, part)
                except DataError:
                    if self._reward_columns:
                        raise
                    self._not_numbers.setdefault(part, row.where)
        return rollout

    def _texts(self, cells: dict[str, Any], roles: dict[str, str]) -> tuple[Text, Text]:
        # A policy may end its answer at once, and a table then has nothing in the cell.
        prompt, completion = (
            "" if is_blank(cells.get(role)) else read(cells[role], roles[role])
            for role, read in (("prompt", as_text), ("completion", as_answer))
        )
        if "prompt" in roles or plain_name(roles["completion"]) != "text" or not isinstance(completion, str):
            return prompt, completion
        parts = split_exchange(completion)
        self._seen["joined"] += parts is None
        return parts or ("", completion)

    def _score(self, cell: Any, column: str) -> float:
        """A reward that overflowed or failed may have logged an infinity."""
        is_infinite = str(cell).strip().casefold().lstrip("-") in ("inf", "infinity")
        return math.nan if is_infinite or (score := self._numbers.read(cell, column)) is None else score

    def _with_rewards_only(self, table: pd.DataFrame) -> pd.DataFrame:
        scores = [name for name in table if name.startswith(REWARDS) or name in ("reward", "advantage")]
        empty = [name for name in scores if table[name].isna().all()]
        mixed = {name: where for name, where in self._not_numbers.items() if REWARDS + name in {*scores} - {*empty}}
        self._report.notes += [
            f"{name!r} was not taken for a reward, as it is not a number in {where}." for name, where in mixed.items()
        ]
        return table.drop(columns=[*empty, *(REWARDS + name for name in mixed)])

    def _note_what_was_seen(self, files: int) -> None:
        notes = self._report.notes
        if "step" not in self._report.columns:
            counted = "files" if files > 1 else "prompts"
            notes.append(f"No column is known to hold the step, so steps count {counted}. See `--columns step=NAME`.")
        if count := self._seen["feedback"]:
            notes.append(f"An environment's or a user's turns were taken out of {count:,} completions.")
        if count := self._seen["joined"]:
            notes.append(f"In {count:,} texts nothing marks where the answer starts, so any prompt counts as answer.")
