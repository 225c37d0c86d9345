"""Which pairs join a training pair. It depends on the seed, the epoch and the pair, and on nothing else."""

import math
import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from robust_rlhf.augment.generated import Row
from robust_rlhf.augment.makers import MAKERS, Maker
from robust_rlhf.storage import fingerprint


@dataclass(frozen=True)
class PairSource:
    """`ratio` is injected pairs for each original one. With no `saved` pairs or `maker`, `name` is in `MAKERS`."""

    name: str
    ratio: float
    saved: Sequence[Row] | None = None
    maker: Maker | None = None


@dataclass(frozen=True)
class InjectionPlan:
    """`places` numbers the training pairs, and is empty for a stream. Makers borrow from `others`."""

    sources: Sequence[PairSource]
    seed: int
    places: Mapping[Hashable, int]
    others: Sequence[Row]

    def pairs_for(self, source: PairSource, epoch: int, key: Hashable, row: Row) -> list[Row | None]:
        """None stands for a pair that was due and could not be made."""
        stream = _number(self.seed, source.name)
        size = len(self.places)
        # The training pairs take turns, so a ratio is met exactly and a saved set is used up before it repeats.
        turn = (
            epoch * size + int(_order(size, stream, epoch)[self.places[key]]) if size else _number(stream, epoch, key)
        )
        slots = range(*(math.floor(source.ratio * edge + 1e-6) for edge in (turn, turn + 1)))
        if source.saved is None:
            maker = source.maker or MAKERS[source.name]
            return [maker(row, self.others, random.Random(_number(stream, slot))) for slot in slots]
        count = len(source.saved)
        rounds = (divmod(slot, count) if size else (0, slot % count) for slot in slots)
        return [source.saved[int(_order(count, stream + 1, round_)[place])] for round_, place in rounds]


def _number(*parts: object) -> int:
    return int(fingerprint(*parts)[:7], 16)


@lru_cache(maxsize=256)
def _order(size: int, stream: int, round_: int) -> np.ndarray:
    return np.random.default_rng([stream, round_]).permutation(size).astype(np.int32)
