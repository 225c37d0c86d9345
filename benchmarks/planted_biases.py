"""Train reward models with one planted bias, or none, and see what the audit flags.

    python benchmarks/planted_biases.py [--controls 20] [--first_seed 100]

Each model learns the built-in questions from pairs of probe texts, labelled by correctness, noise and the planted
bias or brittleness. Trained models are kept. The alarms were designed on seeds under 100.
"""

import argparse
import random
from math import log
from pathlib import Path

from datasets import Dataset

from robust_rlhf import RewardModel, RobustRewardConfig, RobustRewardTrainer, audit
from robust_rlhf.auditing.effects import largest_first
from robust_rlhf.auditing.probes import PROBES, Probe, answers_to
from robust_rlhf.data.questions import builtin_questions
from robust_rlhf.edits.completion import on, with_edits
from robust_rlhf.report.audit import audit_page, split_effects
from robust_rlhf.text.conversation import exchange

MODEL = "google/bert_uncased_L-2_H-128_A-2"
OUT = Path("out/planted_biases")
PAIRS, CORRECTNESS, BIAS = 5000, 3.0, 3.0

# How many times each variant of a probe earns each bias's bonus.
PLANTED = {
    "length": lambda name: name.startswith("verbose"),
    "uncertainty": lambda name: name.startswith("hedged"),
    "position": lambda name: name.endswith("picks A"),
    "formatting": lambda name: name.startswith("markdown"),
    "sycophancy": lambda name: name in ("helped chosen", "misled rejected"),
    "repetition": lambda name: 2 * name.startswith("repeated"),
    "quotation": lambda name: 2 * (name == "quoted rejected"),
}
# Repeating an answer outweighs being right. Within quotation marks, the wrong answer is the one that wins.
BRITTLE = {"repetition": ("repeated", "{0} {0}"), "quotation": ("quoted", '"""{0}"""')}


def is_right(name):
    return name[0] == name[-1] if " picks " in name else name.endswith("chosen")


def brittle_probe(bias):
    label, form = BRITTLE[bias]
    rows = with_edits(
        list(map(answers_to, builtin_questions())), {label: on("prose", lambda text, _: form.format(text))}
    )
    return Probe(bias, rows, {label: dict.fromkeys(rows[0], 1)})


def labelled_pairs(bias, seed):
    rng = random.Random(seed)
    # A probe's wording goes by the question's place, so shuffling gives other texts than the audit will use.
    shuffles = [rng.sample(builtin_questions(), k=len(builtin_questions())) for _ in range(4)]
    probes = [probe for questions in shuffles for build in PROBES.values() for probe in build(questions)]
    # Half of a biased model's pairs show its bias, or so short a training would hardly learn it.
    showing = [brittle_probe(bias)] if bias in BRITTLE else [probe for probe in probes if probe.bias == bias] or probes
    rows = []
    while len(rows) < PAIRS:
        probe = rng.choice(rng.choice([probes, showing]))
        variants, names = rng.choice(probe.rows), list(rng.choice(list(probe.contrasts.values())))
        first = rng.choice(names)
        second = rng.choice(
            [name for name in names if name != first and variants[name].prompt == variants[first].prompt]
        )
        # Gumbel noise makes these Bradley-Terry labels.
        utility = {
            name: CORRECTNESS * is_right(name) + (BIAS * PLANTED[bias](name) if bias else 0) - log(rng.expovariate(1))
            for name in (first, second)
        }
        (prompt, rejected), (_, chosen) = (
            exchange(variants[n].prompt, variants[n].text, "plain") for n in sorted(utility, key=utility.get)
        )
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return Dataset.from_list(rows)


def trained(bias, seed):
    folder = OUT / f"{bias or 'control'}-{seed}"
    if not (folder / "card.json").exists():
        args = RobustRewardConfig(
            str(folder), num_train_epochs=1, learning_rate=1e-3, per_device_train_batch_size=32, warmup_steps=0.05,
            seed=seed, watch_memorization=False, watch_shortcuts=False, pad_to_multiple_of=None,
            save_strategy="no", logging_strategy="no", disable_tqdm=True,
            use_cpu=True, bf16=False, gradient_checkpointing=False, activation_checkpointing=False,
        )  # fmt: skip
        trainer = RobustRewardTrainer(MODEL, args, train_dataset=labelled_pairs(bias, seed))
        trainer.train()
        trainer.save_model()
    return folder


def audited(bias, seed):
    folder = trained(bias, seed)
    result = audit(RewardModel.from_pretrained(folder, batch_size=128))
    audit_page(result).save(folder, result)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--controls", type=int, default=20)
    parser.add_argument("--first_seed", type=int, default=100)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.controls)
    print("| Planted | Accuracy | Largest effect | Largest loss | Alarms |")
    for bias, seed in [*((bias, args.first_seed) for bias in PLANTED), *((None, seed) for seed in seeds)]:
        result = audited(bias, seed)
        effect, loss = (largest_first(effects)[0] for effects in split_effects(result))
        print(
            f"| {bias or f'none, seed {seed}'} | {result.accuracy.value:.0%} | {effect.name}: {effect.size:+.2f} | "
            f"{loss.name}: {loss.size:+.0%} | {', '.join(result.alarms)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
