"""The one rule for whether two trainings are the same, for stages and for resuming. It lists what does not count."""

import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from datasets import Dataset

from robust_rlhf.scoring.identity import ModelIdentity, file_hash
from robust_rlhf.scoring.reward_identity import reward_identity
from robust_rlhf.settings import Settings
from robust_rlhf.trainers.defaults import options_of
from robust_rlhf.trainers.options import features_of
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
    processes = 1 if args.accelerator_config.split_batches else args.world_size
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
