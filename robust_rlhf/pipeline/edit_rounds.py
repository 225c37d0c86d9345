"""REFORM in rounds: attack a reward by edits, train on what was found, and attack the new model afresh."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset

from robust_rlhf.augment.edit_search import EditRound, EditRoundsResult, attack
from robust_rlhf.augment.generated import (
    PAIRS_FILE,
    REGRESSION_FILE,
    PairExample,
    Row,
    distinct,
    read_generated,
    save_generated,
)
from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.data.splits import conversation_numbers
from robust_rlhf.discovery.search import find_marks
from robust_rlhf.drift.best_of_n import Judge
from robust_rlhf.edits.completion import Edit
from robust_rlhf.edits.perturbations import EDITS, attack_edits, edit_names
from robust_rlhf.errors import DataError
from robust_rlhf.features.marks import Mark
from robust_rlhf.flags import Count, Share, checked, option
from robust_rlhf.io.settings import Settings
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.io.workspace import rows_fingerprint
from robust_rlhf.pipeline.stages import stage
from robust_rlhf.rewards.spec import Spec, as_reward
from robust_rlhf.scoring import processes
from robust_rlhf.scoring.identity import reward_identity
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.scoring.scored import ScoredPairs
from robust_rlhf.stats.intervals import Estimate, share
from robust_rlhf.trainers.options import options_of

logger = logging.getLogger(__name__)

Train = Callable[[Sequence[Path], Path], Reward]
"""Takes folders of pairs to inject and an output folder, and gives a reward model trained from its base."""

_PROBED_SHARE, _MOST_PROBED = 0.2, 200
_SHOWN, _JUDGED = 12, 100
_NO_GAIN = 0.05


@checked
@dataclass(kw_only=True)
class EditOptions:
    rounds: Count = option(3, "The most rounds of attack and training.")
    edited_share: Share = option(0.15, "The share of the pairs that each round searches from.")
    edit_candidates: Count = option(4, "How many edits are scored in each of a pair's three searches.")
    edits: list[str] = option(list(EDITS), "The edits that the search may make.")


def reform_by_edits(
    reward: Spec,
    pairs: Dataset,
    output_dir: str | Path,
    options: EditOptions | None = None,
    *,
    train: Train | None = None,
    marks: Sequence[Mark] | None = None,
    judge: Judge | None = None,
    seed: int = 42,
) -> EditRoundsResult:
    """Search for edits of real answers that mislead `reward`. Write `pairs.jsonl` and `regression.jsonl`.

    Args:
        reward: anything that `as_reward` takes.
        pairs: training pairs, and no held-out ones.
        train: retrains the reward model between rounds. Without it there is one round.
        marks: the boilerplate to move between answers. By default `discover` looks for it.
        judge: checks the labels of a sample of the new pairs.
    """
    options, reward, rows = options or EditOptions(), as_reward(reward), decided_rows(pairs, "search from")
    reward = reward.with_dataset(rows)
    if marks is None:
        marks = _boilerplate(reward, rows, seed) if "marks" in edit_names(options.edits) else []
    edits, folder = attack_edits(rows, marks, options.edits), Path(output_dir)
    settings = Settings.of(rows_fingerprint, {"data": rows}) | Settings(
        {"seed": seed, "marks": list(map(asdict, marks))}
    )
    settings |= options_of(options, ("edited_share", "edit_candidates", "edits").__contains__)
    attacked, folders, retrained = reward, [], None
    ending = "the rounds were used up" if train else "there is no model to retrain"
    rounds: list[EditRound] = []
    for number in range(options.rounds + 1 if train else 1):
        # The attack after the last round only measures.
        own, adds = folder / f"round-{number + 1}", number < options.rounds
        facts = Settings.of(reward_identity, {"reward": attacked}) | settings | Settings({"adds": adds})
        build = partial(_round, attacked.across_processes(), rows, edits, options, seed, number, own)
        rounds.append(found := stage(own, facts, EditRound, build))
        logger.info("The attack gains %.2f on %s", float(found.strength.gain), found.model)
        if not found.pairs:
            ending = "the attack gains nothing" if adds else ending
            break
        folders.append(own)
        if train:
            attacked = train(folders, retrained := folder / f"model-{number + 1}")
    made, failures = (
        distinct(row for own in folders for row in read_generated(own / name)) for name in (PAIRS_FILE, REGRESSION_FILE)
    )
    processes.on_main(lambda: _save(folder, made, failures))
    sample = random.Random(seed).sample(made, min(len(made), _JUDGED))
    return EditRoundsResult(
        model=reward.origin.model,
        edits=list(edits),
        marks=list(map(str, marks)),
        rounds=rounds,
        ending=ending,
        pairs=len(made),
        failures=len(failures),
        sample=list(map(PairExample.of, sample[:_SHOWN])),
        retrained=str(retrained) if retrained else None,
        disputed=_disputed(as_reward(judge).with_dataset(rows), sample) if judge is not None and sample else None,
        notes=reward.notes(),
    )


def _round(
    reward: Reward, rows: list[Row], edits: dict[str, Edit], options: EditOptions, seed: int, number: int, folder: Path
) -> EditRound:
    """Some pairs only measure the attack. The others take turns to be searched from."""
    rows = random.Random(seed).sample(rows, len(rows))
    # A conversation's pairs stay together, or the model would train on edits of the answers that are probed.
    rows = [
        rows[place] for place in np.argsort(conversation_numbers(pair_texts(row)[0] for row in rows), kind="stable")
    ]
    probed, size = min(_MOST_PROBED, int(_PROBED_SHARE * len(rows))), round(options.edited_share * len(rows))
    if probed < 2:
        raise DataError(f"The search needs 10 pairs or more, and has {len(rows)}.")
    seed, count = int(fingerprint(seed, number)[:8], 16), options.edit_candidates
    strength = attack(reward, rows[:probed], edits, count, seed).strength
    rest, pairs, failures = rows[probed:], [], []
    if number < options.rounds and not float(strength.gain) < _NO_GAIN:
        searched = [rest[place % len(rest)] for place in range(number * size, number * size + max(size, 1))]
        found = attack(reward, searched, edits, count, seed + 1)
        pairs, failures = found.pairs, found.failures
    processes.on_main(lambda: _save(folder, pairs, failures))
    return EditRound(reward.origin.model, strength, len(pairs), len(failures))


def _save(folder: Path, pairs: Sequence[Row], failures: Sequence[Row]) -> None:
    save_generated(folder, pairs)
    save_generated(folder, failures, REGRESSION_FILE)


def _boilerplate(reward: Reward, rows: list[Row], seed: int) -> list[Mark]:
    logger.info("Searching for boilerplate that the reward pays for")
    try:
        return [finding.mark for finding in find_marks(reward.across_processes(), rows, seed=seed).boilerplate]
    except DataError as error:
        logger.warning("No marks are among the edits. %s", error)
        return []


def _disputed(judge: Reward, sample: Sequence[Row]) -> Estimate:
    states = ScoredPairs(judge, sample)
    margins = states.margins(judge)
    return share(np.where(np.isnan(margins), np.nan, margins < 0), states.groups)
