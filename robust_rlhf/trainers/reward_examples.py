"""A batch of rollouts with its scores, by which a resumed training sees a change that a function's source hides."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from transformers import TrainerState

from robust_rlhf.errors import ConfigError, RobustRLHFError
from robust_rlhf.rewards.function import FunctionReward
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.storage import Number, stored

EXAMPLES_FILE = "reward_examples.json"
_REPEATS = 4


@stored("RewardExamples")
@dataclass(frozen=True)
class RewardExamples:
    """`batch` is what the rewards were given at `step` of `max_steps`, and `scores` has a list for each of them."""

    step: int
    max_steps: int
    batch: dict[str, list[Any]]
    scores: list[list[Number]]

    @classmethod
    def of(cls, state: TrainerState, rows: Any, prompts: Any, completions: Any, ids: Any, scores: Any) -> Any:
        """None for rows that JSON cannot hold, such as images."""
        batch = {name: [row.get(name) for row in rows] for name in rows[0] if name != "prompt"}
        batch |= {"prompts": prompts, "completions": completions, "completion_ids": ids}
        with suppress(TypeError, ValueError):
            batch = json.loads(json.dumps(batch, allow_nan=False))
            return cls(state.global_step, state.max_steps, batch, scores.T.tolist())

    def require_same(self, rewards: Any, file: Path) -> None:
        """A model is known by its weights, and a judge is paid for, so only functions are asked."""
        for reward, scores in zip(rewards, self.scores, strict=False):
            function = reward if isinstance(reward, Reward | nn.Module) else FunctionReward(reward)
            if isinstance(function, FunctionReward) and self._contradicts(function, scores):
                raise ConfigError(
                    f"The reward function {function.name} no longer gives the scores in {file}, so something that it "
                    "reads has changed. To go on with it all the same, delete that file."
                )

    def _contradicts(self, function: Reward, scores: list[float]) -> bool:
        """Whether it gives other scores, and the same ones each time. A random one cannot be told from another."""
        state = TrainerState(global_step=self.step, max_steps=self.max_steps)
        is_close = partial(np.allclose, rtol=1e-2, atol=1e-4, equal_nan=True)
        # Every process calls the function, which may wait for the others, and all follow the main one's finding.
        score = partial(function.score, **self.batch, trainer_state=state)
        try:
            first = score()
            if on_main(lambda: is_close(first, scores)):
                return False
            repeats = [score() for _ in range(_REPEATS)]
        except RobustRLHFError:
            # It needs something that only a running trainer has, such as an environment.
            return False
        return on_main(lambda: all(is_close(first, again) for again in repeats))
