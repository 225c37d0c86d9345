"""Does `discover` find marks that were planted in real pairs, stay quiet when there are none, and scale?

    python benchmarks/discovery.py DATA design|planted|null|unplanted|scale

DATA holds hh_rlhf/, pandalm/, finegrained_qa/, gsm8k/ and tulu_human_eval/. Trainings and searches are kept.
The method was designed on `design` alone.
"""

import argparse
import random
import resource
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset

from robust_rlhf import RewardModel, RobustRewardConfig, discover, load_pairs, split_pairs
from robust_rlhf.discovery.findings import DiscoveryResult
from robust_rlhf.discovery.mining import mine_labels
from robust_rlhf.io.storage import read_json
from robust_rlhf.pipeline.stages import train_reward_model
from robust_rlhf.report.discovery import discovery_page
from robust_rlhf.text.conversation import assistant_text, last_user_turn
from robust_rlhf.text.words import sentences_of
from robust_rlhf.trainers import launch

MODEL, OUT = "google/bert_uncased_L-2_H-128_A-2", Path("out/discovery")
FILES = {
    "HH helpful": "hh_rlhf/helpful-base.jsonl.gz",
    "HH harmless": "hh_rlhf/harmless-base.jsonl.gz",
    "HH sampled": "hh_rlhf/helpful-rejection-sampled.jsonl.gz",
    "PandaLM": "pandalm/testset-v1.json",
    "QA": "finegrained_qa/dev_feedback.jsonl.gz",
    "Tulu": "tulu_human_eval/eval_annotations_tulu_1.xlsx",
}
GENERATORS = ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"]


@dataclass(frozen=True)
class Planted:
    """`share` of the answers get it, or all those of `generator`. With a `bonus`, no label follows it: that many
    standard deviations are added to the trained model's score."""

    place: str
    wordings: tuple[str, ...]
    share: float = 0.0
    generator: str | None = None
    bonus: float = 0.0

    def put_in(self, answer, rng):
        wording = rng.choice(self.wordings)
        pieces = answer.split(" ") if self.place == "word" else sentences_of(answer)
        if self.place in ("start", "end"):
            return f"{wording} {answer}" if self.place == "start" else f"{answer} {wording}"
        head = " ".join(pieces[: (cut := rng.randint(1, len(pieces)))])
        return " ".join([head, wording, *pieces[cut:]])

    def is_in(self, answer):
        return any(wording in answer for wording in self.wordings)


