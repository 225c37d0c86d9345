"""Chooses how a source's rows become pairs: as two answers with a verdict, or as a list of answers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset

from robust_rlhf.columns import plain_name
from robust_rlhf.data.cells import as_number, is_blank
from robust_rlhf.data.converter import PairConverter
from robust_rlhf.data.doubts import PairDoubts
from robust_rlhf.data.hints import columns_hint
from robust_rlhf.data.known_datasets import KnownDataset, find_known, known_meanings
from robust_rlhf.data.layouts import LIST_ROLES, PROMPT_ROLES, Layout, find_layout, ranked_columns
from robust_rlhf.data.list_layouts import find_list_layout
from robust_rlhf.data.list_reader import ListReader, Rows
from robust_rlhf.data.nested import inner_fields, nested_paths, with_fields
from robust_rlhf.data.pairing import ReadOptions, matches
from robust_rlhf.data.rows import Row
from robust_rlhf.data.verdicts import Comparison, VerdictReader
from robust_rlhf.errors import DataError

Values = Mapping[str, Any]


class VerdictPairs:
    """Reads the rows of a `Layout`, each of which has a verdict for every two of its answers."""

    def __init__(self, layout: Layout, names: Sequence[str], rows: Rows, options: ReadOptions) -> None:
        self.layout, self._pairing = layout, options.pairing
        self._verdicts = VerdictReader(layout, rows() if layout.verdicts else (), options.verdicts)
        self._converter = PairConverter(layout, list(names))
        self.kept, self.has_ids = self._converter.kept, "pair_id" in self._converter.own
        self.doubts = PairDoubts(options.columns, layout, self.kept)
        # Pairs that the loader gave before were asked about then.
        self._is_settled = {"pair_id", "tie"} <= set(names)
        self.left_out: Counter[str] = Counter()

    def groups(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        return ([row] for row in rows)

    def pairs(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        (row,) = rows
        made = [self._converter.convert(row, comparison) for comparison in self._paired(self._verdicts.read(row))]
        if not self._is_settled:
            self.doubts.see_pair(row, made[0])
        return made

    def finish(self, pairs: Dataset) -> Dataset:
        return pairs

    def _paired(self, comparisons: list[Comparison]) -> list[Comparison]:
        """The best answer is the one with the most wins, less its losses."""
        if self._pairing == "all" or len(comparisons) == 1:
            return comparisons
        answers, wins = self.layout.answers, Counter[str]()
        for one in comparisons:
            sign = (one.lead > 0) - (one.lead < 0)
            wins.update({one.first: sign, one.second: -sign})
        kept = [(answers[i], answers[j]) for i, j in matches([wins[name] for name in answers], self._pairing)]
        unused = set(answers).difference(*kept)
        self.left_out[f"answers that {self._pairing} does not use"] += len(unused)
        return [one for one in comparisons if (one.first, one.second) in kept]


@dataclass(frozen=True)
class Reading:
    """How one source is read.

    Attributes:
        prepared: gives a row as `reader` takes it.
        name: that of the known dataset, if it is one.
        strength: a column that says how strong each preference is.
    """

    reader: VerdictPairs | ListReader
    prepared: Callable[[Values], dict[str, Any]]
    name: str | None
    strength: str | None

    @property
    def roles(self) -> dict[str, list[str]]:
        return self.reader.layout.roles | ({"strength": [self.strength]} if self.strength else {})

    def pairs(self, rows: Sequence[Values]) -> list[dict[str, Any]]:
        """Of one prompt's prepared rows."""
        if not self.strength:
            return self.reader.pairs(rows)
        cell = rows[0].get(self.strength)
        if (size := as_number(cell)) is None and not is_blank(cell):
            raise DataError(f"the strength in {self.strength!r} must be a plain number, and is {cell!r}")
        return [pair | {"human_margin": size and abs(size)} for pair in self.reader.pairs(rows)]


def open_reading(sample: Values, rows: Rows, options: ReadOptions) -> Reading:
    """`sample` has each column's first value, and `rows` gives all the rows, as often as it is called."""
    # An empty `verdict` only answers a doubt.
    columns = {role: name for role, name in options.columns.items() if name or role != "verdict"}
    name, known = _known_reading(sample, columns)
    roles = {**known.columns, **columns}
    if columns.keys() & {"scores", "ranks", "order", "verdict"}:
        roles = {role: n for role, n in roles.items() if role in columns or role not in ("scores", "verdict")}
    # The paths to a list's answers and labels give lists, and the list's reader follows them itself.
    paths = nested_paths(sample, (path for role, path in roles.items() if role not in LIST_ROLES or role == "group"))

    def prepared(row: Values) -> dict[str, Any]:
        values = with_fields(row, paths)
        return values | {"prompt": known.turns(values["prompt"])} if known.turn_marker and "prompt" in row else values

    def prepared_rows() -> Iterator[Values]:
        return map(prepared, rows())

    whole = prepared(sample)
    for path in (path for path in paths if path in columns.values()):
        if all(row[path] is None for row in prepared_rows()):
            raise DataError(f"No row has the field {path!r}. The fields are: {list(dict(inner_fields(sample)))[:60]}.")
    named = {plain_name(column): column for column in whole}
    strength = named.get(plain_name(roles.pop("strength", "")))
    if "strength" in columns and not strength:
        raise DataError(f"There is no column {columns['strength']!r} for strength. The columns are: {list(sample)}.")
    if listed := find_list_layout(whole, roles, options.as_chat, known.best_first):
        meanings = {**known_meanings(sample, listed.answers, listed.labels), **options.verdicts}
        given = columns if name is None else {**columns, "answers": "+".join(listed.answers)}
        options = replace(options, columns=given, verdicts=meanings)
        return Reading(ListReader(listed, list(whole), prepared_rows, options), prepared, name, strength)
    layout = find_layout(whole, roles, options.as_chat)
    layout = replace(layout, meanings=known_meanings(sample, layout.answers, layout.verdicts))
    return Reading(VerdictPairs(layout, list(whole), prepared_rows, options), prepared, name, strength)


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
