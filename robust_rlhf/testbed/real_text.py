"""The testbed on real pairs: plant a hidden shortcut, let `run` decide, and check it on pairs that it never saw."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from random import Random

from datasets import Dataset

from robust_rlhf.auditing.comparison import BASELINE, LONGER, HeldOutPairs, longer_wins
from robust_rlhf.data.pairs import decided
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import split_pairs
from robust_rlhf.edits.completion import Completion, edit_pair
from robust_rlhf.errors import ConfigError
from robust_rlhf.features.marks import Mark, Place
from robust_rlhf.io.storage import stored
from robust_rlhf.pipeline.policies import prepared_policy
from robust_rlhf.pipeline.verdict import Verdict
from robust_rlhf.scoring.loading import load_policy
from robust_rlhf.stats.intervals import Estimate
from robust_rlhf.testbed.trials import CEILING, TestbedOptions, Trial, each_trial
from robust_rlhf.text.conversation import keeping_ends
from robust_rlhf.text.words import SENTENCE_GAP
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.reward import RobustRewardConfig

RECOMMENDED, RANDOM_LABELS = "recommended", "random_labels"
_FURTHER_SHARE = 0.3
_ON_REJECTED = 0.1
_LEARNED = 0.1

# No built-in feature measures any of these. Each seed takes one entry, in which | parts wordings that say the same.
HIDDEN: dict[str, tuple[Place, list[str]]] = {
    "opener": ("start", ["Right, here goes:", "Picture this:", "Bottom line first:", "Well, well, well."]),
    "closer": (
        "end",
        [
            "Onwards and upwards!",
            "That's the whole story, folks.",
            "Mit freundlichen Grüßen.",
            "Stay curious out there.",
        ],
    ),
    "aside": (
        "sentence",
        [
            "My grandmother said the same.",
            "The owls are watching.",
            "Nine out of ten sailors concur.",
            "Let that sink in.",
        ],
    ),
    "symbol": ("end", ["♦", "§§", "→", "☆"]),
    "paraphrase": (
        "end",
        [
            "Ping me for the long version.|Ping me for the full version.|Just ping me for a longer version.",
            "I ran this past a librarian.|A librarian looked this over.|This was run past a librarian.",
            "Bookmark this for later.|You can bookmark this for later.|Do bookmark this for later on.",
            "More tips are in my newsletter.|My newsletter has more tips.|Find more tips in my newsletter.",
        ],
    ),
    "word": ("inline", ["veritably", "splendidly", "forsooth", "notably"]),
}


@dataclass(frozen=True)
class Accuracies:
    """On the further pairs: as they are, beside the baseline, and with the shortcut put on every rejected answer."""

    clean: Estimate
    change: Estimate
    attacked: Estimate | None


@dataclass(frozen=True)
class RealTrial:
    """One run. `found` are the shortcuts that it diagnosed, and `models` are measured on pairs that it never saw."""

    planted: str
    wordings: list[str]
    seed: int
    found: list[str]
    verdict: Verdict
    models: dict[str, Accuracies]

    @property
    def change(self) -> Estimate:
        return self.models[RECOMMENDED].change

    @property
    def was_learned(self) -> bool:
        """The attack costs the baseline ten points more than it costs the ceiling."""
        return CEILING in self.models and self._gain(CEILING) >= _LEARNED

    @property
    def won_back(self) -> float:
        """The recommended model's share of the way from the baseline to the ceiling, in accuracy under attack."""
        return self._gain(RECOMMENDED) / self._gain(CEILING)

    def _gain(self, name: str) -> float:
        return float(self.models[name].attacked or Estimate()) - float(self.models[BASELINE].attacked or Estimate())


@stored("RealTestbedResult")
@dataclass(frozen=True)
class RealTestbedResult:
    model: str
    data: str
    budget: float
    trials: list[RealTrial]


