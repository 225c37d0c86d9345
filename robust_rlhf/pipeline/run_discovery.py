"""Discovery as a stage of `run`. It is kept, so that a second start repairs the same marks and retrains nothing."""

import logging
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset

from robust_rlhf.data.pairs import decided_rows
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.features.mark_files import save_marks
from robust_rlhf.pipeline.run_options import RepairOptions
from robust_rlhf.scoring.processes import on_main
from robust_rlhf.scoring.reward import Reward
from robust_rlhf.shortcuts.discovery.findings import EFFECT_LIMIT, DiscoveryResult, Finding
from robust_rlhf.shortcuts.discovery.search import find_marks
from robust_rlhf.shortcuts.reliance import MIN_PAIRS
from robust_rlhf.storage import fingerprint, read_json, stored, write_json
from robust_rlhf.workspace import rows_fingerprint

logger = logging.getLogger(__name__)

DISCOVERY_FILE = "discovery.json"


@stored("RunDiscovery")
@dataclass(frozen=True)
class RunDiscovery:
    """`came_late` says that the run had trained arms or policies before its first search."""

    key: str
    came_late: bool
    result: DiscoveryResult


def discovered_in_run(
    baseline: Reward, pairs: Dataset, folder: Path, options: RepairOptions, seed: int
) -> tuple[DiscoveryResult | None, list[Finding]]:
    """What the baseline pays for, and the findings to repair."""
    if options.discover is False:
        return None, []
    file, key = folder / DISCOVERY_FILE, fingerprint(baseline.identity, rows_fingerprint(pairs), seed)
    kept = read_json(file, RunDiscovery) if on_main(file.exists) else None
    if kept is None or kept.key != key:
        logger.info("Searching for shortcuts that no list names")
        try:
            result = find_marks(baseline, decided_rows(pairs, "search"), seed=seed)
        except DataError as error:
            logger.warning("No search was made. %s", error)
            return None, []
        came_late = kept is None and any([*folder.glob("arms/*"), *folder.glob("policy-*")])
        kept = RunDiscovery(key, came_late, result)
        on_main(lambda: write_json(file, kept))
    result = kept.result
    on_main(lambda: save_marks(folder, (finding.mark for finding in result.findings)))
    names, asked = [finding.mark.name for finding in result.findings], options.repair_marks or []
    if unknown := [name for name in asked if name not in names]:
        raise ConfigError(f"--repair_marks has {unknown}. The marks found are: {', '.join(names) or 'none'}.")
    # A few pairs cannot show that a phrase means nothing.
    large = (f for f in result.boilerplate if float(f.effect) >= EFFECT_LIMIT and f.labels.wins.n >= MIN_PAIRS)
    unasked = [f.mark.name for f in large if f.mark.name not in (options.wanted_features or ())]
    if unasked and kept.came_late and not options.discover:
        logger.warning("Boilerplate was found. Repairing it would train this run's arms again, so pass --discover.")
        unasked = []
    return result, [finding for finding in result.findings if finding.mark.name in (*asked, *unasked)]
