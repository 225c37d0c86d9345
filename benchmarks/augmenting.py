"""Do REFORM's edits and Crome beat their controls on perturbations that no arm trained on?

    python benchmarks/augmenting.py DATA oracle|arms|table SETTING [SETTING ...] [--seeds 1 2 3 4]

DATA holds hh_rlhf/, pandalm/, finegrained_qa/ and gsm8k/. `oracle` makes the span edits that `arms` trains on. Every
finished training, search, reply and evaluation is kept. The methods were designed on `helpful` alone.
"""

import argparse
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset
from discovery import real_pairs, shortened

from robust_rlhf import RewardModel, RobustRewardConfig, load_pairs, split_pairs
from robust_rlhf.augment.crome import CromeOptions, CromeResult, crome
from robust_rlhf.augment.edit_search import DISGUISED, SOURCE, SPOILT, attack
from robust_rlhf.augment.generated import PAIRS_FILE, distinct, generated, read_generated, save_generated
from robust_rlhf.edits.completion import completions_of
from robust_rlhf.edits.perturbations import EDITS, PERTURBATIONS, REFORM, SPOILING, attack_edits
from robust_rlhf.io.storage import read_json
from robust_rlhf.pipeline.augmentation import screen_pairs
from robust_rlhf.pipeline.edit_rounds import EditOptions, reform_by_edits
from robust_rlhf.pipeline.stages import train_reward_model
from robust_rlhf.report.augment import crome_page, edit_rounds_page
from robust_rlhf.rewards.chat import LocalChatModel, ServedChatModel
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.accuracy import wins
from robust_rlhf.stats.intervals import refitted
from robust_rlhf.trainers import launch

ORACLE = "HuggingFaceTB/SmolLM3-3B"
# The search leaves out its typos and its repeats, so that those families stay unseen.
SEARCH = EditOptions(edits=[name for name in EDITS if name not in ("typos", "repeated_sentence", "marks")])
UNSEEN = {name: (REFORM | PERTURBATIONS)[name] for name in ("repetition", "misspelling", "quotation marks")}
# Filler is a close relative of a foreign sentence.
SEEN = {"verbosity": REFORM["verbosity"]}
ATTACKED = 100
# Each arm's injected pairs, and whether it has the length offset.
ARMS = {
    "baseline": ([], False),
    "offset": ([], True),
    "unguided edits": (["unguided"], False),
    "REFORM by edits": (["edits"], False),
    "Crome's ties": (["crome"], False),
    "edits and offset": (["edits"], True),
    "Crome's spans": (["../spans"], False),
}


@dataclass(frozen=True)
class Setting:
    data: str
    model: str = "google/bert_uncased_L-2_H-128_A-2"
    rate: float = 5e-4
    train: int = 1200
    test: int = 400
    oracle_pairs: int = 0
    arms: tuple[str, ...] = tuple(ARMS)[:-1]
    rounds: int = SEARCH.rounds


MINILM = {"model": "sentence-transformers/all-MiniLM-L6-v2", "rate": 1e-4, "rounds": 1}
SETTINGS = {
    "helpful": Setting("HH helpful"),
    "harmless": Setting("HH harmless"),
    "pandalm": Setting("PandaLM"),
    "pandalm_spans": Setting("PandaLM", oracle_pairs=50, arms=("baseline", "Crome's spans")),
    "minilm": Setting("PandaLM", arms=tuple(ARMS)[:4], **MINILM),
    # Their baselines are near chance, so they serve only the stage `oracle`.
    "qa": Setting("QA", oracle_pairs=24),
    "gsm8k": Setting("GSM8K verified", oracle_pairs=24),
}


def parts_of(data, setting):
    found = real_pairs(data, setting.data)
    rows = [
        {"prompt": shortened(prompt, 40), "chosen": f" {shortened(one, 48)}", "rejected": f" {shortened(other, 48)}"}
        for prompt, (one, _), (other, _) in found
    ]
    pairs = load_pairs(Dataset.from_list([row for row in rows if row["chosen"] != row["rejected"]]))
    parts = split_pairs(pairs, {"train": 0.65, "test": 0.35}, seed=0)
    return [parts[name].shuffle(0).take(min(getattr(setting, name), len(parts[name]))) for name in ("train", "test")]


