"""`RewardModel`: the one path from text to reward, and saving it as an ordinary checkpoint."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, Unpack

import numpy as np
import torch
from peft import PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from robust_rlhf.errors import ConfigError
from robust_rlhf.features.surface import FeatureSet, GivenFeatures
from robust_rlhf.flags import Count, checked
from robust_rlhf.io.storage import atomic, fingerprint
from robust_rlhf.io.workspace import is_empty, is_ours
from robust_rlhf.scoring.as_trained import EncodedReward, Overlong, encoder_as_trained
from robust_rlhf.scoring.batching import longrope_thresholds
from robust_rlhf.scoring.encoding import Ids, Reasoning, context_length
from robust_rlhf.scoring.head import (
    ANSWERS,
    PROMPTS,
    Head,
    HeadChoice,
    ScoringPath,
    find_scoring_path,
    head_layer,
    output_weights,
)
from robust_rlhf.scoring.identity import ModelIdentity
from robust_rlhf.scoring.loading import default_device, four_bits, load_classifier, load_tokenizer, placement
from robust_rlhf.scoring.notes import NOTES_FILE, CheckpointNotes, Origin, Penalty, Recipe
from robust_rlhf.scoring.processes import all_gather, is_main
from robust_rlhf.scoring.reward import Exchanges, Scored, Usage
from robust_rlhf.scoring.sharding import gather_full_model
from robust_rlhf.scoring.states import StateCache, compute_states
from robust_rlhf.text.conversation import Style

_TRAINING = ("training_args.bin", "*.parquet", "stage.json", "checkpoint-*")


def save_checkpoint(
    folder: str | Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    head: Head | None,
    notes: CheckpointNotes,
) -> None:
    """Any adapter is merged. `head`, if given, takes the place of the model's own, however many outputs that has."""
    if any(weight.is_meta for weight in model.parameters()):
        raise ConfigError(
            "Part of this model is offloaded, so it cannot be saved. Load it with more GPUs, or on the CPU."
        )
    if isinstance(model, PeftModel):
        model = _merged(copy.deepcopy(model))
    weights, needs_us = model.state_dict(), notes.penalty is not None
    if head is not None:
        name, layer = head_layer(model)
        weights[f"{name}.weight"] = head.weight[None].to(layer.weight.dtype)
        if head.bias is not None:
            weights[f"{name}.bias"] = torch.tensor([head.bias], dtype=layer.weight.dtype)
            # A decoder's head has no bias in `transformers`.
            needs_us |= name == "score"
    # Under another file name, the weights are refused by a loader that would give other scores.
    notes = replace(notes, variant="robust_rlhf" if needs_us else None)
    with atomic(folder) as draft:
        model.save_pretrained(draft, state_dict=weights, variant=notes.variant)
        if head is not None and layer.out_features > 1:
            config = copy.deepcopy(model.config)
            config.num_labels, config.problem_type = 1, None
            config.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        notes.save(draft)


def _merged(model: PreTrainedModel) -> Any:
    """A quantised base is saved at full size. Rounded to four bits again, the merged weights would lose the adapter."""
    if getattr(model, "is_quantized", False):
        config, weights = model.active_peft_config, get_peft_model_state_dict(model, adapter_name=model.active_adapter)
        with torch.random.fork_rng(devices=[]):
            model = get_peft_model(model.unload().cpu().dequantize(), config)
        set_peft_model_state_dict(model, weights)
    return model.merge_and_unload()


def check_destination(folder: str | Path, sources: Sequence[str]) -> None:
    target = Path(folder).resolve()
    if any(Path(name).exists() and Path(name).resolve().is_relative_to(target) for name in sources if name):
        raise ConfigError(f"{folder} holds the source checkpoint, which is never overwritten. Choose another folder.")
    # A training's folder is ours too, but holds more than the model.
    is_saved_model = (target / NOTES_FILE).exists() and not any(any(target.glob(name)) for name in _TRAINING)
    if target.exists() and not (is_empty(target) or (is_saved_model and is_ours(target))):
        raise ConfigError(f"{folder} already holds other files. Choose a new or empty folder.")