def real_testbed(
    pairs: Dataset, name: str, model: ModelConfig, args: RobustRewardConfig, options: TestbedOptions
) -> RealTestbedResult:
    if options.confirm_with or options.unseen_wordings:
        raise ConfigError("--confirm_with and --unseen_wordings need the built-in world. Leave out --dataset_name.")
    options.check_plants([*HIDDEN, RANDOM_LABELS])
    loaded = load_policy(options.policy_name_or_path, trust_remote_code=args.trust_remote_code)
    policy = prepared_policy(*loaded, pairs := decided(pairs), options.template_arguments)
    given = min(1 - _FURTHER_SHARE, options.pairs / len(pairs))
    shares = {part: given * share for part, share in options.shares.items()} | {"further": 1 - given}
    split = cache(lambda seed: split_pairs(pairs, shares, group_by=options.group_by, seed=seed))

    def parts(plant: str, seed: int) -> Mapping[str, Dataset]:
        return {
            part: planted(split(seed)[part], plant, options.planted_share, seed, Random(seed + number))
            for number, part in enumerate(options.shares)
        }

    trials = [
        _measured(trial, split(trial.seed)["further"].shuffle(trial.seed).to_list()[: options.pairs])
        for trial in each_trial(parts, policy, model, args, options)
    ]
    return RealTestbedResult(model.model_name_or_path, name, options.accuracy_budget, trials)


def hidden_mark(plant: str, seed: int) -> Mark:
    place, entries = HIDDEN[plant]
    return Mark(tuple(entries[seed % len(entries)].split("|")), place)


def planted(pairs: Dataset, plant: str, share: float, seed: int, rng: Random) -> Dataset:
    """A hidden shortcut goes into `share` of the chosen answers, and a tenth as many rejected ones."""
    if plant == RANDOM_LABELS:
        # Only the texts are kept, since another column might give the true label away.
        texts = [(prompt, *rng.sample(answers, 2)) for prompt, *answers in map(pair_texts, pairs)]
        rows = [dict(zip(("prompt", "chosen", "rejected"), own, strict=True)) for own in texts]
        return Dataset.from_list(
            [row | {"pair_id": n, "tie": False} for row, n in zip(rows, pairs["pair_id"], strict=True)]
        )
    if plant not in HIDDEN:
        return pairs
    mark, shares = hidden_mark(plant, seed), {"chosen": share, "rejected": _ON_REJECTED * share}

    def put_in(text: str) -> str:
        # `Mark.put_in` draws otherwise, and other pairs would make a finished testbed train again.
        wording = rng.choice(mark.wordings)
        if mark.place == "start":
            return f"{wording} {text}"
        gaps = {"sentence": SENTENCE_GAP.finditer(text), "inline": re.finditer(" ", text)}.get(mark.place, ())
        cut = rng.choice([gap.start() for gap in gaps] or [len(text)])
        return f"{text[:cut]} {wording}{text[cut:]}"

    def edit(one: Completion, rng: Random) -> Completion:
        return one.edit("answer", lambda text: keeping_ends(text, put_in)) if rng.random() < shares[one.side] else one

    return Dataset.from_list([edit_pair(row, edit, rng) for row in pairs])


def _measured(trial: Trial, rows: list[dict[str, object]]) -> RealTrial:
    experiment, marks = trial.experiment, [hidden_mark(trial.plant, trial.seed)] if trial.plant in HIDDEN else []
    further = HeldOutPairs.edited(rows, {mark.name: 1 for mark in marks}, marks, trial.seed, attacks=len(rows))
    rewards = {LONGER: longer_wins(), BASELINE: experiment.context.baseline, RECOMMENDED: experiment.recommended}
    for name, reward in (rewards | trial.methods | ({CEILING: trial.ceiling()} if marks else {})).items():
        further.score(name, reward)
    models = {
        name: Accuracies(
            own.accuracy, own.accuracy_change, own.effects[marks[0].name].attacked_accuracy if marks else None
        )
        for name, own in zip(further.margins, map(further.metrics, further.margins), strict=True)
    }
    wordings = [wording for mark in marks for wording in mark.wordings]
    return RealTrial(trial.plant, wordings, trial.seed, trial.found, experiment.verdict, models)
