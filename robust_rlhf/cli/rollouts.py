"""`robust-rlhf rollouts`."""

from collections.abc import Sequence
from dataclasses import dataclass

from robust_rlhf.cli import outputs
from robust_rlhf.cli.options import mapping, present, required
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.drift.analysis import analyze_rollouts
from robust_rlhf.flags import FeatureOption, flags_of, option, parse
from robust_rlhf.report.rollouts import rollouts_page


@dataclass(kw_only=True)
class RolloutsFlags(FeatureOption):
    dataset_name: str | None = option(None, "A job's folder, a log of its rollouts, or a pattern for several files.")
    columns: list[str] | None = option(
        None, "ROLE=COLUMN, if one is not recognised. The roles: completion, prompt, step, reward, advantage, group."
    )
    output_dir: str | None = option(None, "Where to write result.json and report.html.")


def rollouts(argv: Sequence[str]) -> None:
    reading = flags_of(analyze_rollouts, "reward_columns", "feedback_pattern", "skip_bad_rows", "max_rollouts")
    flags, options = parse("rollouts", [RolloutsFlags, reading], argv)
    source = required(flags, "dataset_name")
    with writing_to(flags.output_dir, outputs.ROLLOUTS, flags):
        columns = mapping(flags.columns, "columns")
        result = analyze_rollouts(source, columns=columns, features=flags.features, **options.arguments)
        present(rollouts_page(result, source), result, flags.output_dir)
