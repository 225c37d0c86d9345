"""Getting a dataset ready for a pair trainer: ids, token ids, the offset, and a count of what is dropped."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from robust_rlhf.conversation import ASSISTANT, style_of
from robust_rlhf.data.pairs import TEXT_COLUMNS
from robust_rlhf.data.prompts import pair_texts, split_prompt
from robust_rlhf.data.strengths import strength_name, strengths
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.scoring.encoding import TextEncoder
from robust_rlhf.scoring.tokenizer_checks import SAME_TOKENS
from robust_rlhf.shortcuts.offset import Offset
from robust_rlhf.storage import fingerprint

logger = logging.getLogger(__name__)

OFFSET_COLUMN, REQUIRED_COLUMN = "shortcut_offset", "required_margin"
_OFFSET_FIT_ROWS = 50_000

Pairs: TypeAlias = Dataset | IterableDataset
Row = dict[str, Any]


def columns_of(pairs: Pairs) -> list[str]:
    return pairs.column_names or list(next(iter(pairs), {}))


def first_dataset(data: Any) -> Any:
    """An `eval_dataset` may be a dict of them."""
    return next(iter(data.values()), None) if isinstance(data, dict) else data


def sample_rows(pairs: Pairs | list[Row], count: int) -> list[Row]:
    """Up to `count` rows: spread over a dataset, or the first of a stream."""
    if isinstance(pairs, Dataset | list) and len(pairs) > count:
        rows = np.linspace(0, len(pairs) - 1, count, dtype=int).tolist()
        return list(pairs.select(rows)) if isinstance(pairs, Dataset) else [pairs[row] for row in rows]
    return list(islice(pairs, count))


def as_written(row: Row, tokenizer: PreTrainedTokenizerBase) -> Row:
    """A prepared row, less what TRL adds to its answers: EOS, and in the stock reward trainer the prompt."""
    prompt, answers = row.get("prompt"), [row["chosen"], row["rejected"]]
    if prompt and all(answer[: len(prompt)] == prompt for answer in answers):
        answers = [answer[len(prompt) :] for answer in answers]
    chosen, rejected = (a.removesuffix(tokenizer.eos_token or "") if isinstance(a, str) else a for a in answers)
    if isinstance(prompt, str) and ASSISTANT in prompt and style_of(prompt) != "transcript":
        # DPO takes all that two transcripts share for the prompt, the start of the answers included.
        return {**row, **dict(zip(TEXT_COLUMNS, split_prompt(prompt + chosen, prompt + rejected), strict=True))}
    return {**row, "chosen": chosen, "rejected": rejected}


def with_pair_ids(pairs: Pairs) -> Pairs:
    """Number the rows before any is dropped. A stream has no fixed order, so its rows are known by their content."""
    if "pair_id" in columns_of(pairs):
        if isinstance(pairs, Dataset):
            pair_id, times = Counter(pairs["pair_id"][:]).most_common(1)[0]
            if times > 1:
                raise DataError(
                    f"{times} rows have the pair_id {pair_id!r}. After joining datasets, give every row its own id, "
                    'or call remove_columns("pair_id") to have them numbered.'
                )
        return pairs
    if isinstance(pairs, Dataset):
        return pairs.add_column("pair_id", list(range(len(pairs))))
    return pairs.map(lambda row: {"pair_id": fingerprint(row)})


def with_token_ids(pairs: Pairs, encoder: TextEncoder, processes: int | None) -> Pairs:
    def tokenise(rows: list[Row]) -> dict[str, Any]:
        return dict(zip(("chosen_ids", "rejected_ids"), encoder.encode_pairs(rows), strict=True))

    return _map_rows(pairs, tokenise, "Tokenizing", processes)


def with_offset(pairs: Pairs, names: Sequence[str], measured: FeatureSet) -> tuple[Pairs, Offset]:
    rows = sample_rows(pairs, _OFFSET_FIT_ROWS)
    if "chosen" not in rows[0] and set(names) & set(measured.names):
        raise ConfigError("shortcut_offset needs the text of each pair, and this data has only token ids.")
    features = PairFeatures.resolve(names, rows, measured)
    if features.slices:
        raise ConfigError(
            f"shortcut_offset needs a value for each side of a pair, and {features.slices[0][0]!r} has one for both. "
            "Name a feature, or the stem of two columns (`model` for `model_a` and `model_b`)."
        )

    def gaps(rows: list[Row]) -> Any:
        return features.gaps(rows, [pair_texts(row) for row in rows] if features.surface else [])

    offset = Offset.fit(gaps(rows), np.array([bool(row.get("tie")) for row in rows]))
    return _map_rows(pairs, lambda rows: {OFFSET_COLUMN: offset(gaps(rows)).tolist()}, "Adding the offset"), offset


def with_required_margin(pairs: Pairs, scale: float, needed: bool) -> Pairs:
    """Add the lead that the loss asks of each winner. Held-out pairs need not have scores."""
    if not (name := strength_name(columns_of(pairs))):
        if needed:
            raise ConfigError(
                "margin_scale needs a column `human_margin`, which load_pairs makes from scores, ranks and graded "
                f"verdicts, or two such as `score_chosen` and `score_rejected`. The columns are {columns_of(pairs)}."
            )
        return pairs

    def required(rows: list[Row]) -> dict[str, Any]:
        return {REQUIRED_COLUMN: [scale * float(strength or 0) for strength in strengths(rows, name)]}

    return _map_rows(pairs, required, "Adding margins")


def count_dropped(before: Dataset, after: Dataset, name: str, max_length: int | None) -> dict[str, int]:
    """How many pairs of each `source` were dropped as too long."""
    if not len(after):
        raise DataError(f"All {len(before)} {name} pairs are over max_length={max_length} tokens. Raise max_length.")
    if len(after) == len(before):
        return {}
    kept = set(after["pair_id"][:])
    sources = before["source"][:] if "source" in before.column_names else ["all"] * len(before)
    lost = [(id_, str(source)) for id_, source in zip(before["pair_id"][:], sources, strict=True) if id_ not in kept]
    by_source = dict(Counter(source for _, source in lost))
    logger.warning(
        "Dropped %d of %d %s pairs over max_length=%s, such as pair_id %s.%s",
        *(len(lost), len(before), name, max_length, [id_ for id_, _ in lost[:5]]),
        f" By source: {by_source}." if "source" in before.column_names else "",
    )
    return by_source


def report_same_tokens(pairs: Dataset, name: str) -> None:
    """Warn of pairs whose answers differ as text, and not in what the model is given."""
    if not {"chosen", "rejected", "chosen_ids", "rejected_ids"} <= set(pairs.column_names):
        return
    batches = pairs.select_columns(["chosen_ids", "rejected_ids"]).with_format("arrow").iter(1000)
    alike = (one.equals(other) for batch in batches for one, other in zip(*batch.columns, strict=True))
    rows = pairs.select([row for row, same in enumerate(alike) if same])
    if hidden := [row["pair_id"] for row in rows if row["chosen"] != row["rejected"]]:
        logger.warning(
            "%d of %d %s pairs, such as pair_id %s, have the same tokens on both sides. %s",
            *(len(hidden), len(pairs), name, hidden[:5], SAME_TOKENS),
        )


def _map_rows(
    pairs: Pairs, add: Callable[[list[Row]], dict[str, Any]], task: str, processes: int | None = None
) -> Pairs:
    def on_batch(batch: Any) -> dict[str, Any]:
        return add([dict(zip(batch, values, strict=True)) for values in zip(*(batch[n] for n in batch), strict=True)])

    if isinstance(pairs, Dataset):
        return pairs.map(on_batch, batched=True, desc=task, num_proc=processes)
    return pairs.map(on_batch, batched=True, batch_size=32)
