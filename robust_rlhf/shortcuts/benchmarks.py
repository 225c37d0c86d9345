"""A reward's figures on a public benchmark, and how a repair changed them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf.columns import plain_name
from robust_rlhf.conversation import Style, exchange, style_of
from robust_rlhf.data.benchmarks import load_benchmark
from robust_rlhf.data.list_layouts import is_answer_list
from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.errors import DataError
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.benchmark_rules import OVERALL, RULES
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import Estimate, bootstrap, mean, share, with_difference_interval

ALL_PAIRS = "all pairs"


@dataclass(frozen=True)
class BenchmarkResult:
    """`figures` start with the headline. `changes` are their paired differences from the reward before a repair.

    `name` is None for pairs that are no known benchmark, whose figures are plain accuracies.
    """

    name: str | None
    figures: dict[str, Estimate]
    changes: dict[str, Estimate] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Benchmark:
    """Pairs to report on, and the rule that scores them. `column` names their categories."""

    def __init__(self, source: Dataset | str | Path, column: str | None = None) -> None:
        pairs = source if isinstance(source, Dataset) and _are_pairs(source) else load_benchmark(source)
        self._rows = decided_rows(pairs, "score")
        self._table = pd.DataFrame(self._rows)
        wanted = [plain_name(column)] if column else ["subset", "category"]
        self._category = next((name for name in self._table if plain_name(name) in wanted), None)
        if column and not self._category:
            raise DataError(f"The benchmark has no column {column!r}. Its columns are {pairs.column_names}.")
        self.name = next((name for name, rule in RULES.items() if rule.subsets_of(self._table) is not None), None)
        self._groups = conversation_numbers(pair_texts(row)[0] for row in self._rows)
        # A copy that its rule cannot score should fail before any reward is paid for.
        self.result(np.zeros(len(self._table)))

    @classmethod
    def of(cls, source: "BenchmarkSource", column: str | None = None) -> "Benchmark":
        return source if isinstance(source, Benchmark) else cls(source, column)

    def scored_by(self, reward: Reward) -> PairStates:
        """The known benchmarks hold a bare question and answer, which their own code puts through the chat template."""
        style = reward.conversation_style if self.name else None
        return PairStates(reward, [_written(row, style) for row in self._rows] if style else self._rows)

    def margins(self, reward: Reward) -> np.ndarray:
        return self.scored_by(reward).margins(reward)

    def categories(self, margins: np.ndarray) -> dict[str, Estimate]:
        """Plain accuracy, in which equal scores count half."""
        return self._by_category(wins(margins), share)

    def result(self, margins: np.ndarray, before: np.ndarray | None = None) -> BenchmarkResult:
        """`before` are the margins of the reward that was repaired."""
        if self.name is None:
            changes = {} if before is None else self._by_category(wins(margins) - wins(before), mean)
            accuracies = self.categories(margins)
            return BenchmarkResult(None, {ALL_PAIRS: accuracies[ALL_PAIRS]} | accuracies, changes)
        credit = self._credit(margins)
        changes = {} if before is None else self._figures(credit - self._credit(before), is_change=True)
        return BenchmarkResult(self.name, self._figures(credit), changes, self._notes(margins))

    def _by_category(self, values: np.ndarray, of: Callable[[np.ndarray, np.ndarray], Estimate]) -> dict[str, Estimate]:
        labels = np.array(list(map(str, self._table[self._category])) if self._category else [])
        found = {str(name): of(values[labels == name], self._groups[labels == name]) for name in np.unique(labels)}
        return found | {ALL_PAIRS: of(values, self._groups)}

    def _credit(self, margins: np.ndarray) -> pd.DataFrame:
        rule = RULES[str(self.name)]
        pairs = self._table.assign(subset=rule.subsets_of(self._table), margin=margins)
        return rule.credit(pairs).set_index("subset").astype(float)

    def _figures(self, credit: pd.DataFrame, is_change: bool = False) -> dict[str, Estimate]:
        """Each figure is a weighted mean over prompts, so one bootstrap gives all the intervals."""
        rule, subsets = RULES[str(self.name)], credit.index.to_series()
        sizes, weights = subsets.value_counts(), {}
        for name, section in rule.sections.items():
            each = subsets.map({s: (section[s] or sizes[s]) / sizes[s] for s in section if s in sizes}).fillna(0)
            if each.any():
                weights[name] = each.to_numpy(float) / (1 if rule.pooled else each.sum())

        def figure(column: str, sections: Iterable[str]) -> Estimate:
            weight = sum((weights[name] for name in sections if name in weights), np.zeros(len(credit)))
            values = np.where(weight > 0, credit[column], np.nan)
            if not is_change:
                return share(values, weights=weight)
            return with_difference_interval(bootstrap(np.divide, [weight * values, weight]), values, weight, None)

        figures = {OVERALL: figure("credit", weights)} | {name: figure("credit", [name]) for name in rule.sections}
        figures |= {name: figure("credit", sections) for name, sections in rule.summaries}
        return figures | {name: figure(name, weights) for name in credit if name != "credit"}

    def _notes(self, margins: np.ndarray) -> list[str]:
        rule, notes = RULES[str(self.name)], []
        prompts = len(self._table.drop_duplicates([rule.column, "list_id"]) if "list_id" in rule.needs else self._table)
        if prompts not in rule.sizes:
            notes.append(
                f"This copy of {self.name} has {prompts:,} prompts, and the published one has "
                f"{' or '.join(f'{size:,}' for size in rule.sizes)}, so its figures cannot be compared with others'."
            )
        if missing := int(np.isnan(margins).sum()):
            notes.append(f"{missing:,} of the benchmark's pairs got no score, and count as wrong.")
        return notes


BenchmarkSource: TypeAlias = Benchmark | Dataset | str | Path


def _written(row: Mapping[str, Any], style: Style) -> Mapping[str, Any]:
    prompt, *answers = pair_texts(row)
    if style_of(prompt) != "plain":
        return row
    (written, chosen), (_, rejected) = (exchange(prompt, str(answer), style) for answer in answers)
    return {**row, "prompt": written, "chosen": chosen, "rejected": rejected}


def _are_pairs(data: Dataset) -> bool:
    """Whether a Dataset holds pairs already, and not a benchmark's own rows."""
    return {"chosen", "rejected"} <= set(data.column_names) and not (len(data) and is_answer_list(data[0]["chosen"]))
