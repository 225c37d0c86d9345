"""The reward model's card, written whenever the model is saved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback

from robust_rlhf.memorization.estimate import estimate_memorization
from robust_rlhf.memorization.metadata import Roles
from robust_rlhf.memorization.results import MemorizationResult
from robust_rlhf.report.card import CARD_FILE, FACTS_FILE, CardFacts, fit_to_publish, hub_name, write_card
from robust_rlhf.storage import read_json
from robust_rlhf.trainers.memorization_callback import MemorizationCallback
from robust_rlhf.trainers.memorization_summary import summarise
from robust_rlhf.trainers.options import features_of, may_quote
from robust_rlhf.trainers.pair_trainer import PairTrainer
from robust_rlhf.trainers.stopping import MemorizationStop
from robust_rlhf.trainers.tracking import log_memorization

_SUMMARISED = 2000


class CardWriter(PairTrainer):
    """A mixin that stands before `RewardTrainer`.

    Attributes:
        repairs: what was done to the pairs before the trainer saw them, for the card. Append each `Remedy`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.repairs: list[object] = []
        self._summary: tuple[tuple[int, int], MemorizationResult | None] | None = None
        self._carded: dict[Path, int] = {}
        self.add_callback(_AtTheEnds(self))

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        folder = output_dir or self.args.output_dir
        # Saving an adapter leaves a blank form where there was no card, and that is not worth keeping.
        had_card = Path(folder, CARD_FILE).exists()
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            write_card(folder, self._card_facts(folder), keep_text=had_card)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """TRL writes its own card anew at each checkpoint, and before a push. It would link a local path."""
        super().create_model_card(model_name, hub_name(dataset_name), *args, **kwargs)
        if self.is_world_process_zero():
            write_card(self.args.output_dir, self._card_facts(self.args.output_dir))

    def _card_facts(self, folder: str) -> CardFacts:
        summary, file = self._memorization(), Path(folder, FACTS_FILE).resolve()
        published = fit_to_publish(summary, self.options.show_training_text) if summary else None
        facts = CardFacts(self._base_model, published, repairs=[*map(str, self.repairs), *self._own_repairs()])
        if self._carded.get(file) == self.state.global_step and file.exists():
            # What `update_card` has added since is about these same weights.
            added = read_json(file, CardFacts)
            explained = added.memorization if added.memorization and added.memorization.drivers else published
            repairs = list(dict.fromkeys([*added.repairs, *facts.repairs]))
            facts = replace(added, memorization=explained, repairs=repairs)
        self._carded[file] = self.state.global_step
        return facts

    def _own_repairs(self) -> list[str]:
        repairs = []
        if isinstance(self.train_dataset, Dataset) and "pair_weight" in self.train_dataset.column_names:
            weighted = sum(weight not in (1, None) for weight in self.train_dataset["pair_weight"][:])
            repairs += [f"pair weights: {weighted:,} pairs count for other than 1"] if weighted else []
        if self.offset:
            listed = ", ".join(f"{name} {logits:+.2f}" for name, logits in self.offset.coefficients.items())
            repairs.append(f"shortcut offset, in logits for each unit of gap: {listed}")
        repairs += [f"augmentation: {name}, {ratio:g} for each pair" for name, ratio in self.augmentation.items()]
        if (stop := self.callback_of(MemorizationStop)) and stop.stopped_at:
            repairs.append(f"stopped at step {stop.stopped_at} of {self.state.max_steps}, as memorization took over")
        return repairs

    def _memorization(self) -> MemorizationResult | None:
        """One checkpoint asks twice. The final pass changes the history without a step, but adds a log."""
        moment = self.state.global_step, len(self.state.log_history)
        if self._summary is None or self._summary[0] != moment:
            self._summary = moment, self._summarise()
        return self._summary[1]

    def _summarise(self) -> MemorizationResult | None:
        callback = self.callback_of(MemorizationCallback)
        if callback is None or not len(callback.history) or (history := callback.table())["tie"].all():
            return None
        pairs = self.train_dataset if isinstance(self.train_dataset, Dataset) else None
        roles = Roles() if pairs is None else Roles.find(pairs.column_names)
        # These are the very pairs, though as the trainer has prepared them.
        scores = replace(estimate_memorization(history), witnesses=())
        return summarise(pairs, scores, roles, self._base_model, _SUMMARISED, features_of(self.args))

    @property
    def _base_model(self) -> str:
        return self.accelerator.unwrap_model(self.model).config.name_or_path


class _AtTheEnds(TrainerCallback):
    def __init__(self, trainer: CardWriter) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._summary, self.trainer._carded = None, {}

    def on_train_end(self, args: Any, state: Any, *other: Any, **kwargs: Any) -> None:
        if "wandb" in args.report_to and state.is_world_process_zero and (summary := self.trainer._memorization()):
            log_memorization(summary, may_quote(args), **{"train/global_step": state.global_step})
