"""Discovery as a stage of `run`. It is kept, so that a second start repairs the same marks and retrains nothing."""

import logging
from pathlib import Path

from datasets import Dataset

from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.features.mark_files import save_marks
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.pipeline.stages import stage
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.settings import Settings
from robust_rlhf.shortcuts.discovery.findings import EFFECT_LIMIT, DiscoveryResult, MarkFinding
from robust_rlhf.shortcuts.discovery.search import find_marks
from robust_rlhf.shortcuts.reliance import MIN_PAIRS
from robust_rlhf.workspace import rows_fingerprint

logger = logging.getLogger(__name__)


def discovered_in_run(
    baseline: Reward, pairs: Dataset, folder: Path, options: RepairOptions, seed: int
) -> tuple[DiscoveryResult | None, list[MarkFinding]]:
    """What the baseline pays for, and the findings to repair."""
    if options.discover is False and not options.repair_marks:
        return None, []

    def search() -> DiscoveryResult:
        logger.info("Searching for shortcuts that no list names")
        return find_marks(baseline, decided_rows(pairs, "search"), seed=seed)

    settings = Settings({"reward": baseline.identity, "data": rows_fingerprint(pairs), "seed": seed})
    try:
        result = stage(folder / "discovery", settings, DiscoveryResult, search)
    except DataError as error:
        logger.warning("No search was made. %s", error)
        return None, []
    on_main(lambda: save_marks(folder, (finding.mark for finding in result.findings)))
    names, asked = [finding.mark.name for finding in result.findings], options.repair_marks or []
    if unknown := [name for name in asked if name not in names]:
        raise ConfigError(f"--repair_marks has {unknown}. The marks found are: {', '.join(names) or 'none'}.")
    # A few pairs cannot show that a phrase means nothing.
    large = (f for f in result.boilerplate if float(f.effect) >= EFFECT_LIMIT and f.labels.wins.n >= MIN_PAIRS)
    unasked = [f.mark.name for f in large if f.mark.name not in (options.wanted_features or ())]
    unasked = [] if options.discover is False else unasked
    return result, [finding for finding in result.findings if finding.mark.name in (*asked, *unasked)]
