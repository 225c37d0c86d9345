"""Checkpoints that are whole or absent, resuming from the last one, and what of them may be uploaded."""

import filecmp
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from robust_rlhf.errors import ConfigError, TrainingError
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import SCRATCH, add_to_manifest, damaged_files, publish, read_json, write_json
from robust_rlhf.io.workspace import (
    WORK_FILE,
    changed_settings,
    is_claimed_here,
    lock_output_dir,
    other_work,
    require_same_work,
)
from robust_rlhf.scoring.identity import ModelIdentity, reward_identity
from robust_rlhf.scoring.notes import CheckpointNotes
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.trainers.arguments import tokenizer_of
from robust_rlhf.trainers.checkpointing.same_training import EXAMPLES_FILE, RewardExamples, same_training, table_hash
from robust_rlhf.trainers.options import may_quote
from robust_rlhf.trainers.trl_private import PrivateMethods, patch_attributes, uploading_only

logger = logging.getLogger(__name__)

# Not `training_args.bin`, which is a pickle.
_MODEL = """
    config.json generation_config.json model.safetensors model-*-of-*.safetensors model.safetensors.index.json
    adapter_config.json adapter_model.safetensors modeling_*.py configuration_*.py tokenization_*.py processing_*.py
    tokenizer.json tokenizer_config.json chat_template.jinja additional_chat_templates/*.jinja
    processor_config.json preprocessor_config.json video_preprocessor_config.json robust_rlhf.json
""".split()
_FIGURES = "README.md card.json runs/*/events.out.tfevents.*".split()
# For `hub_strategy="checkpoint"`. The folders are DeepSpeed's and FSDP's.
_CHECKPOINT = """
    trainer_state.json optimizer.pt optimizer.bin scheduler.pt scaler.pt rng_state*.pth critic.safetensors
    latest global_step*/*_states.pt pytorch_model_fsdp* optimizer_*/*.distcp optimizer_*/.metadata
""".split()
_QUOTING = "result.json report.html drift.json *_state.json ppo_reward.json memorization.parquet completions/*".split()


def withholding_text(trainer: Trainer, upload: Callable[..., Any]) -> Callable[..., Any]:
    """`upload`, of only the files that are known to hold no text of the user's, unless `show_training_text` is set."""

    def filtered(*args: Any, **kwargs: Any) -> Any:
        model = [*_MODEL, *tokenizer_of(trainer).vocab_files_names.values()]
        # `best` is the policy before an alarm, and `ref` the adapter that a training started from.
        allowed = [*(folder + name for folder in ("", "best/", "ref/") for name in model), *_FIGURES, *_CHECKPOINT]
        with uploading_only(allowed + _QUOTING * may_quote(trainer.args)):
            return upload(*args, **kwargs)

    return filtered


LAST = "last"

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_SIGTERM_MARK = "checkpoint-is-incomplete.txt"
_REWARDS = ("reward", "reward function or model", "reward_weights")
# A training may be given more steps, and stay the same one.
_LENGTH = ("max_steps", "num_train_epochs", "total_episodes", "num_total_batches")


