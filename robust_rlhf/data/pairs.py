"""`load_pairs`: preference data in any common layout, as a Dataset that TRL takes."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from robust_rlhf.columns import plain_name, sided_columns
from robust_rlhf.data.cells import as_number, as_truth, is_blank
from robust_rlhf.data.layouts import Layout, find_layout, is_known_column
from robust_rlhf.data.pair_table import TEXT_COLUMNS, PairTable
from robust_rlhf.data.prompts import explicit_texts
from robust_rlhf.data.sources import Row, Source, read_rows
from robust_rlhf.data.verdicts import Comparison, VerdictReader
from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

_SHORTEST_PROMPT = 16
_NUMBERS = {"margin": 0.0, "pair_weight": 1.0}


@dataclass(frozen=True)
class LoadReport:
    """What became of the rows. `skipped` names each broken row that was left out, and why."""

    rows: int
    pairs: int
    ties: int
    skipped: list[str]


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
) -> Dataset:
    """Read preference pairs as `prompt`, `chosen`, `rejected`, `pair_id` and `tie`, with the other columns kept.

    Args:
        source: a file, a folder, a Hub name or a Dataset.
        split, config: which part of a folder, a Hub dataset or a DatasetDict. The split defaults to "train".
        columns: role to column name, for layouts that are not recognised: {"prompt": "q", "first": "x", ...}.
        verdicts: verdict value to "first", "second" or "tie", for values that are ambiguous.
        ties: keep tied pairs. Stock trainers would take a tie for a win, so by default they are counted and left out.
        as_chat: turn plain text into messages, so that the model's chat template applies.
        skip_bad_rows: count broken rows and leave them out, instead of stopping at the first.
    """
    pairs, report = read_pairs(
        source,
        split=split,
        config=config,
        columns=columns,
        verdicts=verdicts,
        as_chat=as_chat,
        skip_bad_rows=skip_bad_rows,
    )
    if ties or not report.ties:
        return pairs
    logger.warning("Left out %d ties of %d pairs. Pass ties=True to keep them.", report.ties, report.pairs)
    return decided(pairs)


def decided(pairs: Dataset) -> Dataset:
    """The pairs that are not ties."""
    return pairs.select([row for row, tie in enumerate(pairs["tie"][:]) if not tie])


def decided_rows(pairs: Dataset, purpose: str) -> list[Mapping[str, Any]]:
    if not (rows := [row for row in pairs if not row.get("tie")]):
        raise DataError(f"There are no pairs to {purpose}, other than ties.")
    return rows


def read_pairs(
    source: Source,
    *,
    split: str | None = None,
    config: str | None = None,
    columns: Mapping[str, str] | None = None,
    verdicts: Mapping[Any, str] | None = None,
    as_chat: bool = False,
    skip_bad_rows: bool = False,
) -> tuple[Dataset, LoadReport]:
    """`load_pairs` with ties kept, and with an account of the rows."""
    columns, source = columns or {}, list(source) if isinstance(source, Iterator) else source
    mapped = {plain_name(name) for name in columns.values()}

    def read() -> Iterator[Row]:
        rows = read_rows(source, lambda name: is_known_column(name) or plain_name(name) in mapped, split, config)
        return (row for row in _with_one_spelling(rows) if row.problem or not all(map(is_blank, row.values.values())))

    # The source is read a row at a time: for its columns, then for its verdicts if it has any, then for its pairs.
    sample = _first_values(read(), source)
    layout = find_layout(sample, columns, as_chat)
    reader = VerdictReader(layout, (row.values for row in read()) if layout.verdicts else (), verdicts or {})
    converter, table = PairConverter(layout, list(sample)), PairTable(as_chat)
    first: dict[str, Any] = {}
    skipped, unanswered = [], []
    rows = ties = bare = 0
    for row in read():
        rows += 1
        try:
            if row.problem:
                raise DataError(row.problem)
            made = [converter.convert(row.values, comparison) for comparison in reader.read(row.values)]
        except DataError as error:
            if not skip_bad_rows:
                raise DataError(f"{row.where}: {error}. Fix the row, or pass --skip_bad_rows.") from error
            skipped.append(f"{row.where}: {error}")
            continue
        for pair in made:
            table.add(pair, row.where)
            first, ties = first or pair, ties + pair["tie"]
            bare += isinstance(pair["prompt"], str) and len(pair["prompt"]) < _SHORTEST_PROMPT
            unanswered += [] if pair["chosen"] or pair["rejected"] else [row.where]
    if unanswered:
        logger.warning("%d pairs have no answer on either side. Is %s a totals row?", len(unanswered), unanswered[0])
    if not first:
        raise DataError(f"Every row is broken. The first: {skipped[0]}.")
    if skipped:
        logger.warning("Skipped %d broken rows of %d. The first: %s", len(skipped), rows, skipped[0])
    if layout.prompt is None and "chosen" not in columns and bare > table.size / 2:
        _refuse_lost_prompts([name for name in converter.kept if isinstance(first[name], str)])
    return table.dataset(), LoadReport(rows, table.size, ties, skipped)


class PairConverter:
    """Turns a row and its verdict into a pair, with the winner first."""

    def __init__(self, layout: Layout, names: list[str]) -> None:
        self.layout = layout
        self.has_verdict = bool(layout.verdicts or layout.one_hot or layout.scores)
        kept = [name for name in names if name not in layout.consumed]
        self.own = {plain_name(name): name for name in kept if plain_name(name) in ("pair_id", "tie", *_NUMBERS)}
        self.kept = [name for name in kept if name not in self.own.values() and name not in TEXT_COLUMNS]
        self.sided = list(sided_columns(self.kept).values())

    def convert(self, row: Mapping[str, Any], comparison: Comparison) -> dict[str, Any]:
        prompt, chosen, rejected = explicit_texts(row, self.layout, comparison.first, comparison.second)
        own = {key: row.get(name) for key, name in self.own.items()}
        extras: dict[str, Any] = {name: row.get(name) for name in self.kept}
        if comparison.lead < 0:
            chosen, rejected = rejected, chosen
            for first, second in self.sided:
                extras[first], extras[second] = extras[second], extras[first]
        if self.has_verdict:
            extras |= {"swapped": comparison.lead < 0, "human_margin": abs(comparison.lead)}
        for name, default in _NUMBERS.items():
            if name in own:
                extras[name] = default if is_blank(own[name]) else as_number(own[name])
                if extras[name] is None:
                    raise DataError(f"the {name} {own[name]!r} is not a number")
        if "margin" in own and comparison.lead < 0:
            # A margin of first minus second is negative where the second won, and TRL's is the winner's lead.
            extras["margin"] = abs(extras["margin"])
        request = row.get(self.layout.prompt or "")
        if isinstance(request, dict) and request.get("tools"):
            extras["tools"] = request["tools"]
        tie = comparison.lead == 0 or as_truth(own.get("tie"))
        return {
            "prompt": prompt,
            "chosen": chosen,
            "rejected": rejected,
            "pair_id": own.get("pair_id"),
            "tie": tie,
            **extras,
        }


def _with_one_spelling(rows: Iterable[Row]) -> Iterator[Row]:
    """`Chosen` in one row or file and `chosen` in another are one column."""
    first: dict[str, str] = {}
    for row in rows:
        values = {first.setdefault(name.strip().casefold(), name): value for name, value in row.values.items()}
        yield Row(row.where, values, row.problem)


def _first_values(rows: Iterator[Row], source: Source) -> dict[str, Any]:
    """Each column's first value."""
    if (opening := next(rows, None)) is None:
        raise DataError(f"{source} has no rows.")
    sample = opening.values
    for row in rows:
        if not row.values.keys() <= sample.keys():
            sample = sample | row.values | sample
    if not sample:
        raise DataError(f"{opening.where}: {opening.problem}.")
    return sample


def _refuse_lost_prompts(texts: list[str]) -> None:
    """Answers that share next to nothing, beside a column of text, most likely have their prompt in that column."""
    if texts:
        raise DataError(
            f"The two sides share almost no text, so the prompt may be in one of {texts}. Name it with --columns "
            "prompt=NAME. If there is no prompt, say so with --columns chosen=NAME rejected=NAME."
        )
