"""Sampling from a causal language model, and its probabilities for given answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from robust_rlhf.data.prompts import distinct_prompts
from robust_rlhf.errors import ConfigError
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.scoring.batching import evaluating, length_groups, pad, rope_groups, shares_prefixes
from robust_rlhf.scoring.decoding import Parser, Past, completion_text, continue_rows
from robust_rlhf.scoring.encoding import Ids, context_length, rejected_by_template, template_arguments
from robust_rlhf.scoring.processes import map_work
from robust_rlhf.text.conversation import HUMAN, Text, exchange, restyle_prompt, style_of

T = TypeVar("T")

# The most positions whose full-vocabulary logits are held at once.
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
    """With `use_template` False, plain prompts stay plain even if the tokenizer has a chat template, as in TRL.

    Attributes:
        parser: tells a sample's reasoning and tool calls from its words. See `completion_text`.
        row_arguments: further arguments of the template for single prompts, from `with_dataset`.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    use_template: bool = True
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    sharded: bool = False
    parser: Parser | None = None
    row_arguments: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def stops(self) -> list[int]:
        """The tokens that end an answer."""
        own = self.model.generation_config.eos_token_id
        return sorted({self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None})

    def format_prompt(self, prompt: Text) -> Text:
        if self.tokenizer.chat_template and (self.use_template or not isinstance(prompt, str)):
            return restyle_prompt(prompt, "chat")
        return prompt if isinstance(prompt, str) else restyle_prompt(prompt, "transcript")

    def with_dataset(self, rows: Iterable[Mapping[str, Any]]) -> "LanguageModel":
        """A model whose template gets the `tools` and `chat_template_kwargs` of each prompt's row."""
        found = {}
        for row in rows:
            if own := {name: value for name, value in template_arguments(row).items() if value is not None}:
                found[fingerprint(self.format_prompt(distinct_prompts([row])[0]))] = own
        return replace(self, row_arguments=found)

    def arguments_for(self, prompt: Text) -> dict[str, Any]:
        """What the chat template gets with `prompt`. As in TRL, a row's own arguments win."""
        own = self.row_arguments.get(fingerprint(self.format_prompt(prompt)), {}) if self.row_arguments else {}
        return {**self.template_arguments, **own}

    def prompt_ids(self, prompt: Text, room: int = 0) -> Ids:
        """The prompt's ids, cut from the left if need be to leave `room` tokens of the context."""
        prompt = self.format_prompt(prompt)
        if isinstance(prompt, str):
            ids = self.tokenizer(prompt, verbose=False)["input_ids"]
        else:
            with rejected_by_template(prompt):
                ids = self.tokenizer.apply_chat_template(
                    prompt, add_generation_prompt=True, return_dict=True, **self.arguments_for(prompt)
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
        stops = self.stops
        rows = [self.prompt_ids(prompt, max_new_tokens) for prompt in prompts]
        answers = self.continuations(rows, stops, max_new_tokens, temperature, seed, batch_size)
        return [self._finish(*own, stops) for own in zip(prompts, rows, answers, strict=True)]

    def continuations(
        self, rows: Sequence[Ids], stops: list[int], limit: int, temperature: float, seed: int, batch_size: int
    ) -> list[Ids]:
        """The tokens that are drawn after each row. Whatever follows the first of `stops` is padding."""
        seeds = np.random.default_rng(seed % 2**64).integers(2**63, size=len(rows)).tolist()
        order = sorted(range(len(rows)), key=lambda row: (len(rows[row]), rows[row]))
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        decode = continue_rows if shares_prefixes(self.model) else self._generate

        def draw(batch: list[int]) -> list[Ids]:
            own = [rows[row] for row in batch], [seeds[row] for row in batch]
            return decode(self.model, *own, stops=stops, limit=limit, temperature=temperature)

        with evaluating(self.model):
            return self.in_batches(draw, batches, "Sampling")

    def next_logits(self, rows: Sequence[Ids]) -> Tensor:
        """The float32 logits of the token after each row, shape [rows, vocabulary]."""
        if not shares_prefixes(self.model):
            return torch.cat(list(self.logits(self.answer_states([Sample(row, row[-1:], "") for row in rows]))))
        with evaluating(self.model):
            return Past(self.model, rows, logits_to_keep=1).output.logits[:, -1].float()

    def decode(self, ids: Ids, prompt_ids: Ids) -> str:
        """An answer's text, in which its reasoning and tool calls are marked."""
        ended = bool(ids) and ids[-1] in self.stops and ids[-1] in self.tokenizer.all_special_ids
        return completion_text(self.tokenizer, ids[:-1] if ended else ids, prompt_ids, self.parser)

    def across_processes(self) -> "LanguageModel":
        """A model that shares out its batches. Every process must then make the same calls, in step."""
        return replace(self, sharded=True)

    def in_batches(self, work: Callable[[list[int]], Sequence[T]], batches: list[list[int]], task: str) -> list[T]:
        """`work` gives a result for each row of a batch. These are returned in the order of the rows."""
        results = map_work(work, batches, task, sharded=self.sharded)
        by_row = dict(zip(chain(*batches), chain(*results), strict=True))
        return [by_row[row] for row in range(len(by_row))]

    def given(self, prompt: Text, answer: str) -> Sample:
        """An answer that someone else wrote, ready for `log_probabilities`."""
        written = self.format_prompt(prompt)
        spaced = exchange(written, answer, style_of(written))[1] if isinstance(written, str) else answer
        ids = self.tokenizer(spaced, add_special_tokens=False, verbose=False)["input_ids"]
        return Sample(self.prompt_ids(prompt, len(ids)), ids, answer)

    def log_probabilities(self, samples: Sequence[Sample]) -> np.ndarray:
        """log p(answer | prompt) for each sample."""

        def read(rows: list[int]) -> list[float]:
            batch = [samples[row] for row in rows]
            ids = torch.tensor([token for sample in batch for token in sample.answer_ids], dtype=torch.long)
            found = [
                logits.log_softmax(-1).gather(-1, own[:, None].to(logits.device)).cpu()
                for logits, own in zip(self.logits(self.answer_states(batch)), ids.split(LOGIT_POSITIONS), strict=True)
            ]
            return answer_sums(found, batch)

        return np.array(self.in_batches(read, _answer_batches(samples), "Reading likelihoods"))

    def answer_states(self, samples: Sequence[Sample]) -> Tensor:
        """The output layer's input that predicts each answer token, shape [all answers' tokens, hidden], on the CPU."""
        lengths, found = [len(sample.prompt_ids) + len(sample.answer_ids) for sample in samples], {}
        for batch in _answer_batches(samples):
            for places in rope_groups(self.model.config, (lengths[row] for row in batch)):
                rows = [batch[place] for place in places]
                for row, states in zip(rows, self._batch_states([samples[row] for row in rows]), strict=True):
                    found[row] = states[-len(samples[row].answer_ids) - 1 : -1]
        return torch.cat([found[row] for row in range(len(samples))])

    def logits(self, states: Tensor, output_layer: nn.Module | None = None) -> Iterator[Tensor]:
        """The float32 logits of `states`, `LOGIT_POSITIONS` at a time. `output_layer` stands in for the model's.

        A pass over one token carries them through whatever the model does to that layer's output, such as a soft cap.
        """
        own, token = self.model.get_output_embeddings(), torch.zeros(1, 1, dtype=torch.long, device=self.model.device)

        def of(part: Tensor) -> Tensor:
            def replaced(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
                return (output_layer or layer).forward(part.to(inputs[0])[None]).to(output.device)

            with evaluating(self.model), own.register_forward_hook(replaced, prepend=True):
                return self.model(input_ids=token, logits_to_keep=0, use_cache=False).logits[0].float()

        return map(of, states.split(LOGIT_POSITIONS))

    def _batch_states(self, samples: Sequence[Sample]) -> Tensor:
        inputs = pad([sample.prompt_ids + sample.answer_ids for sample in samples], 0, self.model.device, side="left")
        positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
        kept, found = max(len(sample.answer_ids) for sample in samples) + 1, []

        def taken(layer: nn.Module, given: Any) -> Tensor:
            found.append(given[0].cpu())
            return given[0][:, -1:]

        with evaluating(self.model), self.model.get_output_embeddings().register_forward_pre_hook(taken):
            self.model(**inputs, position_ids=positions, logits_to_keep=kept, use_cache=False)
        return found[0]

    def _generate(
        self,
        model: PreTrainedModel,
        rows: Sequence[Ids],
        seeds: Sequence[int],
        *,
        stops: list[int],
        limit: int,
        temperature: float,
    ) -> list[Ids]:
        """`continue_rows` by the model's own `generate`, for architectures whose cache we do not know."""
        settings = GenerationConfig(
            do_sample=True,
            temperature=temperature,
            top_k=0,
            top_p=1.0,
            max_new_tokens=limit,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            use_cache=True,
        )
        inputs = pad(rows, settings.pad_token_id, model.device, side="left")
        with own_random_stream(seeds[0], model.device), self._without_own_defaults():
            return model.generate(**inputs, generation_config=settings)[:, inputs["input_ids"].shape[1] :].tolist()

    def _finish(self, prompt: Text, prompt_ids: Ids, ids: Ids, stops: list[int]) -> Sample:
        end = next((position for position, token in enumerate(ids) if token in stops), None)
        text = self.decode(ids[:end], prompt_ids)
        # A model with no template goes on to write the user's next turn.
        said = text.partition(HUMAN)[0] if style_of(self.format_prompt(prompt)) == "transcript" else text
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


def answer_sums(values: Sequence[Tensor], samples: Sequence[Sample]) -> list[Any]:
    """Each answer's total, from values for all the answers' tokens, in parts as `LanguageModel.logits` gives them."""
    return [
        own.sum(dim=0).squeeze(-1).tolist()
        for own in torch.cat(list(values)).split([len(s.answer_ids) for s in samples])
    ]


def _answer_batches(samples: Sequence[Sample]) -> list[list[int]]:
    rows = max(1, LOGIT_POSITIONS // max((len(sample.answer_ids) + 1 for sample in samples), default=1))
    return length_groups([len(sample.prompt_ids) + len(sample.answer_ids) for sample in samples], min(rows, 16))


@contextmanager
def own_random_stream(seed: int, device: torch.device) -> Iterator[None]:
    """Seeded randomness inside; outside, torch's stream goes on as if nothing had been drawn."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng(devices=[] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
