# robust-rlhf run --config recipes/one_gpu.yaml --dataset_name pairs.jsonl
# Never run on a GPU. Three epochs of LoRA on a model of about 1B, as in "What do Reward Models Memorize?".
model_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct
policy_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct
output_dir: out/one_gpu
as_chat: true
dtype: bfloat16
bf16: true
use_peft: true
max_length: 1024
num_train_epochs: 3
learning_rate: 1.0e-4
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_prompts: 256
max_new_tokens: 256
report_to: wandb
