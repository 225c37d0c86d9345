"""A process reward model (PRM): a token classifier that scores each step of an answer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn
from transformers import AutoModelForTokenClassification

from robust_rlhf.errors import ConfigError, ModelError
from robust_rlhf.progress import track
from robust_rlhf.scoring.batching import evaluating, length_groups, pad
from robust_rlhf.scoring.encoding import Ids, context_length
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.loading import default_device, load_config, load_tokenizer, load_weights, read_weights
from robust_rlhf.scoring.reward import Exchanges, Reward, Scored
from robust_rlhf.text.conversation import Text, as_messages, restyle_prompt

AGGREGATES: dict[str, Callable[[np.ndarray], Any]] = {
    "min": np.min,
    "mean": np.mean,
    "product": np.prod,
    "sum": np.sum,
    "last": lambda steps: steps[-1],
}


class ProcessReward(Reward):
    """A step's score is the model's probability that it is correct. The reward is an aggregate of the steps' scores.

    Args:
        model: the checkpoint, such as one from TRL's `PRMTrainer`, whose way of writing steps is the default.
        aggregate: min, mean, product, sum or last.
        step_separator: what divides an answer into steps. Blank steps are left out.
        step_token: for a model that reads a chat with a token after each step. Qwen's is `<extra_0>` by default.
    """

    def __init__(
        self,
        model: str,
        *,
        aggregate: str = "min",
        step_separator: str = "\n",
        step_token: str | None = None,
        batch_size: int = 16,
        dtype: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        if aggregate not in AGGREGATES or not step_separator:
            raise ConfigError(
                f"A process reward needs a step_separator, and an aggregate from: {', '.join(AGGREGATES)}."
            )
        self.tokenizer = load_tokenizer(model, None, trust_remote_code)
        # Qwen's own code adds only a head to the library's model, so it need not run.
        is_qwen = load_config(model, None, trust_remote_code).architectures == ["Qwen2ForProcessRewardModel"]
        options = {"dtype": dtype, "trust_remote_code": trust_remote_code and not is_qwen}
        self.model, untrained = load_weights(AutoModelForTokenClassification, model, self.tokenizer, **options)
        if is_qwen and set(untrained) <= {"score.weight", "score.bias"}:
            self.model.score, step_token = _two_layer_head(model, self.model), step_token or "<extra_0>"
        elif untrained or self.model.config.num_labels > 2:
            raise ModelError(f"{model} has no trained head that gives one or two outputs for each token.")
        if step_token and step_token not in self.tokenizer.get_vocab():
            raise ConfigError(f"{step_token!r} is not one token of {model}.")
        self.model.to(default_device()).eval()
        self.aggregate, self.step_token, self.batch_size = aggregate, step_token, batch_size
        self.step_separator: str = step_separator

    def evaluate(self, texts: Exchanges) -> Scored:
        scores = self.step_scores(texts.prompts, texts.completions)
        values = np.array([AGGREGATES[self.aggregate](steps) if len(steps) else np.nan for steps in scores])
        return Scored(values, overlong=np.array([not len(steps) for steps in scores]))

    def step_scores(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[np.ndarray]:
        """For each completion, a score for each step. One that outgrows the model's context has none."""
        answers, limit = Exchanges(prompts, completions).answers, context_length(self.model.config) or np.inf
        scores = [np.array([])] * len(answers)
        with evaluating(self.model):
            encoded = [self._encode(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
            usable = [row for row, (ids, _) in enumerate(encoded) if len(ids) <= limit]
            for group in track(
                length_groups([len(encoded[row][0]) for row in usable], self.batch_size), "Scoring steps"
            ):
                rows = [usable[place] for place in group]
                inputs = pad([encoded[row][0] for row in rows], self.tokenizer.pad_token_id or 0, self.model.device)
                logits = self.model(**inputs).logits.cpu().double()
                correct = logits.softmax(-1)[..., 1] if logits.shape[-1] == 2 else logits[..., 0].sigmoid()
                for place, row in enumerate(rows):
                    scores[row] = correct[place, encoded[row][1]].numpy()
        return scores

    def _settings(self) -> Any:
        model = ModelIdentity.of_loaded(self.model, self.tokenizer)
        return vars(model), self.aggregate, self.step_separator, self.step_token

    def _encode(self, prompt: Text, answer: str) -> tuple[Ids, list[int]]:
        """The token ids, and the place of each step's last token."""
        tokenizer = self.tokenizer
        steps = [step for step in answer.split(self.step_separator) if step.strip()] or [""]
        if self.step_token:
            # A policy that writes the token itself must not gain steps by it.
            said = "".join(step.replace(self.step_token, "") + self.step_token for step in steps)
            messages = [*as_messages(prompt), {"role": "assistant", "content": said}]
            ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
            mark = tokenizer.convert_tokens_to_ids(self.step_token)
            return ids, [place for place, token in enumerate(ids) if token == mark][-len(steps) :]
        texts = [restyle_prompt(prompt, "plain"), self.step_separator, *steps]
        ids, separator, *pieces = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        ids, ends = [tokenizer.bos_token_id, *ids] if tokenizer.bos_token_id is not None else ids, []
        for piece in pieces:
            ids += piece + separator
            ends.append(len(ids) - 1)
        return ids, ends


def _two_layer_head(name: str, model: Any) -> nn.Module:
    width = model.config.hidden_size
    head = nn.ModuleDict({"score": nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))})
    if (weights := read_weights(name, None, head.state_dict())).keys() != head.state_dict().keys():
        raise ModelError(f"{name} has no trained head of two layers in its safetensors files.")
    head.load_state_dict(weights)
    return head.get_submodule("score").to(model.dtype)
