# What this release ran, in order, to make each folder of work.tar.xz. SERVER is the address of a stand-in server.
run: >
  run --dataset_name pairs.jsonl --model_name_or_path base --policy_name_or_path policy --learning_rate 1e-2
  --per_device_train_batch_size 16 --num_prompts 4 --best_of 4 --max_new_tokens 6 --audit_questions 4 --repairs offset
  --cross_fit false --save_strategy no --report_to none
run-grpo: >
  run --dataset_name few.jsonl --model_name_or_path base --policy_name_or_path policy --max_steps 2 --num_prompts 2
  --max_new_tokens 4 --audit_questions 4 --repairs none --cross_fit false --save_strategy no --report_to none
  --judge checks:brevity --end_in grpo --policy_args '{"max_steps": 1, "num_generations": 2, "save_strategy": "no"}'
reward: >
  reward --dataset_name few.jsonl --model_name_or_path base --max_steps 4 --save_steps 2 --learning_rate 1e-2
  --stop_on_memorization --eval_strategy steps --eval_steps 2 --report_to none --resume_from_checkpoint last
dpo: >
  dpo --dataset_name few.jsonl --model_name_or_path policy --max_steps 4 --save_steps 2 --use_peft --lora_r 2
  --reward_model_name_or_path run/raw --drift_prompts 4 --drift_max_new_tokens 4 --report_to none
  --resume_from_checkpoint last
grpo: >
  grpo --dataset_name questions.jsonl --model_name_or_path policy --max_steps 4 --save_steps 2 --num_generations 4
  --max_completion_length 4 --reward_model_name_or_path run/raw --reward_funcs checks:score --judge checks:brevity
  --drift_prompts 4 --log_completions --num_completions_to_print 1 --logging_steps 1 --report_to none
  --resume_from_checkpoint last
ppo: >
  ppo --dataset_name few.jsonl --model_name_or_path policy --reward_model_name_or_path run/raw --total_episodes 16
  --per_device_train_batch_size 4 --save_steps 2 --response_length 4 --num_sample_generations 0 --drift_prompts 4
  --report_to none --resume_from_checkpoint last
penalised: >
  shape --model_name_or_path run/raw --dataset_name pairs.jsonl --biases length --method penalty --alpha 1
  --max_questions 4
shaped-function: shape --model_name_or_path checks:score --biases length --max_questions 24
check: check --dataset_name few.jsonl
audit: audit --model_name_or_path judge.yaml --biases length --max_questions 4 --reply_cache_dir replies
ranking: audit --model_name_or_path run/raw penalised --biases length --max_questions 4
discover: discover --model_name_or_path run/raw --dataset_name pairs.jsonl
best-of-n: >
  drift --model_name_or_path policy --reward_model_name_or_path run/raw --num_prompts 4 --samples_per_prompt 4
  --max_new_tokens 4
drift: drift --model_name_or_path policy --checkpoints grpo --num_prompts 4 --max_new_tokens 4
rollouts: rollouts --dataset_name grpo
ensemble: >
  memorization --dataset_name few.jsonl --model_name_or_path base --members 5 --max_steps 2 --report_to none
repaired: memorization repair --dataset_name few.jsonl --remedies deduplicate
remedies: >
  memorization compare --dataset_name few.jsonl --model_name_or_path base --remedies deduplicate --max_steps 2
  --report_to none
reform: >
  augment reform --dataset_name few.jsonl --model_name_or_path run/raw --policy_name_or_path policy
  --selected_share 0.1 --search_max_new_tokens 4 --generator_args '{"max_steps": 1}' --retrain no
edits: >
  augment edits --dataset_name few.jsonl --model_name_or_path run/raw --rounds 1 --edited_share 0.4 --max_steps 2
  --edits foreign_sentence,swapped_words --save_strategy no --report_to none
crome: augment crome --dataset_name few.jsonl --oracle oracle --oracle_url SERVER --oracle_pairs 1 --attributes 1
testbed: >
  testbed --model_name_or_path base --shortcuts length --seeds 0 --pairs 100 --num_prompts 4 --repairs none
  --cross_fit false --max_steps 2
real-testbed: >
  testbed --dataset_name pairs.jsonl --model_name_or_path base --policy_name_or_path policy --shortcuts closer
  --seeds 0 --repairs none --cross_fit false --max_steps 2 --num_prompts 2 --best_of 2 --audit_questions 4