class RewardModel(EncodedReward):
    """A sequence classifier, as a scorer and as a TRL reward function.

    It is not an `nn.Module`, because GRPO would then call the backbone itself, with other tokens and no penalty.
    Each process holds the whole model: of one that ZeRO-3 or FSDP has sharded, all processes together take a copy.

    Args:
        model, tokenizer: a loaded classifier and its tokenizer. `from_pretrained` loads both.
        batch_size: how many texts are read at once. On a GPU, more if they have under 512 tokens each. A batch that
            does not fit in memory is read in halves.
        max_length: the most tokens to read. The default is the model's context.
        overlong: a longer text loses the start of its prompt, or with "missing" gets no score. An answer is never cut,
            so one that does not fit has no score. `overlong_count` counts the longer texts.
        style, append_eos, text_pair, reasoning: see `TextEncoder`. By default, each is as the model was trained.
        name: what TRL calls this reward in its metrics. `from_pretrained` uses the checkpoint's.
        skip_padding: pack each batch, and compute a shared prompt once, where that gives the same result.
        head: for a model with several outputs, the index or label of one, or weights (a list, or a dict by label).
        features: features of your own, for a saved penalty to measure.
        notes: what our checkpoint says beyond its weights. `from_pretrained` finds them.

    Examples:
        ```python
        reward = RewardModel.from_pretrained("out/rm")
        reward.score(["Is it far?"], [" No, it is ten minutes on foot."])
        ```
    """

    is_model = True

    @checked
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        batch_size: Count = 16,
        max_length: Annotated[int, Field(ge=2)] | None = None,
        overlong: Overlong = "keep_end",
        style: Style | None = None,
        append_eos: bool | None = None,
        text_pair: bool | None = None,
        name: str = "reward_model",
        skip_padding: bool = True,
        head: HeadChoice | None = None,
        reasoning: Reasoning | None = None,
        notes: CheckpointNotes | None = None,
        features: GivenFeatures | None = None,
    ) -> None:
        head = notes.head if notes and head is None else head
        self._mix = output_weights(model, head)
        self._chosen_head = None if head is None else tuple(self._mix.tolist())
        self.model = gather_full_model(model)
        self.tokenizer, self.name, self.overlong = tokenizer, name, overlong
        self.batch_size, self.skip_padding = batch_size, skip_padding
        self.encoder = encoder_as_trained(
            model.config, tokenizer, notes, style=style, append_eos=append_eos, text_pair=text_pair, reasoning=reasoning
        )
        self.max_length = min(filter(None, (max_length, context_length(model.config))), default=None)
        self.feature_set = FeatureSet.of(features)
        self._offset: dict[str, float] | None = None
        self._raw_head: Head | None = None
        self._cache: StateCache | None = None
        self._shaped_head: Head | None = None
        self._source = model.config.name_or_path
        self.path = self._find_path()
        self.has_states = self.path.linear_head
        if notes:
            notes.origin.warn_if_changed(self.origin)
            self.penalty, self.shapings, self._offset = notes.penalty, notes.shapings, notes.offset
            self.trained_perturbations = notes.trained_perturbations
            self._raw_head = Head(torch.tensor(notes.raw_weight), notes.raw_bias) if notes.raw_weight else None
            self.feature_set.require(notes.penalty.features_to_supply if notes.penalty else [])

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
        options = {"name": Path(name).resolve().name, "notes": CheckpointNotes.find(name, revision)} | options
        reward = cls(model if placed else model.to(device or default_device()), tokenizer, **options)
        reward._source = name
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
        chosen += ["ends_at_eos"] if encoder.ends_at_eos else []
        return fingerprint(vars(model), head.weight.tolist(), head.bias, self.penalty, reading, *chosen)

    def evaluate(self, texts: Exchanges) -> Scored:
        states = self.states_of_ids(self.token_ids(texts))
        return Scored(self.head(states).double().numpy(), states=states, overlong=states[:, 0].isnan().numpy())

    def scored(self, texts: Exchanges) -> Scored:
        # The processes share out the batches, where another kind of reward leaves all to the main one.
        return self.evaluate(self._with_columns(texts))

    def states_of_ids(self, rows: Sequence[Ids]) -> Tensor:
        """The head's input on the CPU, or with no linear head the outputs. An empty row's is NaN."""
        keys = list(map(tuple, rows))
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
        if unknown := [distinct[row] for row in new]:
            how: Any = {"batch_size": self.batch_size, "separator": self.encoder.separator, "pack": self.skip_padding}
            states[new] = compute_states(self.model, unknown, self.path, sharded=self.sharded, **how)
            if self._cache:
                self._cache.add(unknown, states[new], store=is_main() or not self.sharded)
        position = {ids: row for row, ids in enumerate(distinct)}
        return states[[position.get(ids, -1) for ids in keys]]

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

    def using(self, **usage: Unpack[Usage]) -> Self:
        other = super().using(**usage)
        if (cache := usage.get("cache")) is False:
            other._cache = None
        elif cache and self.path.linear_head:
            # The key on disk leaves out the head and what follows it, so only the head's inputs may be kept there.
            other._cache = StateCache(self.model, None if cache is True else cache)
        elif cache or usage.get("probing"):
            other._cache = self._cache or StateCache()
        return other

    def save_pretrained(self, folder: str | Path) -> None:
        """Save an ordinary checkpoint, with any adapter merged and the shaped head in place."""
        self.check_destination(folder)
        notes = CheckpointNotes(
            origin=self.origin,
            penalty=self.penalty,
            offset=self._offset,
            shapings=self.shapings,
            raw_weight=tuple(self._raw_head.weight.tolist()) if self._raw_head else (),
            raw_bias=self._raw_head.bias if self._raw_head else None,
            trained_perturbations=self.trained_perturbations,
            head=None if self.path.linear_head else self._chosen_head,
            **self.encoder.reading,
        )
        save_checkpoint(folder, self.model, self.tokenizer, self.head if self.path.linear_head else None, notes)

    def check_destination(self, folder: str | Path) -> None:
        """Saving replaces the folder whole, so it may hold neither the source nor anything but a checkpoint of ours."""
        check_destination(folder, [self._source, self.model.config.name_or_path])

    def _find_path(self) -> ScoringPath:
        rows = self.encoder.encode(PROMPTS, ANSWERS)
        # Short enough for any context, and to stay on one side of LongRoPE's threshold.
        limit = min(filter(None, (self.max_length, *longrope_thresholds(self.model.config))), default=None)
        rows = [row[:limit] for row in rows]
        return find_scoring_path(self.model, rows, self._mix, self.encoder.separator, self.skip_padding)

    def _before_penalty(self, scored: Scored) -> np.ndarray:
        """Any reward model with the same backbone may have made `scored`."""
        return scored.values if scored.states is None else self.head(scored.states).double().numpy()


def _missing_anywhere(rows: Sequence[tuple[int, ...]], missing: list[int]) -> list[int]:
    """The rows that some process's cache lacks."""
    found = all_gather((hash(tuple(rows)), missing))
    if len({key for key, _ in found}) > 1:
        raise ConfigError("After across_processes(), every process must score the same texts, and these differ.")
    return sorted({row for _, own in found for row in own})
