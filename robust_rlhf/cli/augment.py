"""`robust-rlhf augment`, with its methods `reform`, `edits` and `crome`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from datasets import Dataset
from transformers import TrainingArguments

from robust_rlhf.augment.crome import crome, oracle_cost
from robust_rlhf.augment.generated import PAIRS_FILE, load_generated
from robust_rlhf.cli import outputs
from robust_rlhf.cli.data_flags import LayoutFlags, SourceFlags
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.cli.reward_flags import CapFlags, JudgeFlags, ScoringFlags, TextFlags
from robust_rlhf.cli.shared import parse_command, present, required
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.flags import option
from robust_rlhf.memorization.estimate import trained_on
from robust_rlhf.pipeline.crome import CromeFlags, screen_pairs
from robust_rlhf.pipeline.edit_rounds import EditOptions, reform_by_edits
from robust_rlhf.pipeline.reform import ReformOptions, reform
from robust_rlhf.pipeline.stages import train_reward_model
from robust_rlhf.report.augment import cost_page, crome_page, reform_page
from robust_rlhf.report.edit_rounds import edit_rounds_page
from robust_rlhf.rewards.spec import names_checkpoint
from robust_rlhf.scoring.checkpoint_metadata import CheckpointNotes
from robust_rlhf.scoring.pairs import PairStates
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.stats.accuracy import accuracy
from robust_rlhf.trainers import launch
from robust_rlhf.trainers.reward import RobustRewardConfig

_USAGE = """usage: robust-rlhf augment {reform,edits,crome} ...

  reform  Search for answers that a reward model ranks wrongly, and retrain it on them.
  edits   The same by editing real answers, in rounds. It needs no policy.
  crome   Make pairs that differ in one real attribute, and ties that differ in none."""


@dataclass(kw_only=True)
class RetrainFlags(TextFlags, CapFlags):
    retrain: Literal["from_scratch", "fine_tune", "no"] = option(
        "from_scratch", "In the paper, fine-tuning on the failures took a model from 69%% to chance."
    )
    base_model_name_or_path: str | None = option(None, "What to retrain from, if the checkpoint does not say.")

    def start(self, trained: str, revision: str | None) -> str:
        """Where retraining starts. Each of our checkpoints names its source, back to one that is not ours."""
        if self.retrain != "no" and not self.base_model_name_or_path and not names_checkpoint(trained):
            raise ConfigError(f"{trained} has no weights to retrain. Pass --retrain no, or --base_model_name_or_path.")
        if self.retrain != "from_scratch":
            return trained
        lineage = [trained]
        while not self.base_model_name_or_path and (notes := CheckpointNotes.find(lineage[-1], revision)):
            if notes.origin.model in lineage:
                break
            lineage, revision = [*lineage, notes.origin.model], None
        if self.base_model_name_or_path == trained:
            raise ConfigError("The base is what the model was trained from. To go on from it, use --retrain fine_tune.")
        if not (base := self.base_model_name_or_path or lineage[-1]) or base == trained:
            raise ConfigError(f"{trained} does not name its base. Pass --base_model_name_or_path, or --retrain no.")
        return base


@dataclass(kw_only=True)
class ReformFlags(RetrainFlags):
    policy_name_or_path: str | None = option(None, "The language model that the two generating policies start from.")


@dataclass(kw_only=True)
class CromeRunFlags(CapFlags):
    output_dir: str | None = option(None, "Where pairs.jsonl, the cached replies and the report go.")
    dry_run: bool = option(False, "Show the oracle's calls and tokens, and send nothing.")
    seed: int = option(42, "Seeds which pairs are used, and the pairs that need no model.")


def augment(argv: Sequence[str]) -> int | None:
    method = argv[0] if argv else "--help"
    if method in ("-h", "--help"):
        print(_USAGE)
        return 0
    methods: dict[str, Callable[[Sequence[str]], int | None]] = {"reform": _reform, "edits": _edits, "crome": _crome}
    if method not in methods:
        raise ConfigError(f"The method is reform, edits or crome, not {method!r}.")
    return methods[method](argv[1:])


class _Retraining:
    """The reward that a search attacks, and the training that follows. `model` then names where that starts."""

    def __init__(self, flags: RetrainFlags, args: TrainingArguments, model: Any) -> None:
        self.flags, self.args, self.model, self.attacked = flags, args, model, copy.copy(model)
        self.name, self.loading = required(model, "model_name_or_path"), {"trust_remote_code": args.trust_remote_code}
        model.model_name_or_path = flags.start(self.name, model.model_revision)
        if model.model_name_or_path != self.name:
            model.model_revision = launch.ModelConfig.model_revision

    def load(self, pairs: Dataset, judging: JudgeFlags) -> tuple[Reward, Dataset, Reward | None]:
        """The reward, those of `pairs` that it was trained on, and any judge."""
        args, revision = self.args, self.attacked.model_revision
        reasoning = None if args.reasoning == "template" else args.reasoning
        reward = self.flags.reward(
            self.name, self.flags, revision=revision, max_length=args.max_length, reasoning=reasoning, **self.loading
        )
        if isinstance(reward, RewardModel):
            # The retrained model should read what the searched one did.
            args.reasoning, pairs = reward.encoder.reasoning, trained_on(pairs, self.name)
        if judge := judging.load(self.flags, args.trust_remote_code):
            judge.verify()
        return reward, pairs, judge

    def train(self, pairs: Dataset, generated: Sequence[Path], folder: Path) -> RewardModel:
        sources = [*(self.args.augment or []), *map(str, generated)]
        train_reward_model(self.model, self.args, pairs, None, folder, augment=sources)
        return RewardModel.from_pretrained(folder, max_length=self.args.max_length, **self.loading)


def _reform(argv: Sequence[str]) -> None:
    kinds = [SourceFlags, LayoutFlags, ReformFlags, ReformOptions, JudgeFlags, RobustRewardConfig, launch.ModelConfig]
    defaults = launch.defaults_for("reward") | {"output_dir": "out/reform"}
    source, layout, flags, options, judging, args, model = parse_command("augment reform", kinds, argv, defaults)
    required(model, "model_name_or_path")
    policy, folder = required(flags, "policy_name_or_path"), Path(args.output_dir)
    retraining = _Retraining(flags, args, model)
    with writing_to(folder, outputs.REFORM, source, flags, options, judging, args, retraining.attacked, model):
        reward, pairs, judge = retraining.load(layout.read_source(source)[0], judging)
        result = reform(reward, pairs, policy, folder, options, judge=judge, seed=args.seed, **retraining.loading)
        if flags.retrain != "no" and (folder / PAIRS_FILE).stat().st_size:
            reward = retraining.train(pairs, [folder], retrained := folder / "retrained")
            states = PairStates(reward, load_generated(folder))
            result = replace(result, retrained=str(retrained), fixed=accuracy(states.margins(reward), states.groups))
        present(reform_page(result), result, folder)
        flags.report()


def _edits(argv: Sequence[str]) -> None:
    kinds = [SourceFlags, LayoutFlags, RetrainFlags, EditOptions, JudgeFlags, RobustRewardConfig, launch.ModelConfig]
    defaults = launch.defaults_for("reward") | {"output_dir": "out/edits"}
    source, layout, flags, options, judging, args, model = parse_command("augment edits", kinds, argv, defaults)
    options.check_edit_options()
    retraining, folder = _Retraining(flags, args, model), Path(args.output_dir)
    with writing_to(folder, outputs.EDITS, source, flags, options, judging, args, retraining.attacked, model):
        reward, pairs, judge = retraining.load(layout.read_source(source)[0], judging)
        train = None if flags.retrain == "no" else partial(retraining.train, pairs)
        result = reform_by_edits(reward, pairs, folder, options, train=train, judge=judge, seed=args.seed)
        present(edit_rounds_page(result), result, folder)
        flags.report()


def _crome(argv: Sequence[str]) -> int:
    kinds = [SourceFlags, LayoutFlags, CromeRunFlags, CromeFlags, ScoringFlags]
    source, layout, run, flags, scoring = parse_command("augment crome", kinds, argv)
    options = flags.crome_options()
    if run.dry_run:
        cost_page(oracle_cost(layout.read_source(source)[0], options, run.seed)).show()
        return 0
    folder = required(run, "output_dir")
    with writing_to(folder, outputs.CROME, source, flags, scoring):
        pairs = layout.read_source(source)[0]
        baseline = scoring.load(run) if scoring.model_name_or_path else None
        oracle = flags.load_oracle(scoring.trust_remote_code)
        result = crome(pairs, folder, options, oracle=oracle, baseline=baseline, seed=run.seed, screen=screen_pairs)
        present(crome_page(result), result, folder)
    if not result.pairs:
        raise DataError("No pair was made, so there is nothing to train on. The report says what became of each reply.")
    print(f"Train on them with: robust-rlhf reward --augment {folder} ...")
    return 0
