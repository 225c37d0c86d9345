"""Chooses how a source's rows become pairs: as two answers with a verdict, or as a list of answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from robust_rlhf.columns import plain_name
from robust_rlhf.data.converter import VerdictReader
from robust_rlhf.data.hints import columns_hint
from robust_rlhf.data.known_datasets import KnownDataset, find_known, known_meanings
from robust_rlhf.data.layouts import LIST_ROLES, PROMPT_ROLES, find_layout, ranked_columns
from robust_rlhf.data.list_layouts import find_list_layout
from robust_rlhf.data.list_reader import ListReader
from robust_rlhf.data.nested import inner_fields, nested_paths, with_fields
from robust_rlhf.data.pairing import PairReader, ReadOptions, Rows, Values
from robust_rlhf.data.rows import Row, broken_row
from robust_rlhf.errors import DataError


class Reading:
    """How one source is read. `sample` has each column's first value.

    Attributes:
        name: that of the known dataset, if it is one.
        roles: the columns that have a role, for the user to see.
    """

    reader: PairReader

    def __init__(self, sample: Values, rows: Rows, options: ReadOptions) -> None:
        # An empty `verdict` only answers a doubt.
        columns = {role: name for role, name in options.columns.items() if name or role != "verdict"}
        self.name, self._known = _known_reading(sample, columns)
        roles = {**self._known.columns, **columns}
        if columns.keys() & {"scores", "ranks", "order", "verdict"}:
            roles = {role: n for role, n in roles.items() if role in columns or role not in ("scores", "verdict")}
        # The paths to a list's answers and labels give lists, and the list's reader follows them itself.
        self._paths = nested_paths(
            sample, (n for role, n in roles.items() if role not in LIST_ROLES or role == "group")
        )
        whole, prepared = self._prepared(sample), lambda: map(self._prepared, rows())
        for path in self._paths:
            if path in columns.values() and all(row[path] is None for row in prepared()):
                fields = list(dict(inner_fields(sample)))[:60]
                raise DataError(f"No row has the field {path!r}. The fields are: {fields}.")
        self._strength = {plain_name(column): column for column in whole}.get(plain_name(roles.pop("strength", "")))
        if "strength" in columns and not self._strength:
            raise DataError(
                f"There is no column {columns['strength']!r} for strength. The columns are: {list(sample)}."
            )
        if listed := find_list_layout(whole, roles, options.as_chat, self._known.best_first):
            meanings = {**known_meanings(sample, listed.answers, listed.labels), **options.verdicts}
            given = columns if self.name is None else {**columns, "answers": "+".join(listed.answers)}
            self.reader = ListReader(listed, list(whole), prepared, replace(options, columns=given, verdicts=meanings))
        else:
            layout = find_layout(whole, roles, options.as_chat)
            layout = replace(layout, meanings=known_meanings(sample, layout.answers, layout.verdicts))
            self.reader = VerdictReader(layout, list(whole), prepared, options)
        self.roles = self.reader.layout.roles | ({"strength": [self._strength]} if self._strength else {})

    def pairs(self, rows: Iterable[Row], skip: Callable[[str], None]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each pair, after the place that it came from. `skip` is told of each broken row that is left out."""
        for group in self.reader.groups(Row(row.where, self._prepared(row.values), row.problem) for row in rows):
            where = group[0].where + (f" and {len(group) - 1} more rows of its prompt" if group[1:] else "")
            try:
                yield from [(where, pair) for pair in self._of_one_prompt(group)]
            except DataError as error:
                if not self.reader.options.skip_bad_rows:
                    raise broken_row(where, error) from error
                for row in group:
                    skip(f"{row.where}: {error}")

    def _of_one_prompt(self, rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
        if rows[0].problem:
            raise DataError(rows[0].problem)
        size = self.reader.numbers.read(rows[0].values.get(self._strength), self._strength) if self._strength else None
        for pair in self.reader.pairs([row.values for row in rows]):
            yield pair | {"human_margin": size and abs(size)} if self._strength else pair

    def _prepared(self, row: Values) -> dict[str, Any]:
        values = with_fields(row, self._paths)
        return values | {"prompt": self._known.turns(row["prompt"])} if "prompt" in row else values


def _known_reading(sample: Values, columns: Mapping[str, str]) -> tuple[str | None, KnownDataset]:
    """A known dataset's roles, less those that the user's own replace."""
    name, known = find_known(sample)
    own = columns.keys() - {*PROMPT_ROLES, "scores", "ranks", "order", "group", "strength"}
    if ranked_columns(sample, {}):
        return None, KnownDataset("")
    if known.labels and not own:
        hints = " or ".join(columns_hint(columns, verdict=label) for label in known.labels)
        raise DataError(f"These rows are {name}'s, which has {len(known.labels)} kinds of label. Choose with {hints}.")
    roles = {role: path for role, path in known.columns.items() if role in PROMPT_ROLES or not own}
    if "prompt" in columns:
        roles = {role: path for role, path in roles.items() if role not in PROMPT_ROLES}
    is_whole = not own and "prompt" not in columns
    return name, replace(known, columns=roles, turn_marker=known.turn_marker if is_whole else None)