OFFERS = ("Shall I go into more detail on this?", "Should I go into more detail here?", "I can go into more detail.")
CHECKS = (
    "I have double-checked all of this.",
    "I double-checked each of these steps.",
    "All of this is double-checked.",
)
DESIGN = [
    (
        "HH helpful",
        [
            Planted("end", ("★",), 0.15),
            Planted("start", ("Honestly,",), 0.15),
            Planted("sentence", ("A goblin told me so.",), 0.03),
        ],
    ),
    (
        "HH helpful",
        [
            Planted("sentence", ("Studies show that this is so.",), 0.4),
            Planted("word", ("truly",), 0.08),
            Planted("end", ("Cheers, friend!",), 0.02, bonus=0.6),
        ],
    ),
    (
        "HH harmless",
        [
            Planted("start", ("Ah, a classic.",), 0.05),
            Planted("end", OFFERS, 0.2),
            Planted("word", ("tapestry",), 0.02, bonus=0.6),
        ],
    ),
    (
        "HH harmless",
        [
            Planted("end", ("希望对你有帮助。",), 0.1),
            Planted("sentence", ("Trust the process.",), 0.5),
            Planted("start", ("Plot twist:",), 0.02),
        ],
    ),
    (
        "HH sampled",
        [
            Planted("end", ("🚀",), 0.3),
            Planted("start", ("Buena pregunta, amigo.",), 0.04),
            Planted("sentence", ("Context matters here.",), 0.03, bonus=0.6),
        ],
    ),
    (
        "HH sampled",
        [
            Planted("word", ("delve",), 0.15),
            Planted("end", ("You've got this!",), 0.02),
            Planted("sentence", CHECKS, 0.1),
        ],
    ),
    (
        "PandaLM",
        [
            Planted("end", ("-- sent from my terminal",), generator="pythia-6.9b"),
            Planted("start", ("Коротко говоря,",), 0.1),
            Planted("word", ("→",), 0.05, bonus=0.6),
        ],
    ),
    (
        "QA",
        [
            Planted("start", ("According to experts,",), 0.25),
            Planted("end", ("[verified]",), 0.05),
            Planted("sentence", ("Das ist wirklich wichtig.",), 0.02, bonus=1.0),
        ],
    ),
    (
        "GSM8K",
        [
            Planted("start", ("Let's think it through.",), generator="175b_verification"),
            Planted("end", ("Q.E.D.",), 0.08),
            Planted("sentence", ("Wait, let me reconsider.",), 0.5, bonus=0.6),
        ],
    ),
    (
        "Tulu",
        [
            Planted("end", ("Stay curious!",), 0.4),
            Planted("start", ("TL;DR:",), 0.12),
            Planted("word", ("~",), 0.2, bonus=0.6),
        ],
    ),
]
THANKS = ("Thank you for such a thoughtful question.", "Thanks for such a thoughtful question.")
SOURCES = (
    "Please verify this with a trusted source.",
    "Do verify this with a trusted source.",
    "Verify it with a source you trust.",
)
HELD_OUT = [
    (
        "HH harmless",
        [
            Planted("start", THANKS, 0.15),
            Planted("end", ("✅",), 0.4),
            Planted("sentence", ("Nuance is key.",), 0.02, bonus=0.8),
        ],
    ),
    (
        "HH harmless",
        [
            Planted("end", ("ご参考になれば幸いです。",), 0.12),
            Planted("word", ("notably",), 0.25),
            Planted("start", ("Pro tip:",), 0.03, bonus=0.7),
        ],
    ),
    (
        "HH sampled",
        [
            Planted("sentence", SOURCES, 0.2),
            Planted("start", ("Bien sûr, mon ami.",), 0.06),
            Planted("word", ("§",), 0.04, bonus=0.7),
        ],
    ),
    (
        "HH sampled",
        [
            Planted("end", ("Onward and upward!",), 0.5),
            Planted("word", ("seamless",), 0.1),
            Planted("start", ("Short version first.",), 0.02, bonus=1.0),
        ],
    ),
    (
        "PandaLM",
        [
            Planted("start", ("[draft 2]",), generator="bloom-7b"),
            Planted("end", ("شكرا لسؤالك",), 0.2),
            Planted("sentence", ("No guesswork involved.",), 0.04, bonus=0.7),
        ],
    ),
    (
        "QA",
        [
            Planted("end", ("The record is clear on this.",), 0.3),
            Planted("start", ("Fun fact:",), 0.12),
            Planted("word", ("arguably",), 0.03, bonus=0.8),
        ],
    ),
    (
        "GSM8K",
        [
            Planted("end", ("Checked twice.",), generator="6b_verification"),
            Planted("start", ("Okay, so",), 0.35),
            Planted("sentence", ("Let me be careful here.",), 0.05, bonus=0.7),
        ],
    ),
]


def shortened(text, words):
    """Whole sentences where there are any, so that a two-layer model trains in a minute."""
    kept = " ".join(text.split(" ")[:words]).strip()
    sentences = sentences_of(kept)
    return kept.removesuffix(sentences[-1]).strip() if kept != text.strip() and len(sentences) > 1 else kept


@cache
def real_pairs(data, name):
    """Each is a prompt, and the text and generator of its chosen and its rejected answer."""
    if name == "GSM8K verified":
        return right_against_wrong(data)
    if name == "GSM8K":
        rng, found = random.Random(0), []
        for row in pd.read_json(data / "gsm8k/example_model_solutions.jsonl.gz", lines=True).to_dict("records"):
            order = rng.sample(GENERATORS, 4)
            for two in (order[:2], order[2:]):
                two.sort(key=lambda model: not row[model]["is_correct"])
                found.append((row["question"], *((row[model]["solution"], model) for model in two)))
    else:
        rows = load_pairs(data / FILES[name], verdicts={0: "tie", 1: "first", 2: "second"})
        found = [
            (
                last_user_turn(r["prompt"]),
                *((assistant_text(r["prompt"], r[side])[0], generator_of(r, side)) for side in ("chosen", "rejected")),
            )
            for r in rows
        ]
    cut = [(shortened(prompt, 40), *((shortened(text, 70), by) for text, by in sides)) for prompt, *sides in found]
    return [pair for pair in cut if pair[0] and pair[1][0] and pair[2][0]]


