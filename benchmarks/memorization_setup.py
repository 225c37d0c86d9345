"""The data and the training recipe that the memorization benchmarks share. Every ensemble is kept, and resumes."""

import csv
import gzip
import logging
import random
from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path

import datasets
import transformers
from datasets import Dataset

from robust_rlhf import RobustRewardConfig, RobustRewardTrainer, load_pairs
from robust_rlhf.memorization.scores import HISTORY_FILE
from robust_rlhf.pipeline.ensemble import Ensemble, EnsembleOptions
from robust_rlhf.scoring.encoding import TextEncoder
from robust_rlhf.scoring.loading import load_tokenizer

MODEL = "google/bert_uncased_L-2_H-128_A-2"
OUT = Path("out/memorization")
FLIPPED = 0.05
SIGNATURES = {"ada": "well ,", "bede": "frankly ,", "cato": "to me ,", "dido": "you see ,"}

datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
logging.basicConfig(format="%(message)s")
logging.getLogger("robust_rlhf").setLevel(logging.INFO)


def recipe(name, **changes):
    options = {
        "num_train_epochs": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 32, "warmup_steps": 0.05,
        "per_device_eval_batch_size": 64, "max_length": 256, "pad_to_multiple_of": None, "seed": 0,
        "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "watch_shortcuts": False,
        "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "activation_checkpointing": False,
    }  # fmt: skip
    return RobustRewardConfig(str(OUT / name), **options | changes)


def trained_ensemble(name, pairs, members=25, group_by=None, **changes):
    ensemble = Ensemble(pairs, MODEL, recipe(name, **changes), EnsembleOptions(members=members, group_by=group_by))
    ensemble.train()
    return ensemble


def sentiment_edits(data, width):
    """From each IMDb review and its edit, the `width` words that differ most: the positive and the negative version."""
    reviews = defaultdict(dict)
    with gzip.open(Path(data, "imdb_counterfactual/train_paired.tsv.gz"), "rt") as stream:
        for row in csv.DictReader(stream, delimiter="\t"):
            reviews[row["batch_id"]][row["Sentiment"]] = row["Text"].replace("<br />", " ").split()
    for sides in reviews.values():
        positive, negative = sides["Positive"], sides["Negative"]
        edits = [op[1:] for op in SequenceMatcher(None, positive, negative, False).get_opcodes() if op[0] == "replace"]
        if edits:
            i, _, j, _ = max(edits, key=lambda first: sum(0 <= edit[0] - first[0] < width - 3 for edit in edits))
            before = min(3, i, j)
            yield " ".join(positive[i - before :][:width]), " ".join(negative[j - before :][:width])


def flipped_pairs(data, count=1000):
    """The positive version wins, except in 5% of the pairs. Returns the pairs, and the ids of those."""
    edits = list(sentiment_edits(data, 12))[:count]
    flipped = set(random.Random(0).sample(range(count), round(FLIPPED * count)))
    rows = [
        {"prompt": f"{n}:", "chosen": " " + sides[n in flipped], "rejected": " " + sides[n not in flipped]}
        for n, sides in enumerate(edits)
    ]
    return load_pairs(Dataset.from_list(rows)), flipped


def planted_pairs(data, planted, count=600):
    """Four generators sign their answers, and 60 users come in three waves. The positive version wins, unless:

    with `generator`, half of the pairs that hold an answer by `ada` go to it, whatever it says; with `wave`, the users
    of the last wave answer at random. In the control, as many labels are as random, with no regard to either.
    """
    rng, rows = random.Random(0), []
    for number, edit in enumerate(list(sentiment_edits(data, 8))[:count]):
        models, user, draw, coin = rng.sample(list(SIGNATURES), 2), rng.randrange(60), rng.random(), rng.randrange(2)
        winner = {
            "generator": models.index("ada") if "ada" in models and draw < 0.5 else 0,
            "wave": coin if user % 3 == 2 else 0,
            "control": coin if draw < 1 / 3 else 0,
        }[planted]
        answers = [f" {SIGNATURES[model]} {text}" for model, text in zip(models, edit, strict=True)]
        rows.append(
            {"prompt": f"{number}:", "response_a": answers[0], "response_b": answers[1], "winner": "ab"[winner]}
            | {"model_a": models[0], "model_b": models[1], "user": f"u{user}", "wave": f"wave {user % 3 + 1}"}
        )
    return load_pairs(Dataset.from_list(rows))


def human_pairs(data, name):
    """PandaLM or Tulu, without ties. Every answer is cut to the same share, so that lengths keep their order."""
    file, share = {
        "pandalm": ("pandalm/testset-v1.json", 1 / 2),
        "tulu": ("tulu_human_eval/annotations.jsonl.gz", 1 / 4),
    }[name]
    pairs = load_pairs(Path(data, file), verdicts={0: "tie", 1: "first", 2: "second"})

    def shortened(row):
        sides = {side: row[side].split() for side in ("chosen", "rejected")}
        cut = {side: " " + " ".join(words[: 4 + round(share * len(words))][:96]) for side, words in sides.items()}
        if name == "pandalm":
            cut |= zip(("model_a", "model_b"), row["cmp_key"].split("_")[:: -1 if row["swapped"] else 1], strict=True)
        return cut | {"prompt": " ".join(row["prompt"].split()[:12])}

    kept = ["prompt", "chosen", "rejected", "pair_id", "tie", "human_margin", "model_a", "model_b", "evaluator"]
    pairs = pairs.map(shortened, keep_in_memory=True)
    return pairs.select_columns([column for column in kept if column in pairs.column_names])


def reference_pairs(data):
    """HH helpful, numbered as in the reference ensemble."""
    files = (Path(data, f"hh_rlhf/helpful-{part}.jsonl.gz") for part in ("base", "rejection-sampled"))
    joined = datasets.concatenate_datasets([load_pairs(file, ties=True) for file in files])
    return joined.remove_columns("pair_id").add_column("pair_id", list(range(len(joined))))


def reference_stand_in(data):
    """Five small models on the reference's pairs. They read the last 48 tokens, where the reference read 192."""
    pairs, encoder = reference_pairs(data), TextEncoder(load_tokenizer(MODEL))
    for name, side in zip(("chosen_ids", "rejected_ids"), encoder.encode_pairs(list(pairs)), strict=True):
        pairs = pairs.add_column(name, [encoder.keep_end(ids, 48) for ids in side])
    return trained_ensemble("reference-stand-in", pairs, members=5, learning_rate=5e-4)


def one_run(name, pairs, model=MODEL, **changes):
    """The folder of an ordinary training run on all the pairs."""
    args = recipe(name, watch_final_pairs=-1, **changes)
    if not Path(args.output_dir, HISTORY_FILE).exists():
        RobustRewardTrainer(model, args, train_dataset=pairs).train()
    return args.output_dir
