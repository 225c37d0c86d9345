"""`robust-rlhf discover`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from robust_rlhf.augment.oracle import OracleFlags
from robust_rlhf.cli import outputs
from robust_rlhf.cli.options import CallFlags, LayoutFlags, ScoringFlags, SourceFlags, gate, present
from robust_rlhf.cli.outputs import writing_to
from robust_rlhf.discovery.findings import EFFECT_LIMIT, DiscoveryResult
from robust_rlhf.discovery.search import discover as discover_marks
from robust_rlhf.flags import flags_of, option, parse
from robust_rlhf.report.discovery import discovery_page


@dataclass(kw_only=True)
class DiscoverFlags:
    fail_on: Literal["discovered", "boilerplate"] | None = option(
        None, f"Exit 1 if any mark, or paid boilerplate, has an effect of {EFFECT_LIMIT} or more, or cannot be tested."
    )
    output_dir: str | None = option(None, "Where to write result.json, report.html and marks.json.")


def discover(argv: Sequence[str]) -> int:
    sizing = flags_of(discover_marks, "phrases", "seed", max_texts="max_calls")
    kinds = [ScoringFlags, CallFlags, DiscoverFlags, sizing, SourceFlags, LayoutFlags, OracleFlags]
    scoring, calls, flags, options, source, layout, helping = parse("discover", kinds, argv)
    with writing_to(None if calls.dry_run else flags.output_dir, outputs.MARKED_REPORT, scoring, flags, source):
        pairs = layout.read_source(source)[0]
        reward = scoring.load(calls).across_processes().with_disk_cache(scoring.cache_dir)
        asking = {"oracle_attempts": helping.oracle_attempts, "oracle_max_tokens": helping.oracle_max_tokens}
        search = partial(discover_marks, reward, pairs, **options.arguments, **asking)
        # A gate takes no served score from an earlier run.
        calls.budget.fresh = bool(flags.fail_on)
        if not calls.go_ahead(lambda: reward.makes_calls and search()):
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
