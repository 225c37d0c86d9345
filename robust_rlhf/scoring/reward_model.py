"""`RewardModel`: the one path from text to reward."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from robust_rlhf.conversation import Style, Text
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.registry import active_features, using_features
from robust_rlhf.features.surface import require_features
from robust_rlhf.scoring.batching import longrope_thresholds
from robust_rlhf.scoring.cache import MemoryCache, StateCache
from robust_rlhf.scoring.checkpoint_metadata import CheckpointNotes, Origin, Recipe
from robust_rlhf.scoring.encoding import Ids, TextEncoder, context_length, row_arguments
from robust_rlhf.scoring.forward import ANSWERS, PROMPTS, ScoringPath, find_scoring_path
from robust_rlhf.scoring.head import Head, head_layer
from robust_rlhf.scoring.head_choice import HeadChoice, output_weights
from robust_rlhf.scoring.hints import hint_chat_style, hint_own_code, hint_text_pair, warn_once
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.loading import default_device, four_bits, load_classifier, load_tokenizer, placement
from robust_rlhf.scoring.penalty import Penalty
from robust_rlhf.scoring.processes import from_each, is_main, join
from robust_rlhf.scoring.reward import Exchanges, Reward, Scored
from robust_rlhf.scoring.saving import check_destination, save_checkpoint
from robust_rlhf.scoring.saving import holds_only_a_reward_model as holds_only_a_reward_model
from robust_rlhf.scoring.sharding import gather_full_model
from robust_rlhf.scoring.shown import Reasoning
from robust_rlhf.scoring.states import compute_states
from robust_rlhf.storage import fingerprint

logger = logging.getLogger(__name__)

Overlong = Literal["keep_end", "missing"]
Arguments = Sequence[Mapping[str, Any]] | None


class RewardModel(Reward):
    """A sequence classifier, as a scorer and as a TRL reward function.

    It is not an `nn.Module`, because GRPO would then call the backbone itself, with other tokens and no penalty.
    Each process holds the whole model: of one that ZeRO-3 or FSDP has sharded, all processes together take a copy.

    Args:
        model, tokenizer: a loaded classifier and its tokenizer. `from_pretrained` loads both.
        batch_size: how many texts are read at once. On a GPU, more if they have under 512 tokens each. A batch that
            does not fit in memory is read in halves.
        max_length: the most tokens to read. The default is the model's context.
        overlong: what a longer text gets: the score of its end, or a missing score. `overlong_count` counts them.
        style, append_eos, text_pair, reasoning: see `TextEncoder`. `from_pretrained` restores those used in training.
        name: what TRL calls this reward in its metrics. `from_pretrained` uses the checkpoint's.
        skip_padding: pack each batch, and compute a shared prompt once, where that gives the same result.
        head: for a model with several outputs, the index or label of one, or weights (a list, or a dict by label).

    Examples:
        ```python
        reward = RewardModel.from_pretrained("out/rm")
        reward.score(["Is it far?"], [" No, it is ten minutes on foot."])
        ```
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        batch_size: int = 16,
        max_length: int | None = None,
        overlong: Overlong = "keep_end",
        style: Style | None = None,
        append_eos: bool = True,
        text_pair: bool = False,
        name: str = "reward_model",
        skip_padding: bool = True,
        head: HeadChoice | None = None,
        reasoning: Reasoning = "template",
    ) -> None:
        if batch_size < 1 or (max_length is not None and max_length < 2):
            raise ConfigError("batch_size must be 1 or more, and max_length 2 or more.")
        if style not in (None, *get_args(Style)):
            raise ConfigError(f"style is one of {', '.join(get_args(Style))}, not {style!r}.")
        self._mix = output_weights(model, head)
        self._chosen_head = None if head is None else tuple(self._mix.tolist())
        self.model = gather_full_model(model)
        self.skip_padding, self.sharded = skip_padding, False
        self.tokenizer = tokenizer
        self.encoder = TextEncoder(tokenizer, style, append_eos, text_pair, reasoning)
        self.batch_size = batch_size
        self.max_length = min(filter(None, (max_length, context_length(model.config))), default=None)
        self.overlong = overlong
        self.overlong_count = 0
        self._features = active_features()
        self._offset: dict[str, float] | None = None
        self._raw_head: Head | None = None
        self._cache: MemoryCache | None = None
        self._shaped_head: Head | None = None
        self._source = model.config.name_or_path
        self.name = name
        self.path = self._find_path()

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | Path,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "auto",
        revision: str | None = None,
        trust_remote_code: bool = False,
        device_map: str | dict[str, Any] | None = None,
        load_in_4bit: bool = False,
        quantization_config: Any = None,
        **options: Any,
    ) -> "RewardModel":
        """Load a checkpoint or a LoRA adapter. `options` are those of the constructor.

        Args:
            device_map: as in `transformers`. "auto" spreads a model that is too large for one GPU over all of them.
            load_in_4bit: quantise the base as TRL's `--load_in_4bit` does. A QLoRA adapter was trained over that.
            quantization_config: any other quantisation, as in `transformers`.
        """
        name = str(name_or_path)
        tokenizer = load_tokenizer(name, revision, trust_remote_code)
        loading = {"dtype": dtype, "revision": revision, "trust_remote_code": trust_remote_code}
        placed = placement(device, device_map, quantization_config or (four_bits(dtype) if load_in_4bit else None))
        model = load_classifier(name, tokenizer, **loading, **placed)
        if not trust_remote_code:
            hint_own_code(name, model)
        notes = CheckpointNotes.find(name, revision)
        return cls.with_notes(
            model if placed else model.to(device or default_device()), tokenizer, name, notes, **options
        )

    @classmethod
    def with_notes(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        source: str,
        notes: CheckpointNotes | None,
        **options: Any,
    ) -> "RewardModel":
        """Wrap a model that was loaded from `source`, with what its checkpoint's notes say."""
        if notes:
            options = {"style": notes.style, "append_eos": notes.append_eos, "text_pair": notes.text_pair} | options
            options.setdefault("reasoning", notes.reasoning)
            if options.get("head") is None:
                options["head"] = notes.head
        elif not options.keys() & {"text_pair", "style"}:
            hint_text_pair(source, tokenizer)
        options.setdefault("name", Path(source).resolve().name)
        reward = cls(model, tokenizer, **options)
        reward._source = source
        if notes:
            notes.origin.warn_if_changed(reward.origin)
            reward.penalty, reward.shapings, reward._offset = notes.penalty, notes.shapings, notes.offset
            reward.trained_perturbations = notes.trained_perturbations
            reward._raw_head = Head(torch.tensor(notes.raw_weight), notes.raw_bias) if notes.raw_weight else None
            require_features(notes.penalty.features_to_supply if notes.penalty else [])
        return reward

    @property
    def head(self) -> Head:
        """What turns `states` into scores."""
        if not self.path.linear_head:
            return Head(self._mix, None)
        return self._shaped_head or Head.of(self.model, self._mix)

    @property
    def raw(self) -> "RewardModel":
        """This model as it was before any shaping."""
        return self._changed(_shaped_head=self._raw_head, penalty=None, shapings=())

    @property
    def origin(self) -> Origin:
        return replace(Origin.of(self.model, self.tokenizer), model=self._source)

    @property
    def identity(self) -> str:
        """A hash of everything that decides a score, for stages and resuming."""
        encoder, head = self.encoder, self.head
        reading = encoder.style, encoder.append_eos, encoder.text_pair, self.max_length, self.overlong
        model = ModelIdentity.of_loaded(self.model, self.tokenizer)
        chosen: list[Any] = [self._chosen_head] if self._chosen_head else []
        chosen += [] if encoder.reasoning == "template" else [encoder.reasoning]
        return fingerprint(vars(model), head.weight.tolist(), head.bias, self.penalty, reading, *chosen)

    @property
    def style(self) -> Style:
        """How this model reads an exchange that is given as plain strings."""
        return self.encoder.style_for("")

    @property
    def conversation_style(self) -> Style:
        return self.encoder.conversation_style

    @property
    def has_states(self) -> bool:
        return self.path.linear_head

    def style_for(self, prompt: Text) -> Style:
        return self.encoder.style_for(prompt)

    def evaluate(self, texts: Exchanges) -> Scored:
        states = self.states(texts.prompts, texts.completions, row_arguments(texts.columns, len(texts)))
        return Scored(self.head(states).double().numpy(), states=states)

    def scored(self, texts: Exchanges) -> Scored:
        # The processes share out the batches, where another kind of reward leaves all to the main one.
        return self.evaluate(self._with_columns(texts))

    def score(
        self, prompts: Sequence[Text], completions: Sequence[Text], arguments: Arguments = None, **columns: Any
    ) -> Tensor:
        """One float32 reward for each prompt and completion. `arguments` go to the chat template, row by row."""
        arguments = arguments or (row_arguments(columns, len(prompts)) if columns else None)
        return self.score_states(self.states(prompts, completions, arguments), prompts, completions)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
        """TRL's reward function. A missing score is None, which TRL leaves out of its group's baseline."""
        arguments = row_arguments(columns, len(prompts))
        return [None if score.isnan() else score.item() for score in self.score(prompts, completions, arguments)]

    def states(self, prompts: Sequence[Text], completions: Sequence[Text], arguments: Arguments = None) -> Tensor:
        """The head's input for each text, shape [texts, hidden], on the CPU. With no linear head, the outputs."""
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise ConfigError("Pass a list of prompts and a list of completions, of the same length.")
        hint_chat_style(self._source, self.encoder, prompts)
        return self.states_of_ids(self.encoder.encode(prompts, completions, arguments))

    def states_of_ids(self, rows: Sequence[Ids]) -> Tensor:
        """Each distinct row is computed once. A row that cannot be scored is NaN."""
        keys = [tuple(self._fit_context(ids)) for ids in rows]
        distinct = list(dict.fromkeys(filter(None, keys)))
        width = head_layer(self.model)[1].in_features if self.path.linear_head else len(self._mix)
        states = torch.full((len(distinct) + 1, width), torch.nan)
        new = []
        for row, ids in enumerate(distinct):
            if self._cache and (known := self._cache.get(ids)) is not None:
                states[row] = known
            else:
                new.append(row)
        if self.sharded:
            new = _missing_anywhere(distinct, new)
        if new:
            states[new] = self._compute([distinct[row] for row in new])
        if self._cache and new:
            self._cache.add([distinct[row] for row in new], states[new], store=is_main() or not self.sharded)
        position = {ids: row for row, ids in enumerate(distinct)}
        return states[[position.get(ids, -1) for ids in keys]]

    def score_states(self, states: Tensor, prompts: Sequence[Text], completions: Sequence[Text]) -> Tensor:
        """Finish scoring from `states`, which any reward model with the same backbone may have computed."""
        scores = self.head(states)
        if not self.penalty:
            return scores
        with using_features(self._features):
            return torch.from_numpy(self.penalty(scores.numpy(), prompts, completions)).float()

    def shaped(self, head: Head, penalty: Penalty | None, recipe: Recipe) -> "RewardModel":
        """A reward model with another head and penalty. It shares this one's backbone, and leaves it unchanged."""
        shaped = super().with_penalty(penalty, recipe)
        if not self.path.linear_head:
            if head.bias is not None or not torch.equal(head.weight, self._mix):
                self.require_linear_head()
            return shaped
        stored = head.stored_as(head_layer(self.model)[1].weight.dtype)
        # The spec names the checkpoint, which has the old head.
        return shaped._changed(_shaped_head=stored, _raw_head=self._raw_head or self.head, spec=None)

    def with_penalty(self, penalty: Penalty | None, recipe: Recipe) -> "RewardModel":
        return self.shaped(self.head, penalty, recipe)

    def require_linear_head(self) -> None:
        if not self.path.linear_head:
            raise ConfigError(
                "This model's forward changes its head's output, so projection and LEACE cannot edit that head. "
                'Use the method "penalty", on a feature of the answer.'
            )

    def with_cache(self, cache: MemoryCache | None) -> "RewardModel":
        # A cache on disk holds the head's inputs, under a key that leaves out the head and what follows it.
        return self._changed(_cache=cache if self.path.linear_head or cache is None else MemoryCache())

    def with_disk_cache(self, folder: str | Path | None = None) -> "RewardModel":
        return self.with_cache(StateCache(self.model, folder))

    def without_cache(self) -> "RewardModel":
        return self.with_cache(None)

    def reading_plain_strings(self) -> "RewardModel":
        if self.encoder.style or not self.tokenizer.chat_template:
            return self
        hint_chat_style(self._source, self.encoder, [""])
        return self.with_style("plain")

    def with_style(self, style: Style) -> "RewardModel":
        return self._changed(encoder=replace(self.encoder, style=style))

    def across_processes(self) -> "RewardModel":
        """A reward model that shares out its scoring. Every process must then score the same texts, in step."""
        join()
        return self._changed(sharded=True)

    def for_probes(self) -> "RewardModel":
        """For probing: a text that is too long gets no score, and one that comes again is not computed again."""
        return self._changed(overlong="missing", overlong_count=0, _cache=self._cache or MemoryCache())

    def save_pretrained(self, folder: str | Path) -> None:
        """Save an ordinary checkpoint, with any adapter merged and the shaped head in place."""
        self.check_destination(folder)
        notes = CheckpointNotes(
            origin=self.origin,
            style=self.encoder.style,
            append_eos=self.encoder.append_eos,
            text_pair=self.encoder.text_pair,
            penalty=self.penalty,
            offset=self._offset,
            shapings=self.shapings,
            raw_weight=tuple(self._raw_head.weight.tolist()) if self._raw_head else (),
            raw_bias=self._raw_head.bias if self._raw_head else None,
            trained_perturbations=self.trained_perturbations,
            head=None if self.path.linear_head else self._chosen_head,
            reasoning=self.encoder.reasoning,
        )
        save_checkpoint(folder, self.model, self.tokenizer, self.head if self.path.linear_head else None, notes)

    def check_destination(self, folder: str | Path) -> None:
        """Saving replaces the folder whole, so it may hold neither the source nor anything but a checkpoint of ours."""
        check_destination(folder, [self._source, self.model.config.name_or_path])

    @property
    def _separator(self) -> int | None:
        return self.tokenizer.sep_token_id if self.encoder.text_pair else None

    def _find_path(self) -> ScoringPath:
        rows = replace(self.encoder, style=None).encode(PROMPTS, ANSWERS)
        # Short enough for any context, and to stay on one side of LongRoPE's threshold.
        limit = min(filter(None, (self.max_length, *longrope_thresholds(self.model.config))), default=None)
        path = find_scoring_path(
            self.model, [row[:limit] for row in rows], self._mix, self._separator, self.skip_padding
        )
        for consequence in path.limits():
            warn_once(f"{self._source or type(self.model).__name__}: {consequence}")
        return path

    def _compute(self, rows: Sequence[Sequence[int]]) -> Tensor:
        options: Any = {"batch_size": self.batch_size, "separator": self._separator, "pack": self.skip_padding}
        return compute_states(self.model, rows, self.path, sharded=self.sharded, **options)

    def _before_penalty(self, scored: Scored) -> np.ndarray:
        """Any reward model with the same backbone may have made `scored`."""
        return scored.values if scored.states is None else self.head(scored.states).double().numpy()

    def _fit_context(self, ids: Ids) -> Ids:
        if self.max_length is None or len(ids) <= self.max_length:
            return ids
        if not self.overlong_count:
            outcome = "are scored on their end" if self.overlong == "keep_end" else "get no score"
            logger.warning("Texts over %d tokens %s.", self.max_length, outcome)
        self.overlong_count += 1
        return self.encoder.keep_end(ids, self.max_length) if self.overlong == "keep_end" else []


def _missing_anywhere(rows: Sequence[tuple[int, ...]], missing: list[int]) -> list[int]:
    """The rows that some process's cache lacks."""
    found = from_each((hash(tuple(rows)), missing))
    if len({key for key, _ in found}) > 1:
        raise ConfigError("After across_processes(), every process must score the same texts, and these differ.")
    return sorted({row for _, own in found for row in own})
