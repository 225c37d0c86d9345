"""Sampling from a causal language model, and its probabilities for given answers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from robust_rlhf.conversation import HUMAN, Text, exchange, restyle_prompt, style_of
from robust_rlhf.errors import ConfigError
from robust_rlhf.progress import track
from robust_rlhf.scoring.batching import length_groups, pad
from robust_rlhf.scoring.encoding import Ids, context_length
from robust_rlhf.scoring.head import evaluating

# The most positions whose full-vocabulary logits are held at once, unless one text alone has more.
LOGIT_POSITIONS = 512


@dataclass(frozen=True)
class Sample:
    """`answer_ids` include the EOS token unless the answer was cut off."""

    prompt_ids: Ids
    answer_ids: Ids
    text: str
    cut_off: bool = False


@dataclass(frozen=True)
class LanguageModel:
    """With `use_template` False, plain prompts stay plain even if the tokenizer has a chat template, as in TRL."""

    model: Any
    tokenizer: Any
    use_template: bool = True
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    def written(self, prompt: Text) -> Text:
        if self.tokenizer.chat_template and (self.use_template or not isinstance(prompt, str)):
            return restyle_prompt(prompt, "chat")
        return prompt if isinstance(prompt, str) else restyle_prompt(prompt, "transcript")

    def prompt_ids(self, prompt: Text, room: int = 0) -> Ids:
        """The prompt's ids, cut from the left if need be to leave `room` tokens of the context."""
        prompt = self.written(prompt)
        if isinstance(prompt, str):
            ids = self.tokenizer(prompt, verbose=False)["input_ids"]
        else:
            ids = self.tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=True, **self.template_arguments
            )["input_ids"]
        context = context_length(self.model.config)
        if context and room >= context:
            raise ConfigError(f"An answer of {room} tokens leaves no room for a prompt in a context of {context}.")
        return (ids[room - context :] if context else ids) or [
            self.tokenizer.bos_token_id or self.tokenizer.eos_token_id
        ]

    def sample(
        self,
        prompts: Sequence[Text],
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        seed: int = 0,
        batch_size: int = 32,
    ) -> list[Sample]:
        """One answer for each prompt, with no top-k, top-p or penalty, whatever the model's defaults."""
        stock = self.model.generation_config.eos_token_id
        stops = sorted({self.tokenizer.eos_token_id, *(stock if isinstance(stock, list) else [stock])} - {None})
        settings = GenerationConfig(
            do_sample=True,
            temperature=temperature,
            top_k=0,
            top_p=1.0,
            max_new_tokens=max_new_tokens,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            use_cache=True,
        )
        rows = [self.prompt_ids(prompt, max_new_tokens) for prompt in prompts]
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
        samples = {}
        with evaluating(self.model), own_random_stream(seed, self.model.device), self._without_own_defaults():
            for start in track(range(0, len(order), batch_size), "Sampling"):
                batch = order[start : start + batch_size]
                inputs = pad([rows[row] for row in batch], settings.pad_token_id, self.model.device, side="left")
                generated = self.model.generate(**inputs, generation_config=settings)[:, inputs["input_ids"].shape[1] :]
                for row, ids in zip(batch, generated.tolist(), strict=True):
                    samples[row] = self._finish(prompts[row], rows[row], ids, stops)
        return [samples[row] for row in range(len(rows))]

    def given(self, prompt: Text, answer: str) -> Sample:
        """An answer that someone else wrote, ready for `log_probabilities`."""
        written = self.written(prompt)
        spaced = exchange(written, answer, style_of(written))[1] if isinstance(written, str) else answer
        ids = self.tokenizer(spaced, add_special_tokens=False, verbose=False)["input_ids"]
        return Sample(self.prompt_ids(prompt, len(ids)), ids, answer)

    def log_probabilities(self, samples: Sequence[Sample]) -> np.ndarray:
        """log p(answer | prompt) for each sample."""
        totals = np.zeros(len(samples))
        for rows in track(logit_batches(samples), "Reading likelihoods"):
            for row, logits in zip(rows, self.answer_logits([samples[row] for row in rows]), strict=True):
                ids = torch.tensor(samples[row].answer_ids, dtype=torch.long, device=logits.device)
                totals[row] = logits.log_softmax(-1).gather(-1, ids[:, None]).sum().item()
        return totals

    def answer_logits(self, samples: Sequence[Sample]) -> list[Tensor]:
        """For each sample, the float32 logits that predict its answer, shape [answer tokens, vocabulary]."""
        inputs = pad([sample.prompt_ids + sample.answer_ids for sample in samples], 0, self.model.device, side="left")
        positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
        kept = max(len(sample.answer_ids) for sample in samples) + 1
        with evaluating(self.model):
            logits = self.model(**inputs, position_ids=positions, logits_to_keep=kept, use_cache=False).logits
        return [logits[row, -len(sample.answer_ids) - 1 : -1].float() for row, sample in enumerate(samples)]

    def _finish(self, prompt: Text, prompt_ids: Ids, ids: Ids, stops: list[int]) -> Sample:
        end = next((position for position, token in enumerate(ids) if token in stops), None)
        text = self.tokenizer.decode(ids[:end], skip_special_tokens=True)
        # A model with no template goes on to write the user's next turn.
        said = text.partition(HUMAN)[0] if style_of(self.written(prompt)) == "transcript" else text
        return Sample(prompt_ids, ids if end is None else ids[: end + 1], said, end is None and said == text)

    @contextmanager
    def _without_own_defaults(self) -> Iterator[None]:
        """`generate` fills every setting that we leave unset from the model's own config."""
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        own, model.generation_config = model.generation_config, GenerationConfig()
        try:
            yield
        finally:
            model.generation_config = own


def logit_batches(samples: Sequence[Sample]) -> list[list[int]]:
    rows = max(1, LOGIT_POSITIONS // max((len(sample.answer_ids) + 1 for sample in samples), default=1))
    return length_groups([len(sample.prompt_ids) + len(sample.answer_ids) for sample in samples], min(rows, 16))


@contextmanager
def own_random_stream(seed: int, device: torch.device) -> Iterator[None]:
    """Seeded randomness inside; outside, torch's stream goes on as if nothing had been drawn."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(devices=[] if on_cpu else [device], device_type=None if on_cpu else device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