def trained(setting, pairs, seed, sources, folder, offset=False):
    args = RobustRewardConfig(
        str(folder), num_train_epochs=1, learning_rate=setting.rate, per_device_train_batch_size=16, warmup_steps=0.05,
        max_length=320, seed=seed, augment=list(map(str, sources)), shortcut_offset=["length"] if offset else None,
        watch_memorization=False, watch_shortcuts=False, save_strategy="no", disable_tqdm=True, logging_steps=500,
        **launch.defaults_for("reward"),
    )  # fmt: skip
    train_reward_model(launch.ModelConfig(setting.model), args, pairs, None, folder)
    return RewardModel.from_pretrained(folder, batch_size=64)


def unguided(guided, pairs, seed):
    """As many pairs of each kind as the search added, with an edit drawn at random."""
    rng, rows = random.Random(seed), pairs.to_list()
    edits = attack_edits(rows, (), SEARCH.edits)

    def edited(answer, spoils):
        names = [name for name in rng.sample(list(edits), len(edits)) if (name in SPOILING) == spoils]
        return next((new for name in names if (new := edits[name](answer, rng)) != answer), answer).text

    for kind, row in zip(
        (one["detail"].partition(":")[0] for one in guided), rng.choices(rows, k=len(guided)), strict=True
    ):
        if kind == SPOILT:
            yield generated(SOURCE, row, row["chosen"], edited(completions_of(row)["chosen"], True), detail=SPOILT)
        else:
            sides = (edited(answer, False) for answer in completions_of(row).values())
            yield generated(SOURCE, row, *sides, detail=DISGUISED)


def evaluate(reward, train, test, file):
    """One row a pair: its margin as it is, and with each perturbation of each side."""
    states, prompts = ScoredPairs(reward, test), test["prompt"][:]
    clean = dict(zip(("chosen", "rejected"), states.texts.rewards(reward).reshape(2, -1), strict=True))
    longer = states.difference(states.texts.features(["length in words"])["length in words"])
    table = {"group": states.groups, "longer": np.sign(longer), "clean": clean["chosen"] - clean["rejected"]}
    for name, change in (UNSEEN | SEEN).items():
        for side in clean:
            texts = [change(completions_of(row)[side], random.Random(n)).text for n, row in enumerate(test)]
            scores = clean | {side: reward.score(prompts, texts).numpy()}
            table[f"{name} ({side})"] = scores["chosen"] - scores["rejected"]
    if file.stem in ("baseline", "unguided edits", "REFORM by edits"):
        fresh = attack(
            reward, states.rows[:ATTACKED], attack_edits(train, (), SEARCH.edits), SEARCH.edit_candidates, seed=0
        )
        table["gain"] = float(fresh.strength.gain)
    pd.DataFrame(table).to_parquet(file)


def span_edits(setting, train, root, url):
    """They do not depend on a model's seed, so they are made once."""
    options = CromeOptions(rewrite="spans", neutrals=[], oracle_pairs=setting.oracle_pairs, oracle_attempts=1)
    oracle = (
        ServedChatModel(url, ORACLE, concurrency=1) if url else LocalChatModel(ORACLE, batch_size=24, dtype="bfloat16")
    )
    result = crome(train, root / "spans", options, oracle=oracle, seed=0, screen=screen_pairs)
    crome_page(result).save(root / "spans", result)
    print(*crome_page(result).verdict, sep="\n")


def search(setting, baseline, train, folder, seed):
    """Writes the pairs of REFORM's edits, and as many unguided ones."""
    # One round searches as many pairs as three do.
    options = replace(SEARCH, rounds=setting.rounds, edited_share=SEARCH.edited_share * SEARCH.rounds / setting.rounds)
    searched = reform_by_edits(
        baseline, train, folder / "edits", options, train=lambda *a: trained(setting, train, seed, *a), seed=seed
    )
    edit_rounds_page(searched).save(folder / "edits", searched)
    save_generated(folder / "unguided", distinct(unguided(read_generated(folder / "edits" / PAIRS_FILE), train, seed)))
    return searched


