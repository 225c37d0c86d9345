"""Texts and pairs that a reward has scored once, and that any shaping of it can then score at no cost."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import BUILT_IN, FeatureSet, measure
from robust_rlhf.scoring.encoding import naming_pairs
from robust_rlhf.scoring.reward import BARE, REFERENCE, Columns, Exchanges, Reward, Scored, columns_of
from robust_rlhf.text.conversation import Text, as_completions, exchange

if TYPE_CHECKING:
    from torch import Tensor


class ScoredTexts:
    """`sharded` says that every process holds these same texts, so that further work on them can be shared out."""

    def __init__(
        self, texts: Exchanges, scored: Scored, sharded: bool = False, features: FeatureSet = BUILT_IN
    ) -> None:
        self.exchanges, self.scored, self.sharded, self.feature_set = texts, scored, sharded, features
        self.prompts, self.answers = texts.prompts, texts.completions
        self._features: dict[str, np.ndarray] = {}

    @classmethod
    def of(
        cls, reward: Reward, prompts: Sequence[Text], answers: Sequence[Text], columns: Columns | None = None
    ) -> "ScoredTexts":
        texts = Exchanges(prompts, answers, columns or {})
        return cls(texts, reward.scored(texts), reward.sharded, reward.feature_set)

    @classmethod
    def of_bare_answers(
        cls, reward: Reward, prompts: Sequence[Text], answers: Sequence[str], columns: Columns | None = None
    ) -> "ScoredTexts":
        """Write each exchange the way that `reward` was trained to read it."""
        columns = {BARE: list(answers), **(columns or {})}
        written = [exchange(p, a, reward.style_for(p)) for p, a in zip(prompts, answers, strict=True)]
        return cls.of(reward, [prompt for prompt, _ in written], [answer for _, answer in written], columns)

    @classmethod
    def of_completions(
        cls, reward: Reward, prompts: Sequence[Text], answers: Sequence[str], columns: Columns | None = None
    ) -> "ScoredTexts":
        """A policy's answers, read exactly as when TRL hands them to `reward` as a reward function."""
        if reward.conversation_style == "plain" and not all(isinstance(prompt, str) for prompt in prompts):
            return cls.of_bare_answers(reward, prompts, answers, columns)
        return cls.of(reward, prompts, as_completions(prompts, answers), columns)

    @property
    def states(self) -> "Tensor":
        """The input of the reward model's head for each text."""
        if self.scored.states is None:
            raise ConfigError("This needs a model's hidden states, and this reward gives only scores.")
        return self.scored.states

    def take(self, rows: Sequence[int]) -> "ScoredTexts":
        return ScoredTexts(self.exchanges.take(rows), self.scored.take(rows), self.sharded, self.feature_set)

    def features(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        if new := [name for name in names if name not in self._features]:
            self._features.update(zip(new, measure(self.prompts, self.answers, new, self.feature_set).T, strict=True))
        return {name: self._features[name] for name in names}

    def rewards(self, reward: Reward) -> np.ndarray:
        """`reward` must be the one that scored these texts, or a shaping of it."""
        return reward.final_scores(self.scored, self.exchanges, self._features)

    def parts(self, reward: Reward) -> dict[str, np.ndarray]:
        """The named terms of `rewards`, for a reward that has several."""
        return reward.final_parts(self.scored, self.rewards(reward)) if self.scored.parts else {}


class ScoredPairs:
    """The pairs that are not ties. `texts` holds all the chosen answers, then all the rejected ones."""

    def __init__(self, reward: Reward, pairs: Iterable[Mapping[str, Any]]) -> None:
        self.rows = decided_rows(pairs, "score")
        triples = list(map(pair_texts, self.rows))
        prompts, chosen, rejected = ([triple[part] for triple in triples] for part in range(3))
        columns = columns_of(self.rows * 2) | {REFERENCE: chosen * 2}
        with naming_pairs(self.rows):
            self.texts = ScoredTexts.of(reward, prompts * 2, chosen + rejected, columns)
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
