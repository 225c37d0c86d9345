"""`load_pairs`: preference data in any common layout, as a Dataset that TRL takes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from robust_rlhf.columns import plain_name
from robust_rlhf.data.cells import is_blank
from robust_rlhf.data.layouts import is_known_column, prompt_advice
from robust_rlhf.data.pair_table import TEXT_COLUMNS as TEXT_COLUMNS
from robust_rlhf.data.pair_table import PairTable
from robust_rlhf.data.pairing import Pairing, ReadOptions
from robust_rlhf.data.readers import Reading
from robust_rlhf.data.rows import Row, broken_row
from robust_rlhf.data.sources import RowSource, Source, left_out, origin
from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

_SHORTEST_PROMPT = 16


@dataclass(frozen=True)
class LoadReport:
    """What was read, and what became of the rows.

    Attributes:
        skipped: each broken row that was left out, and why.
        files, split: where the rows came from. A source without splits has None.
        columns: the columns that had a role, by role.
        ignored: the lines that were not data, such as a title, and the answers that are in no pair, counted by kind.
        notes: what the reading passed over, and how to change that.
        layout: the name of the known dataset that the rows were read as.
    """

    rows: int
    pairs: int
    ties: int
    skipped: list[str]
    files: list[str] = field(default_factory=list)
    split: str | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)
    ignored: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    layout: str | None = None

    def summary(self) -> str:
        roles = ", ".join(f"{role}={'+'.join(names)}" for role, names in self.columns.items())
        known = f", as in {self.layout}" if self.layout else ""
        return (
            f"Read {self.pairs:,} pairs from {self.rows:,} rows{origin(self.files, self.split)}: {self.ties:,} ties, "
            f"{len(self.skipped):,} rows skipped.{left_out(self.ignored)}"
        ) + (f" Columns{known}: {roles}." if roles else "")


def load_pairs(
    source: Source,
    *,
    split: str | None = None,
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
    verdicts: Mapping[Any, str] | None = None,
    ties: bool = False,
    as_chat: bool = False,
    skip_bad_rows: bool = False,
    pairing: Pairing = "all",
) -> Dataset:
    """Read preference pairs as `prompt`, `chosen`, `rejected`, `pair_id` and `tie`, with the other columns kept.

    Args:
        source: a file, a folder, a Hub name or a Dataset.
        split, config: which part of a folder, a JSON file, a Hub dataset or a DatasetDict. The default split
            is "train". In a folder it may also be a file's name, or a pattern such as "batch*".
        columns: role to column name, for layouts that are not recognised: {"prompt": "q", "first": "x", ...}.
            A nested field is named by its path: {"answers": "completions.text", "scores": "completions.score"}.
        verdicts: verdict value to "first", "second" or "tie", for values that are ambiguous.
        ties: keep tied pairs. Stock trainers would take a tie for a win, so by default they are counted and left out.
        as_chat: turn plain text into messages, so that the model's chat template applies.
        skip_bad_rows: count broken rows and leave them out, instead of stopping at the first.
        pairing: for a prompt with several answers, "all", "best_vs_worst" or "best_vs_rest". If prompts differ
            in their number of pairs, a `pair_weight` makes them all weigh the same.

    Examples:
        ```python
        pairs = load_pairs("pairs.jsonl")
        print(pairs[0]["chosen"])
        ```
    """
    options = ReadOptions(columns or {}, verdicts or {}, ties, as_chat, skip_bad_rows, pairing)
    pairs, report = read_pairs(source, split, config, **vars(options))
    if report.ties and not ties:
        logger.warning("Left out %d ties of %d pairs. Pass ties=True to keep them.", report.ties, report.pairs)
    return pairs


def decided(pairs: Dataset) -> Dataset:
    """The pairs that are not ties."""
    return pairs.select([row for row, tie in enumerate(pairs["tie"][:]) if not tie])


def decided_rows(pairs: Iterable[Mapping[str, Any]], purpose: str) -> list[Mapping[str, Any]]:
    if not (rows := [row for row in pairs if not row.get("tie")]):
        raise DataError(f"There are no pairs to {purpose}, other than ties.")
    return rows


def read_pairs(
    source: Source, split: str | None = None, config: str | None = None, **given: Any
) -> tuple[Dataset, LoadReport]:
    """`load_pairs` with ties kept by default, and with an account of the rows."""
    options = ReadOptions(**given)
    columns, skip_bad_rows = options.columns, options.skip_bad_rows
    mapped = {plain_name(part) for name in columns.values() for part in (name, *re.split("[.+]", name))}
    opened = RowSource(source, lambda name: is_known_column(name) or plain_name(name) in mapped, split, config)

    counts: Counter[str] = Counter()

    def read() -> Iterator[Row]:
        counts["rows"] = 0
        for row in _with_one_spelling(opened):
            if row.problem and not skip_bad_rows:
                raise broken_row(row.where, row.problem)
            if row.problem or not all(map(is_blank, row.values.values())):
                counts["rows"] += 1
                yield row
            else:
                opened.ignored["empty rows"] += 1

    # The source is read a row at a time: for its columns, then for its verdicts if it has any, then for its pairs.
    sample = first_values(read(), source)
    reading = Reading(sample, lambda: (row.values for row in read() if not row.problem), options)
    reader, table = reading.reader, PairTable(options.as_chat)
    first: dict[str, Any] = {}
    skipped: list[str] = []
    for where, pair in reading.pairs(read(), skipped.append):
        table.add(pair, where)
        first = first or pair
        counts["ties"] += pair["tie"]
        counts["bare"] += isinstance(pair["prompt"], str) and len(pair["prompt"]) < _SHORTEST_PROMPT
    if not first and +reader.left_out:
        raise DataError(f"These rows are unpaired: no prompt has two answers to compare.{left_out(+reader.left_out)}")
    if not first:
        raise DataError(f"Every row is broken. The first: {skipped[0]}.")
    if skipped:
        logger.warning("Skipped %d broken rows of %d. The first: %s", len(skipped), counts["rows"], skipped[0])
    # Answers that share next to nothing, beside a column of text, most likely have their prompt in that column.
    is_bare = reader.layout.prompt is None and counts["bare"] > table.size / 2
    texts = [name for name in reader.kept if isinstance(first.get(name), str)]
    if is_bare and texts and not columns.keys() & {"chosen", "prompt"}:
        advice = prompt_advice(columns, texts)
        raise DataError(f"The two sides share almost no text, so the prompt may be in one of {texts}. {advice}")
    reader.doubts.settle()
    pairs = reader.finish(table.dataset())
    report = LoadReport(
        rows=counts["rows"],
        pairs=table.size,
        ties=counts["ties"],
        skipped=skipped,
        files=opened.files,
        split=opened.split,
        columns=reading.roles,
        ignored=dict(opened.ignored + reader.left_out),
        notes=opened.notes,
        layout=reading.name,
    )
    logger.log(logging.WARNING if report.ignored else logging.INFO, "%s", report.summary())
    for note in report.notes:
        logger.warning("%s", note)
    return pairs if options.ties or not report.ties else decided(pairs), report


def first_values(rows: Iterator[Row], source: object) -> dict[str, Any]:
    """Each column's first value. An empty list shows nothing of what its column holds, so a later one counts."""
    if (opening := next(rows, None)) is None:
        raise DataError(f"{source} has no rows.")
    sample = opening.values
    for row in rows:
        if not row.values.keys() <= sample.keys():
            sample = sample | row.values | sample
        if [] in sample.values():
            sample = sample | {name: cell for name, cell in row.values.items() if sample[name] == [] and cell}
    if not sample:
        raise DataError(f"{opening.where}: {opening.problem}.")
    return sample


def _with_one_spelling(rows: Iterable[Row]) -> Iterator[Row]:
    """`Chosen` in one row or file and `chosen` in another are one column."""
    first: dict[str, str] = {}
    for row in rows:
        values = {first.setdefault(name.strip().casefold(), name): value for name, value in row.values.items()}
        yield Row(row.where, values, row.problem) if len(values) == len(row.values) else row
