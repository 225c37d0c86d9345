"""Preference pairs that a reward has scored once."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.scoring.encoding import naming_pairs
from robust_rlhf.scoring.reward import REFERENCE, Reward, columns_of
from robust_rlhf.scoring.texts import TextStates


class PairStates:
    """The pairs that are not ties. `texts` holds all the chosen answers, then all the rejected ones."""

    def __init__(self, reward: Reward, pairs: Iterable[Mapping[str, Any]]) -> None:
        self.rows = decided_rows(pairs, "score")
        triples = list(map(pair_texts, self.rows))
        prompts, chosen, rejected = ([triple[part] for triple in triples] for part in range(3))
        columns = columns_of(self.rows * 2) | {REFERENCE: chosen * 2}
        with naming_pairs(self.rows):
            self.texts = TextStates.of(reward, prompts * 2, chosen + rejected, columns)
        self.groups = conversation_numbers(prompts)

    def __len__(self) -> int:
        return len(self.rows)

    def margins(self, reward: Reward) -> np.ndarray:
        return self.difference(self.texts.rewards(reward))

    def gaps(self) -> pd.DataFrame:
        return pd.DataFrame(
            {name: self.difference(v) for name, v in self.texts.features(self.texts.feature_set.names).items()}
        )

    def difference(self, values: np.ndarray) -> np.ndarray:
        return values[: len(self)] - values[len(self) :]