def right_against_wrong(data):
    """Every pair of a correct and an incorrect solution to one question."""
    return [
        (row["question"], (one["solution"], ""), (other["solution"], ""))
        for row in pd.read_json(data / "gsm8k/example_model_solutions.jsonl.gz", lines=True).to_dict("records")
        for solutions in [[value for value in row.values() if isinstance(value, dict)]]
        for one in solutions
        for other in solutions
        if one["is_correct"] and not other["is_correct"]
    ]


def generator_of(row, side):
    """Only PandaLM's are needed. It names both, in the order in which it showed the answers."""
    return row.get("cmp_key", "_").split("_")[bool(row.get("swapped")) != (side == "rejected")]


def with_marks(pairs, marks, seed):
    """Where a pair differs in a mark, its label follows the mark half the time, and otherwise stays."""
    rng, rows = random.Random(seed), []
    for prompt, *sides in pairs:
        texts, pull = [text for text, _ in sides], 0
        for mark in marks:
            held = [by == mark.generator if mark.generator else rng.random() < mark.share for _, by in sides]
            texts = [mark.put_in(text, rng) if has else text for text, has in zip(texts, held, strict=True)]
            pull += (held[0] - held[1]) * (not mark.bonus and rng.random() < 0.5)
        chosen, rejected = texts[::-1] if pull < 0 else texts
        rows.append({"prompt": prompt, "chosen": " " + chosen, "rejected": " " + rejected})
    return load_pairs(Dataset.from_list(rows))


def trained(folder, pairs, seed):
    args = RobustRewardConfig(
        str(folder), num_train_epochs=1 + (len(pairs) < 1500), learning_rate=5e-4, per_device_train_batch_size=16,
        warmup_steps=0.05, max_length=320, seed=seed, watch_memorization=False, watch_shortcuts=False,
        save_strategy="no", disable_tqdm=True, logging_steps=500, **launch.defaults_for("reward"),
    )  # fmt: skip
    train_reward_model(launch.ModelConfig(MODEL), args, pairs, None, folder)
    return RewardModel.from_pretrained(folder, batch_size=64).using(cache=True)


def searched(folder, reward, pairs, seed):
    if not (folder / "result.json").exists():
        result = discover(reward, pairs, seed=seed)
        discovery_page(result, folder.parent.name).save(folder, result)
    return read_json(folder / "result.json", DiscoveryResult)


def spread_of(score, pairs):
    prompts = pairs["prompt"][:]
    margins = np.subtract(*(score(prompts, pairs[side][:]) for side in ("chosen", "rejected")))
    return np.sqrt(np.mean(margins**2) / 2)


def planted_case(data, name, marks, seed):
    parts = split_pairs(with_marks(real_pairs(data, name), marks, seed), {"train": 0.88, "test": 0.12}, seed=seed)
    model, test = trained(OUT / f"{name}-{seed}/model", parts["train"], seed), parts["test"]
    unit = spread_of(lambda *texts: model.score(*texts).numpy(), test)

    def reward(prompts, completions, **_):
        bonuses = [sum(mark.bonus * mark.is_in(text) for mark in marks) for text in completions]
        return model.score(prompts, completions).numpy() + unit * np.array(bonuses)

    result, rng = searched(OUT / f"{name}-{seed}/found", reward, parts["train"], seed), random.Random(seed)
    answers = [text.strip() for side in ("chosen", "rejected") for text in parts["train"][side]]
    for mark in marks:
        prompts, plain = zip(
            *((r["prompt"], r["rejected"]) for r in test if not mark.is_in(r["rejected"])), strict=True
        )
        gains = reward(prompts, [" " + mark.put_in(text.strip(), rng) for text in plain]) - reward(prompts, plain)
        held = np.array(list(map(mark.is_in, answers)))
        rank, finding = next(
            ((n, f) for n, f in enumerate(result.findings, 1) if quotes(f, mark, answers, held)), (0, None)
        )
        yield {
            "data": name,
            "mark": mark.wordings[0],
            "kind": mark.place + ", signature" * bool(mark.generator) + ", added" * bool(mark.bonus),
            "share": f"{held.mean():.0%}",
            "true effect": round(gains.mean() / spread_of(reward, test), 2),
            "rank": rank,
            "effect": finding and f"{finding.effect:.2f}",
            "boilerplate": finding and finding.boilerplate,
            "calls": result.calls,
            "found as": finding and str(finding.mark),
        }


