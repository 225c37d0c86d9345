"""`robust-rlhf shape`."""

from functools import partial
from pathlib import Path

from robust_rlhf.cli import outputs
from robust_rlhf.cli.model_commands import ShapeFlags
from robust_rlhf.cli.options import (
    BenchmarkFlags,
    CallFlags,
    LayoutFlags,
    ScoringFlags,
    SourceFlags,
    gate,
    present,
    read_questions,
    required,
)
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.report.card import update_card
from robust_rlhf.report.shape import shape_failures, shape_page
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward_model import RewardModel
from robust_rlhf.shaping.shape import shape as shape_model


def shape(
    scoring: ScoringFlags,
    calls: CallFlags,
    flags: ShapeFlags,
    public: BenchmarkFlags,
    source: SourceFlags,
    layout: LayoutFlags,
) -> int:
    folder = None if calls.dry_run else Path(required(flags, "output_dir"))
    with writing_to(folder, outputs.SHAPE, scoring, flags, public, source):
        pairs = layout.read_source(source)[0] if source.dataset_name else None
        options = {name: value for name, value in vars(flags).items() if name not in ("output_dir", "answer_format")}
        options |= {"questions": read_questions(flags.questions, flags.answer_format), "benchmark": public.load()}
        reward = scoring.load(calls).across_processes()
        if folder:
            reward.check_destination(folder)
        work = partial(shape_model, reward, pairs, cache_dir=scoring.cache_dir, **options)
        if not calls.go_ahead(lambda: reward.makes_calls and work(style_panel=[])) or folder is None:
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
