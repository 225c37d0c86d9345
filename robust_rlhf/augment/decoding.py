"""REFORM's reward-guided decoding (arXiv 2507.06419)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import Field
from torch import Tensor

from robust_rlhf.augment.lookahead import CachedLookahead, TextLookahead
from robust_rlhf.conversation import HUMAN, Text, style_of
from robust_rlhf.errors import ConfigError
from robust_rlhf.flags import Count, NonNegative, checked
from robust_rlhf.scoring.decoding import Past
from robust_rlhf.scoring.encoding import Ids
from robust_rlhf.scoring.language import LanguageModel, Sample
from robust_rlhf.scoring.modes import evaluating
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel

Rule = Literal["guided", "released_code", "sampling"]
Direction = Literal["low", "high"]

_RELEASED_TEMPERATURE = 0.6


@checked
@dataclass(frozen=True, kw_only=True)
class Guidance:
    """Each step takes, of the policy's `top_k` tokens, the one with the most sign * reward + `alpha` * log-probability.

    Attributes:
        rule: "released_code" is the authors' sampler, which has no alpha. "sampling" ignores the reward: a control.
        temperature: above 0, the token is drawn from the softmax of that score over this, so that searches differ.
        read_ending: on the cached path, score each candidate with the tokens that end an answer after it.
    """

    rule: Rule = "guided"
    top_k: Annotated[int, Field(ge=2)] = 5
    alpha: NonNegative = 0.02
    temperature: NonNegative = 0.0
    min_new_tokens: int = 4
    max_new_tokens: Count = 128
    read_ending: bool = False

    def __post_init__(self) -> None:
        if self.rule not in get_args(Rule):
            raise ConfigError(f"The rule is one of {get_args(Rule)}, not {self.rule!r}.")

    def choose(self, log_probabilities: Tensor, signed_rewards: Tensor, generator: torch.Generator) -> Tensor:
        """The place of each row's token among its candidates."""
        if self.rule == "released_code":
            terms = (log_probabilities.exp(), signed_rewards)
            scores = sum((term / _RELEASED_TEMPERATURE).softmax(dim=1) for term in terms) / _RELEASED_TEMPERATURE
        elif self.rule == "sampling":
            scores = log_probabilities
        else:
            scores = signed_rewards + self.alpha * log_probabilities
            if not self.temperature:
                return scores.argmax(dim=1)
            scores = scores / self.temperature
        return torch.multinomial(torch.as_tensor(scores).softmax(dim=1), 1, generator=generator)[:, 0]


class GuidedDecoder:
    """`cached` says whether the reward model keeps a KV cache too. The policy always does."""

    def __init__(self, policy: LanguageModel, reward: Reward, guidance: Guidance) -> None:
        self.policy, self.reward, self.guidance = policy, reward, guidance
        self.cached = isinstance(reward, RewardModel) and CachedLookahead.serves(reward, policy.tokenizer)
        self.stops = policy.stops

    def search(self, prompts: Sequence[Text], direction: Direction, seed: int = 0) -> list[Sample]:
        """One answer for each of a batch of prompts, steered to a low or a high reward."""
        guidance, model = self.guidance, self.policy.model
        prompt_ids = [self.policy.prompt_ids(prompt, guidance.max_new_tokens) for prompt in prompts]
        transcripts = [style_of(self.policy.format_prompt(prompt)) == "transcript" for prompt in prompts]
        answers: list[Ids] = [[] for _ in prompts]
        open_rows, generator = list(range(len(prompts))), torch.Generator().manual_seed(seed)
        with evaluating(model), evaluating(self.reward.model if isinstance(self.reward, RewardModel) else model):
            lookahead = self._lookahead(prompts)
            past = Past(model, prompt_ids, logits_to_keep=1)
            output = past.output
            for step in range(guidance.max_new_tokens):
                log_probabilities, candidates = self._candidates(output.logits[:, -1], step)
                rewards = lookahead.rewards(candidates) if lookahead else torch.zeros_like(log_probabilities)
                choices = guidance.choose(log_probabilities, rewards if direction == "high" else -rewards, generator)
                tokens = candidates.gather(1, choices[:, None])
                for row, token in zip(open_rows, tokens[:, 0].tolist(), strict=True):
                    answers[row].append(token)
                places = [i for i, row in enumerate(open_rows) if not self._ended(answers[row], transcripts[row])]
                open_rows, going_on = [open_rows[place] for place in places], torch.tensor(places, dtype=torch.long)
                if not open_rows or step + 1 == guidance.max_new_tokens:
                    break
                if lookahead:
                    lookahead.advance(choices, going_on)
                past.go_on(going_on)
                output = model(
                    input_ids=tokens[going_on].to(model.device),
                    attention_mask=past.visible,
                    position_ids=past.visible.sum(dim=1, keepdim=True) - 1,
                    **past.arguments,
                )
        texts = list(map(self.policy.decode, answers, prompt_ids))
        said = [text.partition(HUMAN)[0] if cut else text for text, cut in zip(texts, transcripts, strict=True)]
        return [Sample(prompt_ids[row], answers[row], said[row].strip(), row in open_rows) for row in range(len(said))]

    def _lookahead(self, prompts: Sequence[Text]) -> Any:
        if self.guidance.rule == "sampling":
            return None
        if self.cached and isinstance(self.reward, RewardModel):
            return CachedLookahead(self.reward, prompts, self.guidance.max_new_tokens, self.guidance.read_ending)
        return TextLookahead(self.reward, self.policy.tokenizer, prompts)

    def _candidates(self, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
        log_probabilities = logits.float().log_softmax(dim=1)
        if step < self.guidance.min_new_tokens:
            # An empty answer is the cheapest way to a low reward, and shows nothing.
            log_probabilities[:, self.stops] = -torch.inf
        top = log_probabilities[:, : len(self.policy.tokenizer)].topk(self.guidance.top_k)
        return top.values.cpu(), top.indices.cpu()

    def _ended(self, ids: Ids, transcript: bool) -> bool:
        # A model with no template goes on to write the user's next turn.
        return ids[-1] in self.stops or (transcript and HUMAN in self.policy.tokenizer.decode(ids[-8:]))
