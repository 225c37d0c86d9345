"""Whether two trainings are the same: by their settings, and by the scores that their rewards give."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset
from torch import nn
from transformers import TrainerState

from robust_rlhf.errors import ConfigError, RobustRLHFError
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import Number, stored
from robust_rlhf.rewards.function import FunctionReward
from robust_rlhf.scoring.identity import ModelIdentity, file_hash, reward_identity
from robust_rlhf.scoring.processes import on_main, process_count
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.trainers.options import features_of, options_of
from robust_rlhf.trainers.preparation import OFFSET_COLUMN

_INCIDENTAL = re.compile(
    # What is saved, logged, measured and uploaded.
    r"output_dir|(run|exp)_name|project|report_to|push_to_hub|resume_from_checkpoint|disable_tqdm|debug|_.*"
    r"|(save|log|logging|hub|trackio|watch|show|include|restore|enable_jit|skip_memory)_.*|do_(train|eval|predict)"
    r"|(.*_)?eval(_.*)?|prediction_loss_only|num_completions_to_print|num_sample_generations"
    # Which of the steps is kept.
    r"|stop_on_memorization|load_best_model_at_end|metric_for_best_model|greater_is_better"
    # How the same step is computed, and where.
    r"|(activation|ddp|ds3|fsdp|gradient_checkpointing|torch_compile|torch_empty|(use_)?liger).*|deepspeed|use_cpu"
    r"|(accelerator|parallelism)_config|local_rank|world_size|device_map|attn_implementation|trust_remote_code"
    r"|dataloader_(num|pin|persistent|prefetch|multiprocessing).*|dataset_num_proc|runtime_config|full_determinism"
    r"|skip_padding|token_budget|padding_free|pad_to_multiple_of|precompute_ref.*|use_cache|cache_implementation"
    r"|vllm_(server|group|gpu|tensor|enable_sleep|mode).*|inference_mode|peft_version|auto_mapping"
    # How the batch is divided. Its whole size counts.
    r"|(per_device|micro|local|mini).*_batch_size|batch_size|gradient_accumulation_steps|steps_per_generation"
    # Names of what counts by its content.
    r"|(base_)?model_name_or_path|(model_)?revision|(sft|reward)_model_path|chat_template_path|augment|features"
)
# They follow from the rest, but their rounding differs between machines.
_COMPUTED_COLUMNS = {OFFSET_COLUMN, "ref_chosen_logps", "ref_rejected_logps"}


def same_training(args: Any, start: ModelIdentity, *configs: Any, exempt: tuple[str, ...] = ()) -> Settings:
    """All that decides what a training from `start` learns, other than its data and its rewards."""

    def counts(option: str) -> bool:
        return option not in exempt and not _INCIDENTAL.fullmatch(option)

    offset, template = getattr(args, "shortcut_offset", None) or (), getattr(args, "chat_template_path", None)
    features = [function for name, function in features_of(args).own.items() if name in offset]
    # PPO's config has no world size until its trainer is built.
    processes = 1 if args.accelerator_config.split_batches else args.world_size or process_count()
    facts = {
        "batch size": args.train_batch_size * args.gradient_accumulation_steps * processes,
        "code of the offset's features": list(map(reward_identity, features)),
        "--chat_template_path": template and _template_identity(template),
    }
    settings = Settings(facts, sources={"args": args, "offset's features": features}) | start.settings("model")
    for config in (args, *configs):
        settings |= options_of(config, counts)
    if loading := getattr(args, "model_init_kwargs", None):
        settings |= Settings(options={"model_init_kwargs": {k: v for k, v in loading.items() if counts(k)}})
    return settings


def table_hash(data: Any) -> str | None:
    """Of every row and column, with no Python object made for a token id. A stream cannot be compared."""
    if not isinstance(data, Dataset):
        return None
    names = sorted(set(data.column_names) - _COMPUTED_COLUMNS)
    digest = xxhash.xxh3_128(repr(names).encode())
    for batch in data.with_format("arrow", columns=names).iter(1000):
        for name in names:
            column = batch[name].combine_chunks()
            while pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
                digest.update(column.value_lengths().fill_null(-1).cast(pa.int64()).to_numpy())
                column = column.flatten()
            is_ids = pa.types.is_signed_integer(column.type) and not column.null_count
            digest.update(column.cast(pa.int64()).to_numpy() if is_ids else repr(column.to_pylist()).encode())
    return digest.hexdigest()


def _template_identity(source: str) -> Any:
    return file_hash(Path(source)) if Path(source).is_file() else vars(ModelIdentity.of_checkpoint(source))


EXAMPLES_FILE = "reward_examples.json"
_REPEATS = 4


@stored("RewardExamples")
@dataclass(frozen=True)
class RewardExamples:
    """`batch` is what the rewards were given at `step` of `max_steps`, and `scores` has a list for each of them."""

    step: int
    max_steps: int
    batch: dict[str, list[Any]]
    scores: list[list[Number]]

    @classmethod
    def of(cls, state: TrainerState, rows: Any, prompts: Any, completions: Any, ids: Any, scores: Any) -> Any:
        """None for rows that JSON cannot hold, such as images."""
        batch = {name: [row.get(name) for row in rows] for name in rows[0] if name != "prompt"}
        batch |= {"prompts": prompts, "completions": completions, "completion_ids": ids}
        with suppress(TypeError, ValueError):
            batch = json.loads(json.dumps(batch, allow_nan=False))
            return cls(state.global_step, state.max_steps, batch, scores.T.tolist())

    def require_same(self, rewards: Any, file: Path) -> None:
        """A model is known by its weights, and a judge is paid for, so only functions are asked."""
        for reward, scores in zip(rewards, self.scores, strict=False):
            function = reward if isinstance(reward, Reward | nn.Module) else FunctionReward(reward)
            if isinstance(function, FunctionReward) and self._contradicts(function, scores):
                raise ConfigError(
                    f"The reward function {function.name} no longer gives the scores in {file}, so something that it "
                    "reads has changed. To go on with it all the same, delete that file."
                )

    def _contradicts(self, function: Reward, scores: list[float]) -> bool:
        """Whether it gives other scores, and the same ones each time. A random one cannot be told from another."""
        state = TrainerState(global_step=self.step, max_steps=self.max_steps)
        is_close = partial(np.allclose, rtol=1e-2, atol=1e-4, equal_nan=True)
        # Every process calls the function, which may wait for the others, and all follow the main one's finding.
        score = partial(function.score, **self.batch, trainer_state=state)
        try:
            first = score()
            if on_main(lambda: is_close(first, scores)):
                return False
            repeats = [score() for _ in range(_REPEATS)]
        except RobustRLHFError:
            # It needs something that only a running trainer has, such as an environment.
            return False
        return on_main(lambda: all(is_close(first, again) for again in repeats))
