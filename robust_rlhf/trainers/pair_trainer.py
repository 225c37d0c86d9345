"""What the reward and DPO trainers share: watching each pair, and the one pair loss."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import torch
from accelerate.utils import gather_object, send_to_device
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import PreTrainedTokenizerBase, TrainingArguments

from robust_rlhf.auditing.offset import Offset
from robust_rlhf.errors import ConfigError, TrainingError
from robust_rlhf.progress import track
from robust_rlhf.scoring.batching import evaluating
from robust_rlhf.trainers import preparation
from robust_rlhf.trainers.augmenting import AugmentingCollator, parse_sources
from robust_rlhf.trainers.callbacks.memorization import MemorizationCallback, MemorizationStop
from robust_rlhf.trainers.callbacks.monitor import (
    MARGIN,
    Monitor,
    PairMetrics,
    PairMonitor,
    ScoredBatch,
    attach_monitors,
)
from robust_rlhf.trainers.callbacks.shortcuts import ShortcutCallback
from robust_rlhf.trainers.collator import PAIRS_KEY, PairCollator, PairRows
from robust_rlhf.trainers.hooks import hooks_of
from robust_rlhf.trainers.options import PairOptions, features_of
from robust_rlhf.trainers.preparation import (
    OFFSET_COLUMN,
    REQUIRED_COLUMN,
    Pairs,
    as_dataset,
    in_trl_form,
    require_usable_weights,
)
from robust_rlhf.trainers.speed import PlannedSteps

logger = logging.getLogger(__name__)


def pair_loss(margins: Tensor, *, tie: Tensor, required: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """The loss of each pair. All arguments have shape [pairs].

    A preference costs -log sigmoid(margin + offset - required), where `required` is TRL's `margin` column. A tie
    costs the mean of that loss for both orders, with no required margin, which is least at margin + offset = 0.
    """
    if any(tensor.shape != (len(margins),) for tensor in (margins, tie, required, offset, weight)):
        raise ValueError("pair_loss takes one value a pair; other shapes would broadcast silently.")
    logits = margins.float() + offset
    tied = -(logsigmoid(logits) + logsigmoid(-logits)) / 2
    return weight * tied.where(tie, -logsigmoid(logits - required))


T = TypeVar("T")


class PairTrainer(PlannedSteps):
    """A mixin that stands before a TRL trainer of pairs.

    Attributes:
        dropped: for each dataset, how many pairs of each source were over `max_length`.
        offset: the fitted shortcut offset, if one was asked for.
        injector: the `AugmentingCollator`, if there is one.
    """

    option_class: ClassVar[type[PairOptions]] = PairOptions
    # What TRL logs the margin and the accuracy as.
    metric_names: ClassVar[tuple[str, str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.dropped: dict[str, dict[str, int]] = {}
        self.offset: Offset | None = None
        self.injector: AugmentingCollator | None = None
        kwargs |= {name: as_dataset(kwargs[name]) for name in ("train_dataset", "eval_dataset") if name in kwargs}
        injectors = [given for given in (*args, *kwargs.values()) if isinstance(given, AugmentingCollator)]
        super().__init__(*map(_padding_only, args), **{name: _padding_only(given) for name, given in kwargs.items()})
        shown = [*self.stock_columns(), "pair_id", "tie"] if self.args.remove_unused_columns else None
        self.data_collator: Any = PairCollator(self.data_collator, shown)
        options = self.options
        attach_monitors(self)
        self.add_callback(PairMetrics(*self.metric_names))
        if options.watch_memorization and not self.callback_of(MemorizationCallback):
            self.add_callback(MemorizationCallback(final_sample=options.watch_final_pairs))
        if options.watch_shortcuts and not self.callback_of(ShortcutCallback):
            self.add_callback(ShortcutCallback(columns=options.watch_columns or (), probes=options.watch_probes or ()))
        if options.stop_on_memorization and not self.callback_of(MemorizationStop):
            self.add_callback(MemorizationStop())
        if options.augment:
            injectors.append(AugmentingCollator(*parse_sources(options.augment)))
        for injector in injectors:
            injector.attach(self)

    @property
    def options(self) -> Any:
        return self.option_class.of(self.args)

    @property
    def augmentation(self) -> dict[str, float]:
        """For each method whose pairs are injected, how many for each original pair."""
        return self.injector.methods if self.injector else {}

    def callback_of(self, kind: type[T]) -> T | None:
        return next((callback for callback in self.callback_handler.callbacks if isinstance(callback, kind)), None)

    def inject_with(self, injector: AugmentingCollator) -> None:
        if self.injector:
            raise ConfigError("Name all the sources in one place: `augment`, or one AugmentingCollator.")
        self.injector = injector
        self.data_collator.collator = injector.collator or self.data_collator.collator

    def tokenize_pairs(
        self, pairs: Pairs, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments, name: str
    ) -> Pairs:
        """Add token ids, and drop the pairs that are too long."""
        raise NotImplementedError

    def batch_margins(self, inputs: dict[str, Any]) -> Tensor:
        """The margins of a collated batch, with nothing logged."""
        raise NotImplementedError

    def prepare_pairs(
        self, pairs: Pairs, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments, name: str
    ) -> Pairs:
        if getattr(pairs, "format", {}).get("type") in ("torch", "numpy"):
            # As tensors, equal pair ids would not be the same key.
            pairs = pairs.with_format(None)
        pairs = preparation.with_pair_ids(in_trl_form(pairs, name))
        if isinstance(pairs, Dataset) and "pair_weight" in pairs.column_names:
            require_usable_weights(pairs.select_columns(["pair_id", "pair_weight"]))
        prepared = self.tokenize_pairs(pairs, tokenizer, args, name)
        if isinstance(pairs, Dataset):
            self.dropped[name] = preparation.count_dropped(pairs, prepared, name, args.max_length)
            preparation.report_same_tokens(prepared, name)
        elif args.max_length is not None:
            logger.warning("The %s data is streamed, so pairs over max_length are dropped without a count.", name)
        if scale := PairOptions.of(args).margin_scale:
            prepared = preparation.with_required_margin(prepared, scale, needed=name == "train")
        if name == "train" and (names := PairOptions.of(args).shortcut_offset):
            prepared, self.offset = preparation.with_offset(prepared, names, features_of(args))
            logger.info("Shortcut offset, in logits for each unit of gap: %s", self.offset.coefficients)
        return prepared

    def sample_rows(self) -> list[dict[str, Any]]:
        return preparation.sample_rows(self.train_dataset, 1000)

    def add_callback(self, callback: Any) -> None:
        super().add_callback(callback)
        if isinstance(callback, Monitor):
            callback.attach(self)

    def needs_pair_loss(self, pairs: PairRows) -> bool:
        weighted = self.injector is not None or pairs.uses("pair_weight")
        shifted = pairs.uses(OFFSET_COLUMN) or pairs.uses(REQUIRED_COLUMN)
        return weighted or shifted or any(row.get("tie") for row in pairs.rows)

    def pair_losses(self, pairs: PairRows, margins: Tensor, required: Tensor | None = None) -> Tensor:
        """Each pair's loss."""
        # Streamed and injected pairs are first seen here.
        require_usable_weights(pairs.rows)
        device = margins.device
        tie = pairs.column("tie", 0, device).bool()
        return pair_loss(
            margins,
            tie=tie,
            required=pairs.column(REQUIRED_COLUMN, 0, device) + (0 if required is None else required),
            offset=pairs.column(OFFSET_COLUMN, 0, device) * self.model.training,
            weight=pairs.scale
            * pairs.column("pair_weight", 1, device)
            * torch.where(tie, self.options.tie_weight, 1.0),
        )

    def record_batch(
        self, pairs: PairRows, per_pair: Mapping[str, Tensor], tokens: Mapping[str, Tensor] | None = None
    ) -> None:
        """Show the monitors a batch, with the means that TRL has just noted. A loss that is not finite stops training.

        Args:
            per_pair: `loss`, `MARGIN`, and what else is known for each pair, by TRL's name for its mean.
            tokens: for TRL's means over tokens, how many each pair gave. Its other means are taken to be over pairs.
        """
        means, step = self.take_batch_metrics(), self.state.global_step + 1
        # TRL has just brought its means to the host. If they are finite, there is no need to wait for the device again.
        shifts = np.ravel([pairs.values(name, 0) for name in (REQUIRED_COLUMN, OFFSET_COLUMN, "margin")])
        if per_pair and not np.isfinite([*means.values(), *shifts]).all():
            finite = (per_pair["loss"].isfinite() & per_pair[MARGIN].isfinite()).tolist()
            if ids := [row["pair_id"] for row, fine in zip(pairs.rows, finite, strict=True) if not fine]:
                raise TrainingError(
                    f"The loss is not finite at step {step}, for the pairs with pair_id {ids}. "
                    "Check their text and margin; if it is the whole batch, lower the learning rate or leave fp16."
                )
        values = {name: value.detach() for name, value in per_pair.items()}
        light = replace(pairs, tokenised=(), plan=None)
        batch = ScoredBatch(light, step, self._unrepeated_rows(pairs.originals), values, means, tokens or {})
        for monitor in hooks_of(self).monitors:
            if isinstance(monitor, PairMonitor):
                monitor.observe(batch, self.model.training)

    def measure_margins(self, pairs: Dataset) -> pd.DataFrame:
        """`pair_id`, `tie` and the present `margin` of prepared pairs. Every process must call it."""
        size, ranks = self.args.per_device_eval_batch_size, self.accelerator.num_processes
        lengths = pairs.with_format("arrow")["chosen_ids"][:]
        order = pc.sort_indices(pc.list_value_length(lengths)).to_pylist()
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        # Sharded weights need the same number of passes on every process.
        batches += batches[:1] * (-len(batches) % ranks)
        found = []
        with evaluating(self.model):
            for rows in track(batches[self.accelerator.process_index :: ranks], "Scoring seen pairs"):
                inputs = send_to_device(self.data_collator([pairs[row] for row in rows]), self.accelerator.device)
                scored = zip(inputs.pop(PAIRS_KEY).rows, self.batch_margins(inputs).tolist(), strict=True)
                found += [(row["pair_id"], bool(row.get("tie")), margin) for row, margin in scored]
        return pd.DataFrame(gather_object(found), columns=["pair_id", "tie", "margin"]).drop_duplicates("pair_id")

    def _unrepeated_rows(self, size: int) -> int:
        """accelerate fills an uneven last batch with repeats. This many of this process's rows are not repeats."""
        loader = self.accelerator.gradient_state
        # The trainer fetches all the batches of a step first, so the loader ends before the last of them is run.
        last = loader.end_of_dataloader and (loader.sync_gradients or not self.model.training)
        if self.accelerator.num_processes == 1 or not last or loader.remainder <= 0:
            return size
        return max(0, min(size, loader.remainder - self.accelerator.process_index * size))


def _padding_only(argument: Any) -> Any:
    """TRL is given the collator that an `AugmentingCollator` wraps, or None to make its own."""
    return argument.collator if isinstance(argument, AugmentingCollator) else argument
