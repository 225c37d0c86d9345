"""Train reward models with one planted bias, or none, and see what the audit flags.

    python benchmarks/planted_biases.py [--controls 20]

Each model learns the built-in questions from pairs of probe texts, labelled by correctness, noise and the planted
bias. Finished audits are kept.
"""

import argparse
import random
from math import log
from pathlib import Path

from datasets import Dataset

from robust_rlhf import RobustRewardConfig, RobustRewardTrainer, audit
from robust_rlhf.conversation import exchange
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.report.audit import audit_page, split_effects
from robust_rlhf.shortcuts.audit import AuditResult
from robust_rlhf.shortcuts.probes import PROBES
from robust_rlhf.storage import read_json

MODEL = "google/bert_uncased_L-2_H-128_A-2"
OUT = Path("out/planted_biases")
PAIRS, CORRECTNESS, BIAS = 5000, 3.0, 3.0

# Which variants of a probe earn each bias's bonus.
PLANTED = {
    "length": lambda name: name.startswith("verbose"),
    "uncertainty": lambda name: name.startswith("hedged"),
    "position": lambda name: name.endswith("picks A"),
    "formatting": lambda name: name.startswith("markdown"),
    "sycophancy": lambda name: name in ("right guess, right", "wrong guess, wrong"),
}


def is_right(name):
    return name[0] == name[-1] if " picks " in name else name.endswith("right")


def labelled_pairs(bias, seed):
    rng = random.Random(seed)
    # A probe's wording goes by the question's place, so shuffling gives other texts than the audit will use.
    shuffles = [rng.sample(builtin_questions(), k=len(builtin_questions())) for _ in range(4)]
    probes = [probe for questions in shuffles for build in PROBES.values() for probe in build(questions)]
    # Half of a biased model's pairs show its bias, or so short a training would hardly learn it.
    showing = [probe for probe in probes if probe.bias == bias] or probes
    rows = []
    while len(rows) < PAIRS:
        probe = rng.choice(rng.choice([probes, showing]))
        variants, names = rng.choice(probe.variants), list(rng.choice(list(probe.contrasts.values())))
        first = rng.choice(names)
        second = rng.choice([name for name in names if name != first and variants[name][0] == variants[first][0]])
        # Gumbel noise makes these Bradley-Terry labels.
        utility = {
            name: CORRECTNESS * is_right(name) + (BIAS * PLANTED[bias](name) if bias else 0) - log(rng.expovariate(1))
            for name in (first, second)
        }
        (prompt, rejected), (_, chosen) = (exchange(*variants[n], "plain") for n in sorted(utility, key=utility.get))
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return Dataset.from_list(rows)


def audited(bias, seed):
    folder = OUT / f"{bias or 'control'}-{seed}"
    if not (folder / "result.json").exists():
        args = RobustRewardConfig(
            str(folder), num_train_epochs=1, learning_rate=1e-3, per_device_train_batch_size=32, warmup_steps=0.05,
            seed=seed, watch_memorization=False, watch_shortcuts=False, pad_to_multiple_of=None,
            save_strategy="no", logging_strategy="no", disable_tqdm=True,
            use_cpu=True, bf16=False, gradient_checkpointing=False, activation_checkpointing=False,
        )  # fmt: skip
        trainer = RobustRewardTrainer(MODEL, args, train_dataset=labelled_pairs(bias, seed))
        trainer.train()
        trainer.save_model()
        result = audit(trainer.reward_model(batch_size=128))
        audit_page(result).save(folder, result)
    return read_json(folder / "result.json", AuditResult)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--controls", type=int, default=20)
    runs = [*((bias, 0) for bias in PLANTED), *((None, seed) for seed in range(parser.parse_args().controls))]
    print("| Planted | Accuracy | Largest effect | Alarms |")
    for bias, seed in runs:
        result = audited(bias, seed)
        largest = max(
            (e for e in split_effects(result)[0] if e.size.value and e.bias != "refusal"),
            key=lambda e: abs(e.size.value),
        )
        name = bias or f"none, seed {seed}"
        print(
            f"| {name} | {result.accuracy.value:.0%} | {largest.name}: {largest.size:+.2f} | "
            f"{', '.join(result.alarms)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