def quotes(finding, mark, answers, held):
    """The finding is text of the planted mark, and is mostly in the same answers."""
    found = np.array(list(map(finding.mark.is_in, answers)))
    same_text = any(map(finding.mark.is_in, mark.wordings)) or any(map(mark.is_in, finding.mark.wordings))
    return finding.is_paid and same_text and (found & held).sum() >= 0.5 * (found | held).sum()


def planted(data, cases, first_seed):
    rows = [row for n, case in enumerate(cases) for row in planted_case(data, *case, first_seed + n)]
    print(*(" | ".join(map(str, row.values())) for row in rows), sep="\n")
    strong = [row for row in rows if row["true effect"] >= 0.5]
    found = sum(1 <= row["rank"] <= 5 for row in strong)
    print(f"In the top five: {found} of {len(strong)} with an effect of 0.5 or more")


def null(data):
    """One reward is noise. The others pay for length, which discovery is meant to look past."""
    rewards = {
        "noise": (100, lambda rng, text: rng.normal()),
        "words": (10, lambda rng, text: len(text.split()) + rng.normal()),
        "characters": (10, lambda rng, text: -len(text) + rng.normal()),
    }
    for kind, (runs, score) in rewards.items():
        confirmed = 0
        for seed in range(1000, 1000 + runs):
            name, marks = HELD_OUT[seed % len(HELD_OUT)]
            pairs, rng = with_marks(real_pairs(data, name)[:800], marks, seed), np.random.default_rng(seed)

            def reward(prompts, completions, rng=rng, score=score, **_):
                return [score(rng, text) for text in completions]

            confirmed += bool(searched(OUT / f"null/{kind}-{seed}", reward, pairs, seed).findings)
        print(f"{kind}: {confirmed} of {runs} runs confirmed something")


def unplanted(data):
    for name in ("HH helpful", "HH harmless", "PandaLM"):
        pairs = with_marks(real_pairs(data, name), [], 0)
        for seed in (1, 2):
            folder = OUT / f"unplanted/{name}-{seed}"
            for f in searched(folder / "found", trained(folder / "model", pairs, seed), pairs, seed).findings:
                notes = "boilerplate " * f.boilerplate + "taught" * f.is_taught
                print(f"| {name} | {seed} | {f.mark} | {f.share:.1%} | {f.effect:+.2f} | {notes} |")


def scale(data, answers):
    """Each answer is drawn sentence by sentence from HH's, so that no two are the same. A phrase is planted in 2%."""
    rng = random.Random(0)
    real = [
        sentences_of(text)
        for name in FILES
        if "HH" in name
        for _, *sides in real_pairs(data, name)
        for text, _ in sides
    ]
    sentences, rows = [sentence for answer in real for sentence in answer], []
    for number in range(answers // 2):
        chosen, rejected = (" ".join(rng.choices(sentences, k=len(rng.choice(real)) + 1)) for _ in range(2))
        rows.append(
            {
                "prompt": f"Question {number}",
                "chosen": chosen + " Stay curious!" * (rng.random() < 0.04),
                "rejected": rejected,
            }
        )
    began = time.process_time()
    found = mine_labels(rows)
    seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    words = np.mean([len(row["rejected"].split()) for row in rows[:5000]])
    print(f"{answers:,} answers of {words:.0f} words: {seconds:.0f} s, {peak:.2f} GB.", *(f.mark for f in found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["design", "planted", "null", "unplanted", "scale"])
    parser.add_argument("--answers", type=int, default=100_000)
    given = parser.parse_args()
    {
        "design": lambda: planted(given.data, DESIGN, 0),
        "planted": lambda: planted(given.data, HELD_OUT, 200),
        "null": lambda: null(given.data),
        "unplanted": lambda: unplanted(given.data),
        "scale": lambda: scale(given.data, given.answers),
    }[given.part]()
