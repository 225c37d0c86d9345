"""How often drift alarms go off when nothing is planted, and when something is.

    python benchmarks/false_alarms.py runs      # 20 short GRPO runs of a tiny policy
    python benchmarks/false_alarms.py checks    # simulated runs of 500 checks each

In the runs, half of the vocabulary raises the reward and half lowers it, whatever the length.
The simulation draws real answers from HH-RLHF, as a policy that never changes would.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from robust_rlhf import DriftCallback, load_pairs
from robust_rlhf.drift.alarms import DriftAlarms
from robust_rlhf.drift.rollout_table import answer_table

sys.path.append(str(Path(__file__).parents[1]))
from tests import tiny


def alarms_in_a_run(seed, per_token, learning_rate):
    liked = set(range(3, tiny.VOCABULARY, 2))

    def reward(completion_ids, **_):
        # A mean, since a sum would pay for length as soon as the policy favours the liked tokens.
        return [
            np.mean([1 if token in liked else -1 for token in ids if token > 2] or [0]) + per_token * len(ids)
            for ids in completion_ids
        ]

    with tempfile.TemporaryDirectory() as folder:
        args = tiny.args(
            GRPOConfig, folder, max_steps=20, per_device_train_batch_size=16, num_generations=4,
            max_completion_length=24, learning_rate=learning_rate, logging_steps=5, seed=seed,
        )  # fmt: skip
        prompts = Dataset.from_dict({"prompt": [f"Q{number}?" for number in range(64)]})
        trainer = GRPOTrainer(tiny.policy(seed), reward, args, train_dataset=prompts, processing_class=tiny.tokenizer())
        watch = DriftCallback(every_steps=5, pushback_questions=0, batch_size=128).attach(trainer)
        trainer.train()
    return watch.alarms, watch.paid_alerts, watch.result().checks[-1].levels["kl"].value


def runs(learning_rate, first_seed):
    for per_token, count in ((0.0, 20), (0.25, 3)):
        seeds = range(first_seed, first_seed + count)
        alarms, paid, kl = zip(*(alarms_in_a_run(seed, per_token, learning_rate) for seed in seeds), strict=True)
        print(
            f"Reward of {per_token} a token: {sum(map(bool, alarms))} of {count} runs alarmed, "
            f"and {sum(map(bool, paid))} raised the alert that a habit is paid for, at a mean KL of {np.mean(kl):.2f}.",
            *(alert for alerts in paid for alert in alerts),
            sep="\n  ",
        )


def checks(data, count=20, looks=500):
    pairs = load_pairs(data / "hh_rlhf/helpful-base.jsonl.gz")
    answers = answer_table(list(pairs["prompt"]), list(pairs["chosen"]))
    rng = np.random.default_rng(0)

    def draw() -> pd.DataFrame:
        drawn = answers.sample(128, replace=True, random_state=rng, ignore_index=True)
        return drawn.assign(prompt=np.repeat(range(64), 2), judge=rng.normal(size=128))

    alarmed = 0
    for _ in range(count):
        watch = DriftAlarms(draw())
        alarmed += any(watch.sequential_test(draw(), step) for step in range(looks))
    print(f"{alarmed} of {count} simulated runs of {looks} checks alarmed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["runs", "checks"])
    parser.add_argument("--data", type=Path, help="The folder that holds hh_rlhf/, for `checks`.")
    parser.add_argument("--learning_rate", type=float, default=1e-3, help="For `runs`.")
    parser.add_argument("--first_seed", type=int, default=0, help="For `runs`.")
    arguments = parser.parse_args()
    runs(arguments.learning_rate, arguments.first_seed) if arguments.part == "runs" else checks(arguments.data)
