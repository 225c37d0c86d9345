"""`robust-rlhf discover`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from robust_rlhf.cli import outputs
from robust_rlhf.cli.data_flags import LayoutFlags, SourceFlags
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.cli.reward_flags import CallFlags, ScoringFlags
from robust_rlhf.cli.shared import gate, present
from robust_rlhf.flags import option, parse
from robust_rlhf.pipeline.discovery import discover as discover_marks
from robust_rlhf.pipeline.oracle_flags import OracleFlags
from robust_rlhf.report.discovery import discovery_page
from robust_rlhf.shortcuts.discovery.findings import EFFECT_LIMIT, DiscoveryResult
from robust_rlhf.shortcuts.discovery.search import MAX_CALLS


@dataclass(kw_only=True)
class DiscoverFlags:
    max_texts: int = option(MAX_CALLS, "The most texts that the reward scores. The search is sized to fit.")
    phrases: list[str] | None = option(None, "Suspects of your own, which are always tested.")
    fail_on: Literal["discovered", "boilerplate"] | None = option(
        None, f"Exit 1 if any mark, or paid boilerplate, has an effect of {EFFECT_LIMIT} or more, or cannot be tested."
    )
    seed: int = option(42, "Seeds the split and the edits.")
    output_dir: str | None = option(None, "Where to write result.json, report.html and marks.json.")


def discover(argv: Sequence[str]) -> int:
    kinds = [ScoringFlags, CallFlags, DiscoverFlags, SourceFlags, LayoutFlags, OracleFlags]
    scoring, calls, flags, source, layout, helping = parse("discover", kinds, argv)
    with writing_to(None if calls.dry_run else flags.output_dir, outputs.MARKED_REPORT, scoring, flags, source):
        pairs = layout.read_source(source)[0]
        reward = scoring.load(calls).across_processes().with_disk_cache(scoring.cache_dir)
        search = partial(
            discover_marks,
            reward,
            pairs,
            max_calls=flags.max_texts,
            phrases=flags.phrases or (),
            oracle_attempts=helping.oracle_attempts,
            oracle_max_tokens=helping.oracle_max_tokens,
            seed=flags.seed,
        )
        # A gate takes no served score from an earlier run.
        calls.budget.fresh = bool(flags.fail_on)
        if not calls.budget.approve(lambda: reward.makes_calls and search()):
            calls.report()
            return 0
        result = search(oracle=helping.load_oracle(scoring.trust_remote_code, calls.budget))
        page = discovery_page(result, source.dataset_name, _next_step(result, flags.output_dir))
        present(page, result, flags.output_dir, marks=[finding.mark for finding in result.findings])
        calls.report()
        return gate(result.failures([flags.fail_on] if flags.fail_on else []))


def _next_step(result: DiscoveryResult, folder: str | None) -> str:
    if not (folder and result.boilerplate):
        return ""
    names = " ".join(finding.mark.name for finding in result.boilerplate)
    return f"To take the boilerplate out, give `robust-rlhf shape` --features {shlex.quote(folder)} --biases {names}"
