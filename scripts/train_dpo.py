"""DPO under watch, with the policy's drift from its start.

accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml scripts/train_dpo.py \
    --model_name_or_path Qwen/Qwen3-0.6B --dataset_name pairs.jsonl --output_dir out/dpo
"""

from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config

from robust_rlhf import DriftCallback, RobustDPOConfig, RobustDPOTrainer, load_pairs

script, args, model = TrlParser((ScriptArguments, RobustDPOConfig, ModelConfig)).parse_args_and_config()
pairs = load_pairs(script.dataset_name, config=script.dataset_config, split=script.dataset_train_split, ties=True)
loading = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
args.model_init_kwargs = loading | (args.model_init_kwargs or {})
trainer = RobustDPOTrainer(
    model.model_name_or_path,
    args=args,
    train_dataset=pairs,
    quantization_config=get_quantization_config(model),
    peft_config=get_peft_config(model),
)
DriftCallback().attach(trainer)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or "last")
trainer.save_model()
