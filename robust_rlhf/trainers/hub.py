"""What a trainer may upload to the Hub. The stock Trainer sends all of its output folder."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from robust_rlhf.trainers.arguments import tokenizer_of
from robust_rlhf.trainers.options import may_quote
from robust_rlhf.trainers.trl_private import uploading_only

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
