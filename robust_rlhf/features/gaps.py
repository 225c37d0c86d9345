"""How the two sides of a pair differ: surface features and metadata, as chosen minus rejected."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import BUILT_IN, FeatureFunction, FeatureSet, measure
from robust_rlhf.text.columns import sided_columns
from robust_rlhf.text.conversation import Text

MAX_LEVELS = 12

Rows = Sequence[Mapping[str, Any]]
PairTexts = Sequence[tuple[Text, Text, Text]]


@dataclass(frozen=True)
class SidedColumn:
    """Metadata with a value for each side. A numeric one has no levels; another gives one gap for each level."""

    name: str
    chosen: str
    rejected: str
    levels: tuple[str, ...]

    def gaps(self, rows: Rows) -> dict[str, list[float]]:
        chosen, rejected = ([row[name] for row in rows] for name in (self.chosen, self.rejected))
        if not self.levels:
            return {self.name: np.nan_to_num(_numbers(chosen) - _numbers(rejected)).tolist()}
        sides = list(zip(chosen, rejected, strict=True))
        return {f"{self.name}={x}": [(str(a) == x) - (str(b) == x) for a, b in sides] for x in self.levels}


@dataclass(frozen=True)
class PairFeatures:
    """The features to watch. `slices` are columns with one value a pair, such as the annotator, which have no gap."""

    surface: tuple[str, ...]
    sided: tuple[SidedColumn, ...] = ()
    slices: tuple[tuple[str, str], ...] = ()
    features: FeatureSet = BUILT_IN

    @classmethod
    def resolve(
        cls, wanted: Sequence[str | FeatureFunction], rows: Rows, features: FeatureSet = BUILT_IN
    ) -> "PairFeatures":
        """A name is a surface feature, a column, or the stem of two columns (`model` for `model_a` and `model_b`).

        `model=gpt-4` is one level of such a stem.
        """
        columns = list(rows[0]) if rows else []
        stems = sided_columns(columns)
        surface, sided, slices = [], [], []
        features |= [item for item in wanted if callable(item)]
        for name in dict.fromkeys(item.__name__ if callable(item) else item for item in wanted):
            if name in features.names:
                surface.append(name)
            elif name and name in stems:
                values = [row[column] for row in rows for column in stems[name] if row[column] not in (None, "")]
                numeric = not any(np.isnan(_numbers(values)) & ~pd.isna(pd.Series(values)))
                sided.append(SidedColumn(name, *stems[name], levels=() if numeric else _common(values)))
            elif (stem := name.partition("=")[0]) in stems and name not in columns:
                sided.append(SidedColumn(stem, *stems[stem], levels=(name.partition("=")[2],)))
            elif name in columns:
                slices += [(name, level) for level in _common([row[name] for row in rows])]
            else:
                raise ConfigError(f"{name!r} is neither a feature ({features.names}) nor a column ({columns}).")
        return cls(tuple(surface), tuple(sided), tuple(slices), features)

    def gaps(self, rows: Rows, texts: PairTexts) -> pd.DataFrame:
        """One row a pair and one column a feature. `texts` holds each row's prompt, chosen and rejected."""
        table: dict[str, Any] = {}
        if self.surface:
            prompts, chosen, rejected = ([text[part] for text in texts] for part in range(3))
            gaps = np.subtract(*(measure(prompts, side, self.surface, self.features) for side in (chosen, rejected)))
            table.update(zip(self.surface, gaps.T, strict=True))
        for column in self.sided:
            table.update(column.gaps(rows))
        return pd.DataFrame(table, index=range(len(rows)), dtype=float)

    def memberships(self, rows: Rows) -> dict[str, np.ndarray]:
        return {f"{name}={level}": np.array([str(row[name]) == level for row in rows]) for name, level in self.slices}


def _numbers(values: Sequence[Any]) -> np.ndarray:
    """A table's cells are text. One that is no number gives NaN."""
    return pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(float)


def _common(values: Sequence[Any]) -> tuple[str, ...]:
    return tuple(level for level, _ in Counter(map(str, values)).most_common(MAX_LEVELS))
