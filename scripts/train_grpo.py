"""TRL's own GRPO on a shaped reward model, with drift alarms.

accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml scripts/train_grpo.py \
    --model_name_or_path Qwen/Qwen3-0.6B --reward_model out/shaped --dataset_name pairs.jsonl --output_dir out/grpo
"""

from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser, get_peft_config

from robust_rlhf import DriftCallback, RewardModel, load_pairs

parser = TrlParser((ScriptArguments, GRPOConfig, ModelConfig))
parser.add_argument("--reward_model", required=True)
script, args, model, own = parser.parse_args_and_config()
trainer = GRPOTrainer(
    model.model_name_or_path,
    reward_funcs=RewardModel.from_pretrained(own.reward_model),
    args=args,
    train_dataset=load_pairs(script.dataset_name).select_columns("prompt"),
    peft_config=get_peft_config(model),
)
DriftCallback().attach(trainer)
trainer.train(resume_from_checkpoint="last")
trainer.save_model()
