"""What a repair can use: a run's data, its baseline and its diagnosis. It builds each arm from its repairs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf.columns import plain_name, sided_columns
from robust_rlhf.data.pairs import decided
from robust_rlhf.data.questions import Question, at_most, builtin_questions
from robust_rlhf.data.samples import SamplePool
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.marks import Mark, is_mark_name
from robust_rlhf.features.surface import active_marks, feature_names
from robust_rlhf.memorization.metadata import Roles
from robust_rlhf.pipeline.repairs.base import Candidate, Repair
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.pipeline.shape import MAX_FIT_PAIRS
from robust_rlhf.pipeline.shaping_evidence import Evidence
from robust_rlhf.pipeline.stages import load_trained, train_reward_model
from robust_rlhf.report.card import update_card
from robust_rlhf.report.results import ShapeResult, TrainingResult
from robust_rlhf.rewards.calls import CallBudget
from robust_rlhf.rewards.spec import as_reward
from robust_rlhf.scoring.checkpoint_metadata import Recipe
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.penalty import Curve, Penalty
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.scoring.texts import TextStates
from robust_rlhf.shaping.calibration import Shortcuts, probe
from robust_rlhf.shaping.shaper import Shaper
from robust_rlhf.shortcuts.audit import AuditResult, audit
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

_UNREPORTED: dict[str, Any] = {"report_to": [], "push_to_hub": False, "watch_shortcuts": False}


class RepairContext:
    """What the repairs of one run share: the pairs, the baseline, and the settings with which it was trained.

    `sample` gives the policy's answers to validation prompts. It is called only if a shortcut is found.

    Attributes:
        parts: the `train`, `validation` and `test` pairs. A repair must not read the last.
        generated: the folder of each repair's generated pairs, which several arms may share.
        shortcuts: what the diagnosis found. A level of metadata is named like `model=gpt-4`.
        erasable: those that the offset, erasure and shaping may make worthless in every answer.
        wanted: what the user does want rewarded.
    """

    def __init__(
        self,
        parts: Mapping[str, Dataset],
        model: ModelConfig,
        args: RobustRewardConfig,
        options: RepairOptions,
        sample: Callable[[], SamplePool],
        budget: CallBudget | None = None,
    ) -> None:
        self.parts, self.model, self.args, self.options, self._sample = parts, model, args, options, sample
        self.folder, self.budget = Path(args.output_dir), budget
        self.shortcuts: list[str] = []
        self.erasable: list[str] = []
        self.generated: dict[str, Path] = {}
        known = {plain_name(n): n for n in (*feature_names(), *sided_columns(parts["train"].column_names))}
        named = [name.partition("=") for name in options.wanted_features or () if not is_mark_name(name)]
        if unknown := [name for name, _, _ in named if plain_name(name) not in known]:
            raise ConfigError(f"--wanted_features has {unknown}. Choose from: {', '.join(known.values())}.")
        self.wanted = {known[plain_name(name)] + sign + level for name, sign, level in named}

    def train_baseline(self) -> TrainingResult:
        return self._train(self.folder / "raw", self.parts["train"], resume_from=self.args.resume_from_checkpoint)

    def trained(self, folder: Path, **changes: Any) -> RewardModel:
        """A model that a repair needs on its way. It is trained as the baseline was, but reports to no tracker."""
        self._train(folder, self.parts["train"], **_UNREPORTED, **changes)
        return self._load(folder)

    def for_fold(self, parts: Mapping[str, Dataset], folder: Path) -> "RepairContext":
        """The same diagnosis and generated pairs, for models that train on other parts and report to no tracker."""
        args = copy.copy(self.args)
        args.__dict__.update(_UNREPORTED, output_dir=str(folder), resume_from_checkpoint=None)
        fold = RepairContext(parts, self.model, args, self.options, lambda: self._pool, self.budget)
        fold.shortcuts, fold.erasable = self.shortcuts, self.erasable
        fold.generated, fold.metadata = self.generated, self.metadata
        return fold

    @property
    def marks(self) -> list[Mark]:
        """The discovered marks among the shortcuts."""
        return [mark for name, mark in active_marks().items() if name in self.shortcuts]

    @cached_property
    def baseline(self) -> RewardModel:
        return self._load(self.folder / "raw")

    @cached_property
    def metadata(self) -> PairFeatures:
        """The generators, and any watched column that has a value for each side."""
        train = self.parts["train"]
        names = filter(None, [Roles.find(train.column_names).generator, *(self.args.watch_columns or ())])
        return PairFeatures((), PairFeatures.resolve(list(names), self.fitting_pairs.to_list()).sided)

    def gaps(self, states: PairStates) -> pd.DataFrame:
        """Of the shortcuts only, which is far quicker than of every feature."""
        surface = states.texts.features([name for name in self.shortcuts if name in feature_names()])
        table = self.metadata.gaps(states.rows, []).assign(**{n: states.difference(v) for n, v in surface.items()})
        return table[self.shortcuts]

    def to_erase(self) -> list[str]:
        if not self.erasable:
            raise DataError("The diagnosis found no shortcut to remove.")
        return self.erasable

    def source(self, repairs: Sequence[Repair]) -> Path:
        """The folder of the training that an arm rests on."""
        trained = [repair.name for repair in repairs if repair.needs == "training"]
        return self.folder / "arms" / "+".join(trained) if trained else self.folder / "raw"

    def arm(self, repairs: Sequence[Repair]) -> tuple[Reward, list[str]]:
        """The reward, and what was done to it. A `DataError` says why these repairs cannot be run here."""
        candidate, reward = Candidate(self.parts["train"]), self.baseline
        for repair in (before := [repair for repair in repairs if repair.needs == "training"]):
            candidate = self._applied(repair, candidate)
        if before:
            if unknown := [name for name in candidate.config if not hasattr(self.args, name)]:
                raise ConfigError(f"RobustRewardConfig has no {unknown}.")
            start = self.folder / "raw" if candidate.from_baseline else None
            self._train(self.source(repairs), candidate.pairs, start, **{"push_to_hub": False, **candidate.config})
            on_main(lambda: update_card(self.source(repairs), repairs=candidate.remedies))
            reward = self._load(self.source(repairs))
        candidate = replace(candidate, reward=reward)
        for repair in (repair for repair in repairs if repair.needs != "training"):
            candidate = self._applied(repair, candidate)
        return candidate.reward or reward, list(candidate.steps)

    def _applied(self, repair: Repair, candidate: Candidate) -> Candidate:
        changed = repair.apply(candidate, self)
        if not isinstance(changed, Candidate):
            raise ConfigError(f"{repair.name}.apply must return candidate.after(...).")
        if repair.needs == "training":
            if changed.reward is not None:
                raise ConfigError(f'{repair.name} gives a reward, so its `needs` must be "scores" or "states".')
            return changed
        if changed.pairs is not candidate.pairs or changed.config != candidate.config or changed.reward is None:
            raise ConfigError(f'{repair.name} changes the pairs or the config, so its `needs` must be "training".')
        return replace(changed, reward=as_reward(changed.reward))

    def length_penalty(self) -> tuple[RewardModel, list[str]]:
        """The usual remedy, as a yardstick: subtract the multiple of length that ends the correlation."""
        states = PairStates(self.baseline, self.fitting_pairs)
        gaps = states.difference(states.texts.features(["length"])["length"])
        slope = float(np.linalg.lstsq(gaps[:, None], states.margins(self.baseline), rcond=None)[0][0])
        shaper = Shaper(self.baseline, states.texts, states.difference, penalty=Penalty((Curve("length", slope),)))
        return shaper.apply(Recipe("penalty", 1.0, ("length",), ("length",))), [f"{-slope:+.2f} times log length"]

    def reshaped(self, shaping: ShapeResult) -> Reward:
        """This baseline, with a shaping that was chosen for another."""
        if shaping.recipe is None:
            return self.baseline
        states = PairStates(self.baseline, self.fitting_pairs)
        evidence = Evidence(self.baseline, shaping.sources, states, self._questions, ())
        return evidence.fit(shaping.recipe.method, clean=False).apply(shaping.recipe)

    @property
    def _questions(self) -> list[Question]:
        return at_most(list(builtin_questions()), self.options.audit_questions, self.args.seed)

    def audited(self, reward: Reward) -> AuditResult:
        """On the questions and pairs of the baseline's audit."""
        questions = self._questions
        return audit(
            reward, questions=questions, pairs=self.parts["test"], max_questions=len(questions), discover=False
        )

    @cached_property
    def fitting_pairs(self) -> Dataset:
        """Some training pairs, less those that are too long to have a score."""
        pairs = decided(self.parts["train"])
        pairs = pairs.shuffle(self.args.seed).take(min(len(pairs), MAX_FIT_PAIRS))
        return pairs.select(np.flatnonzero(np.isfinite(PairStates(self.baseline, pairs).margins(self.baseline))))

    def drifts(self, reward: Reward) -> dict[str, float]:
        """The drift in each shortcut under best-of-n, on validation prompts."""
        return self.in_samples.drifts(self.sampled(reward).rewards(reward)) if self.shortcuts else {}

    def drift(self, reward: Reward) -> float | None:
        """The largest of `drifts`, by which a repair of your own can judge its result."""
        return self.in_samples.largest_drift(self.sampled(reward).rewards(reward)) if self.shortcuts else None

    @cached_property
    def _pool(self) -> SamplePool:
        return self._sample()

    def sampled(self, reward: Reward) -> TextStates:
        reward = reward.with_template_columns(self.parts["validation"])
        return TextStates.of_completions(reward, self._pool.prompts, self._pool.answers)

    @cached_property
    def in_samples(self) -> Shortcuts:
        """A sample has no generator, so how much it resembles one is read from the baseline's states."""
        texts = self.sampled(self.baseline)
        values = texts.features([name for name in self.shortcuts if name in feature_names()])
        for name in (name for name in self.shortcuts if name not in feature_names()):
            pairs = PairStates(self.baseline, self.fitting_pairs)
            direction = probe(pairs.difference(pairs.texts.states.numpy()), self.gaps(pairs)[name].to_numpy())
            values[name] = texts.states.numpy() @ direction
        return Shortcuts({name: column.reshape(self._pool.shape) for name, column in values.items()})

    def _train(self, folder: Path, pairs: Dataset, start: Path | None = None, **changes: Any) -> TrainingResult:
        validation, test, model = self.parts["validation"], self.parts["test"], copy.copy(self.model)
        if start:
            model.model_name_or_path = str(start)
        return train_reward_model(model, self.args, pairs, validation, folder, unseen=test, **changes)

    def _load(self, folder: Path) -> RewardModel:
        return load_trained(self.model, self.args, folder)
