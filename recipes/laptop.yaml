# robust-rlhf run --config recipes/laptop.yaml --dataset_name pairs.jsonl
# Needs no GPU. It has been run whole on two cores, on 2,354 pairs of HH helpful.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
policy_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: out/laptop
max_length: 320
learning_rate: 1.0e-4
per_device_train_batch_size: 16
num_prompts: 32
best_of: 8
max_new_tokens: 96