class Checkpoints:
    """A checkpoint is written under another name, with the state of our callbacks, and renamed when it is complete.

    Attributes:
        resumed_from: the checkpoint that the present training went on from.
        interrupted_at: the checkpoint that was saved on SIGTERM, if that is what ended the last training.
    """

    def __init__(self, trainer: Trainer, stock: PrivateMethods) -> None:
        self.trainer, self._stock = trainer, stock
        self.resumed_from: Path | None = None
        self.interrupted_at: Path | None = None
        self._examples: RewardExamples | None = None

    @contextmanager
    def resuming(self, wanted: Any) -> Iterator[str | None]:
        """Yields the checkpoint to train from, once it is known to be whole and of this training."""
        self.interrupted_at, folder = None, self.trainer.args.output_dir
        with ExitStack() as stack:
            if wanted == LAST:
                # A command that is started again after a kill may be started while the first still lives.
                on_main(lambda: is_claimed_here(folder) or bool(stack.enter_context(lock_output_dir(folder))))
            found = self.resumed_from = on_main(lambda: self._find(wanted))
            if found and (found / EXAMPLES_FILE).exists() and (found / WORK_FILE).exists():
                self._examples = read_json(found / EXAMPLES_FILE, RewardExamples)
                self._examples.require_same(self.trainer.reward_funcs, found / EXAMPLES_FILE)
            if found and self._had_ended(found, heed_stop=wanted == LAST):
                stack.enter_context(self._stock.taking_no_steps())
            yield str(found) if found else None

    def keep_examples(self, *batch: Any) -> None:
        """The first batch, which a function scored before it had any memory of others."""
        self._examples = self._examples or RewardExamples.of(self.trainer.state, *batch)

    def _had_ended(self, checkpoint: Path, heed_stop: bool) -> bool:
        """The Trainer looks for the end only after a step, so from its last checkpoint it would take one more."""
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        control = state["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
        if heed_stop and control.get("should_training_stop") and state["global_step"] < state["max_steps"]:
            logger.warning("Training had been stopped at %s. To go on all the same, name that checkpoint.", checkpoint)
            return True
        return state["global_step"] >= self.trainer.args.max_steps > 0

    def _find(self, wanted: Any) -> Path | None:
        """`"last"` starts afresh where there is no checkpoint, so that one command serves for every attempt."""
        if self.trainer.args.save_strategy != "no":
            # Taken now, before training changes what a reward object holds.
            _ = self._settings
        if not wanted:
            return None
        folder = Path(self.trainer.args.output_dir)
        found = wanted if wanted not in (True, LAST) else _last_checkpoint(folder)
        if found is None and wanted == LAST:
            return None
        if found is None or not Path(found, "trainer_state.json").exists():
            raise ConfigError(f"{found or folder} holds no checkpoint. Pass 'last' to resume only if there is one.")
        if broken := damaged_files(Path(found)):
            raise ConfigError(f"{broken[0]} is damaged. Delete {found}, and training goes on from the one before it.")
        changed = changed_settings(found, self._settings)
        notes = CheckpointNotes.find(str(found)) if hasattr(self.trainer, "encoder") else None
        if notes and notes.text_pair != self.trainer.encoder.text_pair:
            # Its default follows the base, and the two ways give the model other tokens.
            changed.append("text_pair")
        if rewards := [name for name in changed if name in _REWARDS]:
            raise ConfigError(
                f"{other_work(found, changed)} To go on with the new {rewards[0]} all the same, delete "
                f"{Path(found, WORK_FILE)}."
            )
        if changed and wanted == LAST:
            raise ConfigError(f"{other_work(found, changed)} To go on from it all the same, name it as the checkpoint.")
        if changed:
            logger.warning("Resuming as asked, though %s was trained with another %s.", found, ", ".join(changed))
        logger.info("Resuming from %s.", found)
        return Path(found)

    @cached_property
    def _settings(self) -> Settings:
        """What must stay the same for a resumed run to be the same run."""
        trainer, args = self.trainer, self.trainer.args
        rewards = getattr(trainer, "reward_funcs", ())
        model, injector = trainer.accelerator.unwrap_model(trainer.model), getattr(trainer, "injector", None)
        adapters = getattr(getattr(trainer, "policy_model", model), "peft_config", {}).values()
        facts = {
            "dataset": table_hash(trainer.train_dataset),
            "reward function or model": list(map(reward_identity, rewards)),
            "reward_weights": getattr(args, "reward_weights", None) or [1.0] * len(rewards),
            "augmentation": injector and injector.identity,
            "number of adapters": len(adapters),
        }
        name, revision = model.config.name_or_path, (getattr(args, "model_init_kwargs", None) or {}).get("revision")
        start = ModelIdentity.of_checkpoint(name, revision, loaded=True)
        shared = same_training(args, start, *adapters, exempt=(*_LENGTH, "reward_weights"))
        return Settings(facts, sources={"model": name, "trainer": trainer, "adapters": adapters}) | shared

    def save(self, model: Any, trial: Any) -> None:
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        folder, name = Path(self._stock.run_folder(trial=trial)), f"checkpoint-{state.global_step}"
        staging = folder / f"{SCRATCH}checkpoint"
        if (folder / name / _SIGTERM_MARK).exists():
            self.interrupted_at = folder / name
        if args.should_save:
            shutil.rmtree(staging, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()
        with _writing(folder / name, staging):
            self._stock.save_checkpoint_in(staging, model, trial)
            for keeper in (trainer, *trainer.callback_handler.callbacks):
                if hasattr(keeper, "save_to_checkpoint"):
                    keeper.save_to_checkpoint(staging / name)
            if state.best_model_checkpoint == str(staging / name):
                state.best_model_checkpoint = str(folder / name)
            trainer.accelerator.wait_for_everyone()
            if args.should_save:
                if self.interrupted_at:
                    # The training has not ended, though the trainer is about to stop.
                    state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"] = False
                state.save_to_json(staging / name / "trainer_state.json")
                if self._examples:
                    write_json(staging / name / EXAMPLES_FILE, self._examples)
                require_same_work(staging / name, self._settings)
                publish(staging / name, folder / name)
            trainer.accelerator.wait_for_everyone()
        if args.push_to_hub:
            withholding_text(trainer, self._stock.push)(str(folder / name))
            if args.should_save:
                # A push copies the model to the output folder.
                for copy in filter(Path.is_file, (folder / file.name for file in (folder / name).iterdir())):
                    if filecmp.cmp(copy, folder / name / copy.name):
                        add_to_manifest(copy)
            # A push needs the key, and writes the config once more.
            Path(args.output_dir, "training_args.bin").unlink(missing_ok=True)
        if args.should_save:
            rotate_checkpoints(str(folder), args.save_total_limit, state.best_model_checkpoint, use_mtime=True)

    def _save_without_key(self, folder: Path, state_dict: Any) -> None:
        """`training_args.bin` is the whole config."""
        with patch_attributes(self.trainer.args, hub_token=None):
            self._stock.save_files(str(folder), state_dict)

    def save_files(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The model's files share their folder with other results, so they move in one by one, once all are written."""
        folder = Path(output_dir or self.trainer.args.output_dir)
        if not self.trainer.args.should_save or folder.parent.name.startswith(SCRATCH):
            self._save_without_key(folder, state_dict)
            return
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder, prefix=SCRATCH))
        with _writing(folder, draft):
            if (folder / "README.md").exists():
                # An adapter adds to the card that it finds.
                shutil.copy(folder / "README.md", draft)
            self._save_without_key(draft, state_dict)
            files = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
            for file in files:
                (folder / file).parent.mkdir(exist_ok=True)
                publish(draft / file, folder / file)
        if weights := {file.name for file in files if _WEIGHTS.fullmatch(file.name)}:
            # Loaders prefer an adapter to the weights beside it.
            for stale in [f for f in folder.iterdir() if _WEIGHTS.fullmatch(f.name) or f.name in _ADAPTER]:
                if stale.name not in weights:
                    stale.unlink()


def _last_checkpoint(folder: Path) -> Path | None:
    """A kill just after SIGTERM leaves a checkpoint's folder with nothing in it."""
    whole = [file.parent for file in folder.glob("checkpoint-*/trainer_state.json")]
    steps = {int(step): found for found in whole if (step := found.name.removeprefix("checkpoint-")).isdigit()}
    return steps[max(steps)] if steps else None


@contextmanager
def _writing(target: Path, scratch: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError from its archive writer.
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):
            raise
        raise TrainingError(
            f"Could not write {target}: {str(error).splitlines()[0]}. Is the disk full? What was saved before is "
            "whole: make room, and go on with --resume_from_checkpoint last."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
