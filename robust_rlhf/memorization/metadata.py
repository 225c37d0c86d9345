"""The columns that say who wrote an answer, who judged it, and how sure they were."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from robust_rlhf.columns import find_column, generator_stems, sided_columns
from robust_rlhf.data.strengths import strength_name
from robust_rlhf.errors import DataError


@dataclass(frozen=True)
class Roles:
    """`generator` is the stem of two columns (`model` for `model_a` and `model_b`), and `human_margin` may be one."""

    generator: str | None = None
    annotator: str | None = None
    human_margin: str | None = None

    @classmethod
    def find(
        cls,
        columns: Sequence[str],
        generator: str | None = None,
        annotator: str | None = None,
        human_margin: str | None = None,
    ) -> "Roles":
        """The columns that are named, and for the other roles those with a usual name."""
        stems = sided_columns(columns)
        if generator and generator not in stems:
            raise DataError(
                f"The generator needs two columns, such as {generator}_a and {generator}_b, among {columns}."
            )
        single = (annotator, None if human_margin in stems else human_margin)
        if missing := [name for name in single if name and name not in columns]:
            raise DataError(f"There is no column {missing[0]!r}. The columns are: {columns}.")
        return cls(
            generator or next(iter(generator_stems(columns)), None),
            annotator or find_column(columns, "annotator"),
            human_margin or strength_name(columns),
        )

    def generators(self, pairs: Dataset) -> np.ndarray:
        """The generator of the chosen and of the rejected answer, shape [pairs, 2]. Unknown is the empty string."""
        return np.column_stack(
            [labels(pairs, name) for name in sided_columns(pairs.column_names)[self.generator or ""]]
        )


def labels(pairs: Dataset, column: str) -> np.ndarray:
    return np.array(["" if value is None else str(value) for value in pairs[column][:]], dtype=object)
