"""What a run would do and what each stage would cost, worked out with no model but the tokenizer."""

import numpy as np
from datasets import Dataset

from robust_rlhf.auditing.reliance import Diagnosis, Shortcut
from robust_rlhf.discovery.search import MAX_CALLS
from robust_rlhf.features.marks import Mark
from robust_rlhf.pipeline.experiment import FOLDS
from robust_rlhf.pipeline.options import RunOptions
from robust_rlhf.pipeline.repairs.base import RunSize, arm_name, plan_arms
from robust_rlhf.pipeline.run import run_parts
from robust_rlhf.pipeline.stages import pairs_per_step
from robust_rlhf.report.page import Page, Table
from robust_rlhf.scoring.as_trained import encoder_for_training
from robust_rlhf.scoring.encoding import set_template
from robust_rlhf.scoring.loading import load_config, load_tokenizer
from robust_rlhf.shaping.shape import MAX_FIT_PAIRS
from robust_rlhf.stats.intervals import Estimate
from robust_rlhf.trainers.launch import ModelConfig
from robust_rlhf.trainers.preparation import sample_rows
from robust_rlhf.trainers.reward import RobustRewardConfig

_BACKWARD = 3
_FOUND = [Shortcut(name, Estimate(), Estimate()) for name in ("length", Mark(("any phrase",)).name)]
_EVERY_FAULT = Diagnosis(_FOUND, Estimate(), True, 1)
_NO_FAULT = Diagnosis([], Estimate(), False, 0)


def run_cost(pairs: Dataset, model: ModelConfig, args: RobustRewardConfig, options: RunOptions) -> Page:
    options.check()
    parts = run_parts(pairs, options, args.seed)
    tokenizer = load_tokenizer(model.model_name_or_path, model.model_revision, args.trust_remote_code)
    config = load_config(model.model_name_or_path, model.model_revision, args.trust_remote_code)
    set_template(tokenizer, args.chat_template_path)
    sides = encoder_for_training(config, tokenizer, text_pair=args.text_pair).encode_pairs(
        sample_rows(parts["train"], 500)
    )
    text = float(np.mean([len(ids) for side in sides for ids in side]))
    size, batch = len(parts["train"]), pairs_per_step(args)
    epochs = args.max_steps * batch / size if args.max_steps > 0 else args.num_train_epochs
    training, fitting = 2 * text * size * epochs, 2 * text * min(size, MAX_FIT_PAIRS)
    pool = options.num_prompts * options.best_of if options.end_in == "best_of_n" else 0
    comparing = text * (2 * (len(parts["validation"]) + len(parts["test"])) + pool)
    possible, certain = (plan_arms(found, options, epochs) for found in (_EVERY_FAULT, _NO_FAULT))

    # Each stage's name, when it runs, and the tokens that the reward model trains on and reads.
    stages = [] if options.discover is False else [("Discovery", "yes", 0.0, text * MAX_CALLS)]
    notes = [f"Nothing was run. {size:,} pairs would train, at about {text:.0f} tokens a text."]
    plan = RunSize(parts["train"], options, text, args.seed, batch)
    costs = {name: repair.cost(plan) for name, repair in {r.name: r for arm in possible for r in arm}.items()}
    stages += [(f"Preparing {name}", "yes", 0.0, cost.tokens_read) for name, cost in costs.items() if cost.tokens_read]
    notes += [cost.note for cost in costs.values() if cost.note]
    trained = set()
    for arm in possible:
        name, base = arm_name(arm), arm_name(tuple(repair for repair in arm if repair.needs == "training"))
        new = base not in trained
        more = 1 + sum(costs[repair.name].added_pairs for repair in arm)
        when = "yes" if name in map(arm_name, certain) else "if diagnosed"
        stages.append((f"Arm: {name}", when, new * more * training, new * comparing + (name != base) * fitting))
        trained.add(base)
    notes.append(
        f"The policy gives {pool:,} answers of {options.max_new_tokens} tokens at most, twice with a shortcut."
        if pool
        else f"Then up to three policies train by {options.end_in.upper()}, for as long as --policy_args says."
    )
    if options.cross_fit is not False:
        notes.append(f"If the test pairs are too few, the baseline and one or two arms train {FOLDS} more times each.")
    stages.append(("At most", "", sum(stage[2] for stage in stages), sum(stage[3] for stage in stages)))
    rows = [
        [name, when, f"{trains:,.0f}", f"{reads:,.0f}", f"{(trains + reads / _BACKWARD) / training:.1f}"]
        for name, when, trains, reads in stages
    ]
    return Page(
        "The run's cost", "", notes, Table(["Stage", "Runs", "Tokens trained", "Tokens read", "In trainings"], rows)
    )