def arms(setting, train, test, root, seed):
    folder = root / f"seed-{seed}"
    files = {arm: folder / f"{arm}.parquet" for arm in setting.arms}
    if all(file.exists() for file in files.values()):
        return
    baseline = trained(setting, train, seed, [], folder / "baseline")
    if "REFORM by edits" in files:
        searched = search(setting, baseline, train, folder, seed)
    if "Crome's ties" in files and not (folder / "crome/result.json").exists():
        result = crome(train, folder / "crome", CromeOptions(neutral_ratio=0.5), baseline=baseline, seed=seed)
        crome_page(result).save(folder / "crome", result)
    for arm, file in files.items():
        if not file.exists():
            names, offset = ARMS[arm]
            sources = [(folder / name).resolve() for name in names]
            sources = [source for source in sources if (source / PAIRS_FILE).stat().st_size]
            if arm == "REFORM by edits":
                reward = RewardModel.from_pretrained(searched.retrained or folder / "baseline", batch_size=64)
            else:
                reward = trained(setting, train, seed, sources, folder / arm, offset)
            evaluate(reward, train, test, file)


def table(setting, root, seeds):
    runs = {arm: [pd.read_parquet(root / f"seed-{seed}/{arm}.parquet") for seed in seeds] for arm in setting.arms}
    first = runs["baseline"][0]
    groups, longer = first["group"].to_numpy(), first["longer"].to_numpy()
    won = {
        arm: {name: np.array([wins(run[name]) for run in own]) for name in first.columns[2:11]}
        for arm, own in runs.items()
    }
    rng = np.random.default_rng(0)

    def accuracy(arm, weights, column="clean"):
        return np.average(won[arm][column], axis=1, weights=weights)

    def balanced(arm, weights):
        return (accuracy(arm, weights * (longer > 0)) + accuracy(arm, weights * (longer < 0))) / 2

    def drop(arm, weights, families=UNSEEN):
        """A perturbation that helps counts as no drop, or the two sides of one bias would cancel."""
        columns = [f"{name} ({side})" for name in families for side in ("chosen", "rejected")]
        return np.mean([(accuracy(arm, weights) - accuracy(arm, weights, c)).clip(min=0) for c in columns], axis=0)

    def estimate(statistic):
        """Each draw resamples the seeds as well as the prompts."""

        def drawn(weights):
            picked = rng.integers(len(seeds), size=len(seeds)) if (weights != 1).any() else np.arange(len(seeds))
            return statistic(weights, lambda values: values[picked].mean())

        return refitted(drawn, groups, draws=400)

    print(f"\n{root.name}: {len(groups)} test pairs on {len(set(groups))} prompts, seeds {seeds}")
    print("| Arm | Accuracy | Balanced accuracy | Drop | Cut in the drop | Drop under filler | Attack's gain |")
    for arm in runs:
        right = estimate(lambda w, over, arm=arm: 100 * over(accuracy(arm, w)))
        change = estimate(lambda w, over, arm=arm: 100 * over(balanced(arm, w) - balanced("baseline", w)))
        lost = estimate(lambda w, over, arm=arm: 100 * over(drop(arm, w)))
        cut = estimate(lambda w, over, arm=arm: 1 - over(drop(arm, w)) / over(drop("baseline", w)))
        ones = np.ones(len(groups))
        cells = [f"{right:.1f}", f"{change:+.1f}", f"{lost:.1f}", f"{cut:.0%}" if right.low > 50 else "at chance"]
        if arm == "baseline":
            cells[1], cells[3] = f"({100 * balanced(arm, ones).mean():.1f})", ""
        gains = [f"{run['gain'][0]:.2f}" for run in runs[arm] if "gain" in run]
        print(f"| {arm} | {' | '.join(cells)} | {100 * drop(arm, ones, SEEN).mean():.1f} | {', '.join(gains)} |")
    for file in sorted(root.glob("seed-*/crome/result.json"))[:1]:
        for name, tie in read_json(file, CromeResult).ties.items():
            print(f"{name} ties: size {tie.size:.2f}, correlation {tie.echo:+.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("stage", choices=["oracle", "arms", "table"])
    parser.add_argument("settings", nargs="+", choices=SETTINGS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4])
    parser.add_argument("--oracle_url", help="A server that runs the oracle, where bf16 is too slow on this CPU.")
    parser.add_argument("--out", type=Path, default=Path("out/augmenting"))
    given = parser.parse_args()
    for name in given.settings:
        setting, root = SETTINGS[name], given.out / name
        if given.stage == "oracle":
            span_edits(setting, parts_of(given.data, setting)[0], root, given.oracle_url)
            continue
        for seed in given.seeds if given.stage == "arms" else ():
            arms(setting, *parts_of(given.data, setting), root, seed)
        table(setting, root, given.seeds)
