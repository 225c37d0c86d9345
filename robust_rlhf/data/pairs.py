"""`load_pairs`: preference data in any common layout, as a Dataset that TRL takes."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import Dataset

from robust_rlhf.columns import plain_name, sided_columns
from robust_rlhf.data.cells import as_number, as_truth, is_blank
from robust_rlhf.data.layouts import Layout, find_layout, is_known_column
from robust_rlhf.data.prompts import chat_texts, explicit_texts
from robust_rlhf.data.sources import Row, Source, read_rows
from robust_rlhf.data.verdicts import Comparison, VerdictReader
from robust_rlhf.errors import DataError

logger = logging.getLogger(__name__)

TEXT_COLUMNS = ("prompt", "chosen", "rejected")
_SHORTEST_PROMPT = 16
_NUMBERS = {"margin": 0.0, "pair_weight": 1.0}
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d{1,3})?")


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
    return pairs.select([row for row, tie in enumerate(pairs["tie"]) if not tie])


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
    columns = columns or {}
    mapped = {plain_name(name) for name in columns.values()}
    rows = list(read_rows(source, lambda name: is_known_column(name) or plain_name(name) in mapped, split, config))
    rows = [row for row in _with_one_spelling(rows) if row.problem or not all(map(is_blank, row.values.values()))]
    sample = {name: value for row in reversed(rows) for name, value in row.values.items()}
    if not sample:
        raise DataError(f"{rows[0].where}: {rows[0].problem}." if rows else f"{source} has no rows.")
    layout = find_layout(sample, columns, as_chat)
    reader = VerdictReader(layout, (row.values for row in rows), verdicts or {})
    converter = PairConverter(layout, list(sample))

    pairs: list[dict[str, Any]] = []
    places: list[str] = []
    skipped = []
    for row in rows:
        try:
            if row.problem:
                raise DataError(row.problem)
            made = [converter.convert(row.values, comparison) for comparison in reader.read(row.values)]
        except DataError as error:
            if not skip_bad_rows:
                raise DataError(f"{row.where}: {error}. Fix the row, or pass --skip_bad_rows.") from error
            skipped.append(f"{row.where}: {error}")
            continue
        pairs += made
        places += [row.where] * len(made)
    if not pairs:
        raise DataError(f"Every row is broken. The first: {skipped[0]}.")
    if skipped:
        logger.warning("Skipped %d broken rows of %d. The first: %s", len(skipped), len(rows), skipped[0])

    if layout.prompt is None and "chosen" not in columns:
        _require_shared_prompts(pairs, converter.kept)
    _identify(pairs, places)
    if as_chat or len({type(pair["prompt"]) for pair in pairs}) > 1:
        for pair in pairs:
            pair.update(zip(TEXT_COLUMNS, chat_texts(pair["prompt"], pair["chosen"], pair["rejected"]), strict=True))
    return _to_dataset(pairs), LoadReport(len(rows), len(pairs), sum(pair["tie"] for pair in pairs), skipped)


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


def _with_one_spelling(rows: list[Row]) -> list[Row]:
    """`Chosen` in one row or file and `chosen` in another are one column."""
    first: dict[str, str] = {}
    names = dict.fromkeys(name for row in rows for name in row.values)
    spelling = {name: first.setdefault(name.strip().casefold(), name) for name in names}
    if len(first) == len(spelling):
        return rows
    return [Row(row.where, {spelling[name]: value for name, value in row.values.items()}, row.problem) for row in rows]


def _require_shared_prompts(pairs: list[dict[str, Any]], others: list[str]) -> None:
    """Answers that share next to nothing, beside a column of text, most likely have their prompt in that column."""
    texts = [name for name in others if isinstance(pairs[0][name], str)]
    bare = sum(isinstance(pair["prompt"], str) and len(pair["prompt"]) < _SHORTEST_PROMPT for pair in pairs)
    if texts and bare > len(pairs) / 2:
        raise DataError(
            f"The two sides share almost no text, so the prompt may be in one of {texts}. Name it with --columns "
            "prompt=NAME. If there is no prompt, say so with --columns chosen=NAME rejected=NAME."
        )


def _identify(pairs: list[dict[str, Any]], places: list[str]) -> None:
    """Keep the user's `pair_id`, or number the pairs."""
    if all(is_blank(pair["pair_id"]) for pair in pairs):
        for number, pair in enumerate(pairs):
            pair["pair_id"] = number
        return
    counts = Counter(str(pair["pair_id"]) for pair in pairs)
    for pair, place in zip(pairs, places, strict=True):
        if is_blank(pair["pair_id"]) or counts[str(pair["pair_id"])] > 1:
            raise DataError(f"{place}: pair_id {pair['pair_id']!r} is missing or repeated. Fix or drop the column.")


def _to_dataset(pairs: list[dict[str, Any]]) -> Dataset:
    table = {name: [pair.get(name) for pair in pairs] for name in dict.fromkeys(n for pair in pairs for n in pair)}
    for name in table.keys() - set(TEXT_COLUMNS):
        table[name] = _typed(table[name])
    return Dataset.from_dict(table, on_mixed_types="use_json")


def _typed(values: list[Any]) -> list[Any]:
    """Give a column one type, the same whether its file stored numbers as numbers or as text."""
    filled = [value for value in values if not is_blank(value)]
    if all(isinstance(value, dict | list) for value in filled):
        return [None if is_blank(value) else value for value in values]
    if all(isinstance(value, str) and _PLAIN_NUMBER.fullmatch(value) for value in filled):
        return [
            None if is_blank(value) else int(value) if value.lstrip("-").isdigit() else float(value) for value in values
        ]
    values = [None if is_blank(value) else value for value in values]
    try:
        return pa.array(values).to_pylist()
    except (pa.ArrowException, OverflowError):
        return [None if value is None else str(value) for value in values]
