"""DPO under watch, with the policy's drift from its start.

accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml scripts/train_dpo.py \
    --model_name_or_path Qwen/Qwen3-0.6B --dataset_name pairs.jsonl --output_dir out/dpo
"""

from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config

from robust_rlhf import DriftCallback, RobustDPOConfig, RobustDPOTrainer, load_pairs

script, args, model = TrlParser((ScriptArguments, RobustDPOConfig, ModelConfig)).parse_args_and_config()
trainer = RobustDPOTrainer(
    model.model_name_or_path,
    args=args,
    train_dataset=load_pairs(script.dataset_name, ties=True),
    peft_config=get_peft_config(model),
)
DriftCallback().attach(trainer)
trainer.train(resume_from_checkpoint="last")
trainer.save_model()
