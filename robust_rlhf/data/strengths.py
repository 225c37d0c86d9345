"""How strongly each pair's winner was preferred, where the data says so."""

from collections.abc import Iterable, Mapping
from typing import Any

from robust_rlhf.columns import find_column, plain_name, sided_columns, words
from robust_rlhf.data.cells import as_number


def strength_name(columns: Iterable[str]) -> str | None:
    """`human_margin`, or else the stem of two columns such as `score_chosen` and `score_rejected`."""
    named = {plain_name(name): name for name in columns}
    stems = [stem for stem, (first, _) in sided_columns(named.values()).items() if "chosen" in words(first)]
    return named.get("human_margin") or find_column(stems, "score")


def strengths(rows: Iterable[Mapping[str, Any]], name: str) -> list[float | None]:
    """The size of the column `name`, or the chosen answer's lead in the two columns that have it as their stem.

    A chosen answer with the lower score has a lead of 0.
    """
    found: list[float | None] = []
    sides = None
    for row in rows:
        if name in row:
            found.append(None if (value := as_number(row[name])) is None else abs(value))
            continue
        sides = sides or sided_columns(row)[name]
        chosen, rejected = (as_number(row[side]) for side in sides)
        found.append(None if chosen is None or rejected is None else max(0.0, chosen - rejected))
    return found
