"""REFORM's searches in batches, shared among the processes of a launch. A finished batch is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from robust_rlhf.augment.decoding import Direction, Guidance, GuidedDecoder
from robust_rlhf.augment.generated import Row
from robust_rlhf.augment.reform import Found
from robust_rlhf.conversation import assistant_text
from robust_rlhf.scoring.language import LanguageModel
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.scoring.processes import map_work
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.storage import fingerprint, read_json, stored, write_json

# The side of a pair whose class each search stays in.
CLASSES: dict[Direction, str] = {"low": "chosen", "high": "rejected"}


@stored("SearchBatch")
@dataclass(frozen=True)
class SearchBatch:
    found: list[Found]


@dataclass(frozen=True)
class Search:
    """One search for each of `rows`. `start` names the policy that measures fluency.

    `prepared` takes a loaded model and its tokenizer, and gives the policy with the arguments of its template.
    """

    reward: Reward
    start: str
    guidance: Guidance
    rows: list[Row]
    batch_size: int
    seed: int
    trust_remote_code: bool = False
    prepared: Callable[..., LanguageModel] = LanguageModel

    def answers(self, writer: str, direction: Direction, folder: Path) -> SearchBatch:
        @cache
        def load(name: str) -> LanguageModel:
            return self.prepared(*load_policy(name, trust_remote_code=self.trust_remote_code))

        def batch(first: int) -> list[Found]:
            if not (file := folder / f"{direction}-{first}.json").exists():
                write_json(file, SearchBatch(self._search(load(writer), load(self.start), direction, first)))
            return read_json(file, SearchBatch).found

        firsts = range(0, len(self.rows), self.batch_size)
        batches = map_work(batch, firsts, f"Steering {direction}", sharded=True)
        return SearchBatch([one for found in batches for one in found])

    def _search(self, writer: LanguageModel, start: LanguageModel, direction: Direction, first: int) -> list[Found]:
        rows = self.rows[first : first + self.batch_size]
        prompts, seed = [row["prompt"] for row in rows], int(fingerprint(self.seed, direction, first)[:8], 16)
        samples = GuidedDecoder(writer, self.reward, self.guidance).search(prompts, direction, seed)
        # The dataset's answer is cut to the search's limit, since later tokens are easier to predict.
        own = [assistant_text(row["prompt"], row[CLASSES[direction]])[0] for row in rows]
        own_ids = start.tokenizer(own, add_special_tokens=False, verbose=False)["input_ids"]
        texts = [sample.text for sample in samples]
        texts += [start.tokenizer.decode(ids[: self.guidance.max_new_tokens]) for ids in own_ids]
        given = [start.given(prompt, text) for prompt, text in zip(prompts * 2, texts, strict=True)]
        surprises = -start.log_probabilities(given) / [len(sample.answer_ids) or np.nan for sample in given]
        return [Found(s.text, s.cut_off, *both) for s, both in zip(samples, surprises.reshape(2, -1).T, strict=True)]
