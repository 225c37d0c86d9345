"""`robust-rlhf rollouts`."""

from collections.abc import Sequence
from dataclasses import dataclass

from robust_rlhf.cli import outputs
from robust_rlhf.cli.data_flags import mapping
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.cli.shared import present, required
from robust_rlhf.drift.analysis import analyze_rollouts
from robust_rlhf.flags import FeatureOption, option, parse
from robust_rlhf.report.rollouts import rollouts_page


@dataclass(kw_only=True)
class RolloutsFlags(FeatureOption):
    dataset_name: str | None = option(None, "A job's folder, a log of its rollouts, or a pattern for several files.")
    columns: list[str] | None = option(
        None, "ROLE=COLUMN, if one is not recognised. The roles: completion, prompt, step, reward, advantage, group."
    )
    reward_columns: list[str] | None = option(
        None, "The columns of single rewards. The default is each numeric column that may be one."
    )
    feedback_pattern: str | None = option(None, "A regular expression for what an environment wrote in a completion.")
    skip_bad_rows: bool = option(False, "Count broken rows and leave them out, instead of stopping.")
    max_rollouts: int = option(20_000, "Of a longer log, whole groups are sampled.")
    output_dir: str | None = option(None, "Where to write result.json and report.html.")


def rollouts(argv: Sequence[str]) -> None:
    (flags,) = parse("rollouts", [RolloutsFlags], argv)
    source = required(flags, "dataset_name")
    with writing_to(flags.output_dir, outputs.ROLLOUTS, flags):
        result = analyze_rollouts(
            source,
            columns=mapping(flags.columns, "columns"),
            reward_columns=flags.reward_columns,
            feedback_pattern=flags.feedback_pattern,
            skip_bad_rows=flags.skip_bad_rows,
            max_rollouts=flags.max_rollouts,
            features=flags.features,
        )
        present(rollouts_page(result, source), result, flags.output_dir)
