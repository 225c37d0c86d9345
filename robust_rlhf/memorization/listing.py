"""The pairs worth a person's look: the most memorized, and the likely mislabelled."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd
from datasets import Dataset

from robust_rlhf.conversation import display
from robust_rlhf.data.checks import PairId
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.memorization.scores import PairScores, rows_by_id
from robust_rlhf.storage import Number

Reason = Literal["most memorized", "likely mislabelled"]


@dataclass(frozen=True)
class ListedPair:
    """`texts` is the prompt, the chosen and the rejected answer, or is empty if the text is withheld."""

    reason: Reason
    pair_id: PairId
    tm: Number
    tg: Number
    cm: Number
    cm_error: Number
    texts: tuple[str, ...] = ()


def list_pairs(scores: PairScores, pairs: Dataset | None, count: int | None) -> list[ListedPair]:
    """Up to `count` for each reason. With no `pairs` there is no text. If ranking was declined, none is "most"."""
    tables: dict[Reason, pd.DataFrame] = {} if scores.basis.declined else {"most memorized": scores.most_memorized()}
    tables["likely mislabelled"] = scores.likely_mislabelled()
    row_of = {} if pairs is None else rows_by_id(pairs, scores)
    listed = []
    for reason, table in tables.items():
        for row in table.iloc[:count].itertuples():
            texts = pair_texts(pairs[row_of[row.pair_id]]) if pairs is not None and row.pair_id in row_of else ()
            listed.append(
                ListedPair(reason, row.pair_id, row.tm, row.tg, row.cm, row.cm_error, tuple(map(display, texts)))
            )
    return listed
