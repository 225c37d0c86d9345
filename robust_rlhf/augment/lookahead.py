"""The reward of each candidate next token: from a KV cache where that is exact, and from whole texts elsewhere."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer

from robust_rlhf.conversation import Text, exchange
from robust_rlhf.scoring.batching import longrope_thresholds
from robust_rlhf.scoring.decoding import Past
from robust_rlhf.scoring.encoding import Ids
from robust_rlhf.scoring.forward import ScoringPath
from robust_rlhf.scoring.packing import backbone_of
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.texts import TextStates


class TextLookahead:
    """Serves any reward model, since each candidate is decoded and read as a finished answer."""

    def __init__(self, reward: Reward, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Text]) -> None:
        self.reward, self.tokenizer, self.prompts = reward, tokenizer, list(prompts)
        self.answers: list[Ids] = [[] for _ in prompts]

    def rewards(self, candidates: Tensor) -> Tensor:
        """`candidates` and the result have shape [unfinished rows, k]."""
        self._tried = [
            [[*ids, token] for token in row] for ids, row in zip(self.answers, candidates.tolist(), strict=True)
        ]
        texts = self.tokenizer.batch_decode([ids for row in self._tried for ids in row], skip_special_tokens=True)
        prompts = [prompt for prompt in self.prompts for _ in range(candidates.shape[1])]
        scores = TextStates.of_bare_answers(self.reward, prompts, [text.strip() for text in texts]).rewards(self.reward)
        return torch.from_numpy(scores).float().view(candidates.shape)

    def advance(self, choices: Tensor, going_on: Tensor) -> None:
        """Each row takes the candidate at its place in `choices`. Only the rows `going_on` are asked about again."""
        self.answers = [self._tried[row][int(choices[row])] for row in going_on.tolist()]
        self.prompts = [self.prompts[row] for row in going_on.tolist()]


class CachedLookahead:
    """For a decoder with the policy's vocabulary.

    The k candidates ride as k extra positions that each see the text so far and themselves. The winner's keys and
    values then stay in the cache, so no token is computed twice.
    """

    def __init__(self, reward: RewardModel, prompts: Sequence[Text], room: int, read_ending: bool) -> None:
        self.backbone, self.head, device = backbone_of(reward.model), reward.head, reward.model.device
        frames = [answer_frame(reward, prompt) for prompt in prompts]
        self.ending = torch.tensor(frames[0][1] if read_ending else [], dtype=torch.long, device=device)
        limit = reward.max_length and max(2, reward.max_length - room - len(self.ending))
        rows = [reward.encoder.keep_end(before, limit) if limit else before for before, _ in frames]
        self.past = Past(self.backbone, rows)

    @staticmethod
    def serves(reward: RewardModel, tokenizer: PreTrainedTokenizerBase) -> bool:
        config = reward.model.config
        attention = [module.is_causal for module in reward.model.modules() if hasattr(module, "is_causal")]
        return (
            reward.penalty is None
            and reward.encoder.reasoning == "template"
            and reward.path == ScoringPath()
            and not longrope_thresholds(config)
            and bool(attention and all(attention))
            and config._attn_implementation in ("sdpa", "eager")
            and not getattr(config, "alibi", False)
            and all(type(layer) is DynamicLayer for layer in DynamicCache(config=config).layers)
            and reward.tokenizer.get_vocab() == tokenizer.get_vocab()
        )

    def rewards(self, candidates: Tensor) -> Tensor:
        (rows, k), device, dtype = candidates.shape, self.past.visible.device, self.backbone.dtype
        span = 1 + len(self.ending)
        tokens = torch.cat([candidates.to(device)[..., None], self.ending.expand(rows, k, -1)], dim=-1)
        own = torch.block_diag(*[torch.ones(span, span, dtype=torch.bool, device=device).tril()] * k)
        seen = torch.cat([self.past.visible.bool()[:, None].expand(-1, k * span, -1), own.expand(rows, -1, -1)], dim=-1)
        states = self.backbone(
            input_ids=tokens.flatten(1),
            attention_mask=torch.where(seen, 0.0, torch.finfo(dtype).min).to(dtype)[:, None],
            position_ids=self.past.visible.sum(dim=1, keepdim=True) + torch.arange(span, device=device).repeat(k),
            **self.past.arguments,
        ).last_hidden_state
        return self.head(states[:, span - 1 :: span].cpu())

    def advance(self, choices: Tensor, going_on: Tensor) -> None:
        rows, length = self.past.visible.shape
        every = torch.arange(rows, device=self.past.visible.device)
        winners = length + choices.to(every.device) * (1 + len(self.ending))
        for layer in self.past.cache.layers:
            for stored in (layer.keys, layer.values):
                stored[:, :, length] = stored[every.to(stored.device), :, winners.to(stored.device)]
        self.past.cache.crop(length + 1 - self.past.cache.get_seq_length())
        self.past.go_on(going_on)


def answer_frame(reward: RewardModel, prompt: Text) -> tuple[Ids, Ids]:
    """The ids that `reward` reads before and after any answer to `prompt`."""
    written = [exchange(prompt, answer, reward.encoder.style_for(prompt)) for answer in ("a", "Z")]
    rows: Any = reward.encoder.encode([text for text, _ in written], [answer for _, answer in written])
    ending = list(commonprefix([row[::-1] for row in rows]))[::-1]
    # A model whose padding is its EOS reads the token before it.
    while ending and ending[-1] == reward.model.config.get_text_config().pad_token_id:
        ending.pop()
    return list(commonprefix(rows)) or [reward.tokenizer.bos_token_id or reward.tokenizer.eos_token_id], ending
