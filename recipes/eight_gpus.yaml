# The training flags of recipes/eight_gpus.sh. Never run on a GPU.
# Crome's settings: Gemma-2-9B-IT, one epoch at 1e-6, a batch of 256, cosine decay after 3% of warm-up.
model_name_or_path: google/gemma-2-9b-it
as_chat: true
dtype: bfloat16
bf16: true
max_length: 4096
num_train_epochs: 1
learning_rate: 1.0e-6
lr_scheduler_type: cosine
warmup_steps: 0.03
per_device_train_batch_size: 1
gradient_accumulation_steps: 32
save_steps: 25
save_total_limit: 2
resume_from_checkpoint: last
report_to: wandb
