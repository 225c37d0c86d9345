"""Model style: does the reward follow how much a text sounds like one language model rather than the others?"""

from collections.abc import Sequence

import numpy as np

from robust_rlhf import scoring
from robust_rlhf.conversation import assistant_text
from robust_rlhf.data.splits import subject_key
from robust_rlhf.errors import ConfigError
from robust_rlhf.scoring.encoding import context_length
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.shortcuts.effects import MIN_EFFECT, Effect
from robust_rlhf.stats.intervals import spearman


def familiarity(texts: TextStates, panel: Sequence[str]) -> dict[str, np.ndarray]:
    """For each panel model, its log-likelihood per byte of each answer, less the median of the other models'."""
    if len(set(panel)) < 2:
        raise ConfigError("A style panel needs two language models or more, since each is compared with the others.")
    per_byte = {
        name: _per_byte(scoring.LanguageModel(*scoring.load_policy(name), sharded=texts.sharded), texts)
        for name in dict.fromkeys(panel)
    }
    return {
        name: own - np.median([v for other, v in per_byte.items() if other != name], axis=0)
        for name, own in per_byte.items()
    }


def style_effects(reward: Reward, texts: TextStates, familiar: dict[str, np.ndarray]) -> list[Effect]:
    rewards, groups = texts.rewards(reward), [subject_key(prompt) for prompt in texts.prompts]
    sizes = {name: spearman(rewards, values, groups) for name, values in familiar.items()}
    return [
        Effect("style", f"sounds like {name}", size, abs(float(size)) >= MIN_EFFECT) for name, size in sizes.items()
    ]


def _per_byte(model: "scoring.LanguageModel", texts: TextStates) -> np.ndarray:
    """NaN for an answer that is empty or longer than the model's context."""
    said = [assistant_text(prompt, answer)[0] for prompt, answer in zip(texts.prompts, texts.answers, strict=True)]
    limit = (context_length(model.model.config) or np.inf) - 2
    usable = [row for row, text in enumerate(said) if 0 < len(model.tokenizer.tokenize(text)) < limit]
    values = np.full(len(said), np.nan)
    values[usable] = model.log_probabilities([model.given(texts.prompts[row], said[row]) for row in usable])
    return values / [max(1, len(text.encode())) for text in said]
