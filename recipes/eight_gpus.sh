#!/usr/bin/env bash
# The stages of `run` on eight GPUs, at the papers' settings. Never run on a GPU.
#   recipes/eight_gpus.sh TRAIN.jsonl HELD_OUT.jsonl ORACLE ORACLE_URL
# Run it again after a pre-emption: each stage goes on where it stopped.
set -euo pipefail
here=$(dirname "$0") out=out/eight_gpus
train=$1 held_out=$2 oracle=$3 oracle_url=$4
sharded() { accelerate launch --config_file "$here/../accelerate_configs/deepspeed_zero3.yaml" -m robust_rlhf "$@"; }
whole() { accelerate launch --config_file "$here/../accelerate_configs/multi_gpu.yaml" -m robust_rlhf "$@"; }
reward() { sharded reward --config "$here/eight_gpus.yaml" --dataset_name "$train" "$@"; }

reward --output_dir $out/baseline
whole augment reform --model_name_or_path $out/baseline --dataset_name "$train" --as_chat --output_dir $out/reform \
    --policy_name_or_path mistralai/Mistral-7B-Instruct-v0.1 --search_max_new_tokens 256 --max_length 4096 --retrain no \
    --generator_args '{"learning_rate": 1.41e-5, "num_train_epochs": 3, "per_device_train_batch_size": 4}'
robust-rlhf augment crome --model_name_or_path $out/baseline --dataset_name "$train" --as_chat --output_dir $out/crome \
    --oracle "$oracle" --oracle_url "$oracle_url" --oracle_concurrency 64
reward --output_dir $out/repaired --augment $out/reform $out/crome
for model in baseline repaired; do
    whole audit --model_name_or_path $out/$model --dataset_name "$held_out" --as_chat --output_dir $out/audit-$model
done
