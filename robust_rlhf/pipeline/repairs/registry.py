"""The built-in repairs, and the user's own by name."""

import inspect
from typing import Any

from robust_rlhf.columns import plain_name
from robust_rlhf.errors import ConfigError
from robust_rlhf.importing import import_named
from robust_rlhf.pipeline.repairs.base import Repair
from robust_rlhf.pipeline.repairs.distill import Distill
from robust_rlhf.pipeline.repairs.erasure import Erasure
from robust_rlhf.pipeline.repairs.generated import Crome, Reform, ReformEdits
from robust_rlhf.pipeline.repairs.memorized import (
    Deduplicate,
    DownweightMemorized,
    DropMemorized,
    DropMislabelled,
    StopOnMemorization,
)
from robust_rlhf.pipeline.repairs.offset import Offset
from robust_rlhf.pipeline.repairs.rebalance import Rebalance
from robust_rlhf.report.repair_results import BASELINE

_BUILT_IN = (
    Offset(),
    Erasure(),
    Rebalance(),
    Distill(),
    Crome(),
    Reform(),
    ReformEdits(),
    Deduplicate(),
    DropMislabelled(),
    DropMemorized(),
    DownweightMemorized(),
    StopOnMemorization(),
)
REPAIRS = {repair.name: repair for repair in _BUILT_IN}
# These change only the baseline's head, so every run has them.
ALWAYS = ("shaping", "length_penalty")


def as_repair(given: Any) -> Repair:
    """From a built-in repair's name, a `Repair` or its class, or the name of either as `module:name`."""
    if isinstance(given, str) and ":" not in given:
        if plain_name(given) not in REPAIRS:
            raise ConfigError(
                f"{given!r} cannot be an arm or a part of one. Choose auto, module:name, or from: {', '.join(REPAIRS)}."
            )
        return REPAIRS[plain_name(given)]
    found = import_named(given) if isinstance(given, str) else given
    repair = found() if inspect.isclass(found) and issubclass(found, Repair) else found
    if not isinstance(repair, Repair) or repair.needs not in ("training", "scores", "states"):
        raise ConfigError(f"{given} must be a robust_rlhf.Repair that needs training, scores or states.")
    if not repair.name.isidentifier() or repair.name in (*REPAIRS, *ALWAYS, BASELINE, "earlier"):
        raise ConfigError(f"{repair.name!r} cannot name a repair. Use a new name of letters, digits and underscores.")
    return repair
