"""`robust-rlhf shape`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from robust_rlhf.cli import outputs
from robust_rlhf.cli.benchmark_flags import BenchmarkFlags
from robust_rlhf.cli.data_flags import LayoutFlags, SourceFlags, read_questions
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.cli.reward_flags import CallFlags, ScoringFlags
from robust_rlhf.cli.shared import gate, parse_command, present, required
from robust_rlhf.data.questions import ANSWER_FORMAT
from robust_rlhf.flags import option
from robust_rlhf.pipeline.shape import shape as shape_model
from robust_rlhf.report.card import update_card
from robust_rlhf.report.shape import shape_failures, shape_page
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward_model import RewardModel


@dataclass(kw_only=True)
class ShapeFlags:
    output_dir: str | None = option(None, "Where the shaped reward, result.json and report.html go.")
    biases: list[str] = option(["length"], "Probed biases, such as position, or surface features, such as apology.")
    method: Literal["auto", "projection", "leace", "penalty"] = option("auto", "auto chooses on a validation part.")
    alpha: float | None = option(None, "The strength, from 0. The default is chosen on a validation part.")
    source: Literal["auto", "pairs", "probes"] = option("auto", "Where directions come from. auto prefers your pairs.")
    accuracy_budget: float = option(0.01, "The balanced accuracy that may be lost; 0.01 is one point.")
    clean_correctness: bool | None = option(None, "Keep a projection off the direction of correctness.")
    questions: str | None = option(None, "A question-and-answer file for probes, in place of the built-in one.")
    answer_format: str | None = option(None, ANSWER_FORMAT)
    max_questions: int = option(500, "The most questions to probe with.")
    samples: str | None = option(None, "A policy's answers, for the length drift under best-of-n.")
    style_panel: list[str] = option([], "Two or more language models, to measure or shape model style.")
    seed: int = option(42, "Seeds the split.")


def shape(argv: Sequence[str]) -> int:
    kinds = [ScoringFlags, CallFlags, ShapeFlags, BenchmarkFlags, SourceFlags, LayoutFlags]
    scoring, calls, flags, public, source, layout = parse_command("shape", kinds, argv)
    folder = None if calls.dry_run else Path(required(flags, "output_dir"))
    with writing_to(folder, outputs.SHAPE, scoring, flags, public, source):
        pairs = layout.read_source(source)[0] if source.dataset_name else None
        options = {name: value for name, value in vars(flags).items() if name not in ("output_dir", "answer_format")}
        options |= {"questions": read_questions(flags.questions, flags.answer_format), "benchmark": public.load()}
        reward = scoring.load(calls).across_processes()
        if folder:
            reward.check_destination(folder)
        work = partial(shape_model, reward, pairs, cache_dir=scoring.cache_dir, **options)
        if not calls.budget.approve(lambda: reward.makes_calls and work(style_panel=[])) or folder is None:
            calls.report()
            return 0
        shaped, result = work()
        calls.report()
        # Saved even when unchanged, so that the folder always holds the model that its report describes.
        on_main(lambda: shaped.save_pretrained(folder))
        if isinstance(shaped, RewardModel):
            done, origin = [result.recipe] if result.recipe else [], reward.origin.model
            on_main(lambda: update_card(folder, audit=result.after, repairs=done, source=origin, shaped=bool(done)))
        present(shape_page(result), result, folder)
        return gate(shape_failures(result))
