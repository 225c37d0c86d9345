"""The results of `robust-rlhf memorization`. Each is saved as `result.json`."""

from dataclasses import dataclass

from robust_rlhf.memorization.buckets import MarginBuckets
from robust_rlhf.memorization.drivers import Drivers
from robust_rlhf.memorization.identity import Identity
from robust_rlhf.memorization.listing import ListedPair
from robust_rlhf.memorization.scores import Basis
from robust_rlhf.shortcuts.reliance import Reliance
from robust_rlhf.stats.intervals import Estimate
from robust_rlhf.storage import stored


@dataclass(frozen=True)
class Heuristic:
    """A feature on unseen pairs, and the mean CM where the label goes along with the model's use of it, or against."""

    reliance: Reliance
    cm_along: Estimate
    cm_against: Estimate


@stored("MemorizationResult")
@dataclass(frozen=True)
class MemorizationResult:
    """Attributes:
    pairs: how many were scored. `unscored` are ties, pairs over `max_length` and pairs that training never met.
    means: of `tm`, `tg`, `cm`, `seen_accuracy` and `unseen_accuracy`.
    by_margin: None if the data has no graded preference or vote split.
    mislabelled: how many pairs are likely mislabelled, or None if the model is too weak to tell.
    listed: the first few pairs of each list.
    points: (TG, TM) of a sample of the pairs, for the map.
    """

    model: str
    basis: Basis
    pairs: int
    unscored: int
    means: dict[str, Estimate]
    by_margin: MarginBuckets | None
    heuristics: list[Heuristic]
    mislabelled: int | None
    listed: list[ListedPair]
    points: list[tuple[float, float]]
    drivers: list[Drivers]
    identities: list[Identity]
