"""Getting a dataset ready for a pair trainer: TRL's form, ids, token ids, the offset, and what is dropped."""

import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from datasets import Dataset, IterableDataset, Json, Value
from transformers import PreTrainedTokenizerBase

from robust_rlhf.auditing.offset import Offset
from robust_rlhf.data.cells import is_blank
from robust_rlhf.data.pairs import TEXT_COLUMNS, load_pairs, strength_name, strengths
from robust_rlhf.data.prompts import chat_texts, pair_texts, split_prompt
from robust_rlhf.data.readers import TwoReadingsError
from robust_rlhf.errors import ConfigError, DataError
from robust_rlhf.features.gaps import PairFeatures
from robust_rlhf.features.surface import FeatureSet
from robust_rlhf.io.storage import fingerprint
from robust_rlhf.scoring.as_trained import SAME_TOKENS
from robust_rlhf.scoring.encoding import TextEncoder
from robust_rlhf.text.conversation import ASSISTANT, style_of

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


_TEMPLATE_COLUMNS = {"tools": Value("string"), "chat_template_kwargs": Json()}
_OTHER_ROLES = ("human", "gpt", "bot", "ai", "function_call", "tool_call", "observation", "tool_response")
_SAMPLED, _TRIED = 1000, 32


def as_dataset(source: Any) -> Any:
    """A file, folder, Hub name or list of rows is read. Datasets, and a dict of them, stay as they are."""
    ready = source is None or isinstance(source, Dataset | IterableDataset | dict)
    return source if ready else load_pairs(source, ties=True)


def in_trl_form(pairs: Pairs, name: str) -> Pairs:
    """All strings or all messages, under TRL's names. Data that is already so is returned as it is."""
    rows = sample_rows(pairs, _SAMPLED)
    if not rows:
        raise DataError(f"The {name} dataset is empty.")
    if {"chosen_ids", "chosen_input_ids"} & rows[0].keys():
        return pairs
    if isinstance(pairs, Dataset) and (not all(map(_is_trl_row, rows)) or _loader_finds_more(pairs)):
        logger.info("The %s dataset is not in one of TRL's forms, so load_pairs reads it, with its ties.", name)
        pairs = load_pairs(pairs, ties=True)
        rows = sample_rows(pairs, _SAMPLED)
    elif not all(map(_is_trl_row, rows)):
        raise DataError(
            f"The {name} dataset is streamed, and its columns {columns_of(pairs)} are not `chosen` and `rejected` as "
            "text or messages. Read it with load_pairs first, or map it to that form."
        )
    kinds = {type(row[column]) for row in rows for column in TEXT_COLUMNS if column in row}
    if len(kinds) > 1:
        # As in UltraFeedback, where a string prompt stands beside two whole conversations.
        write = chat_texts if list in kinds else lambda *texts: texts
        mixed = {"on_mixed_types": "use_json"} if isinstance(pairs, Dataset) else {}
        pairs = pairs.map(lambda row: dict(zip(TEXT_COLUMNS, write(*pair_texts(row)), strict=True)), **mixed)
    return _with_usable_template_columns(pairs)


def require_usable_weights(rows: Iterable[Mapping[str, Any]]) -> None:
    for row in rows:
        weight: Any = row.get("pair_weight")
        if not is_blank(weight) and not 0 <= weight < math.inf:
            raise DataError(
                f"The pair with pair_id {row.get('pair_id')!r} has a pair_weight of {weight}, and a weight is a finite "
                "number of 0 or more. To reverse a preference, swap `chosen` and `rejected`."
            )


def _is_trl_row(row: Row) -> bool:
    texts = [row.get("chosen"), row.get("rejected"), row.get("prompt") or ""]
    numbers = all(isinstance(row.get(name), int | float | None) for name in ("margin", "pair_weight"))
    return all(map(_is_text, texts)) and numbers and row.get("tie") in (None, False, True)


def _is_text(cell: Any) -> bool:
    if not isinstance(cell, list):
        return isinstance(cell, str)
    return all(isinstance(turn, dict) and str(turn.get("role") or "ai").lower() not in _OTHER_ROLES for turn in cell)


def _loader_finds_more(pairs: Dataset) -> bool:
    """Whether `load_pairs` finds messages inside strings, or a prompt in columns that TRL would pass over."""
    if {"pair_id", "tie"} <= set(pairs.column_names):
        return False
    sample = pairs.select(np.linspace(0, len(pairs) - 1, min(len(pairs), _TRIED), dtype=int))
    if (read := _tried(sample)) is None:
        return False
    if isinstance(sample[0]["chosen"], str) and not isinstance(read[0]["chosen"], str):
        return True
    if set(sample.column_names) <= set(TEXT_COLUMNS):
        return False
    bare = _tried(sample.select_columns([name for name in TEXT_COLUMNS if name in sample.column_names]))
    return bare is None or bare["prompt"][:] != read["prompt"][:]


def _tried(sample: Dataset) -> Dataset | None:
    """What the loader would say of a sample is not for the user."""
    said = logging.getLogger("robust_rlhf.data")
    level = said.level
    said.setLevel(logging.ERROR)
    try:
        return load_pairs(sample, ties=True)
    except TwoReadingsError:
        raise
    except DataError:
        return None
    finally:
        said.setLevel(level)


def _with_usable_template_columns(pairs: Pairs) -> Pairs:
    """TRL fails on an empty `tools` string, and on `chat_template_kwargs` that a row lacks or holds as JSON text."""
    present = [name for name in _TEMPLATE_COLUMNS if name in columns_of(pairs)]

    def mended(row: Row) -> Row:
        changes: Row = {}
        if isinstance(row.get("tools"), str) and is_blank(row["tools"]):
            changes["tools"] = None
        if "chat_template_kwargs" in row and not isinstance(given := row["chat_template_kwargs"], dict):
            changes["chat_template_kwargs"] = {} if is_blank(given) else _json_object(given)
        return changes

    def whole(row: Row) -> Row:
        return {name: row[name] for name in present} | mended(row)

    if not isinstance(pairs, Dataset):
        return pairs.map(whole) if present else pairs
    if not present or not (changed := {name for row in pairs.select_columns(present) for name in mended(row)}):
        return pairs
    features = pairs.features.copy()
    features.update({name: _TEMPLATE_COLUMNS[name] for name in changed})
    return pairs.map(whole, features=features)


def _json_object(text: Any) -> Row:
    try:
        found = json.loads(text)
    except (TypeError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise DataError(f'chat_template_kwargs must be an object, such as {{"enable_thinking": false}}, not {text!r}.')
    return found
