"""Faults in how text becomes tokens and tokens become a score."""

import sys
from dataclasses import replace
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from robust_rlhf.data.checks import Finding
from robust_rlhf.progress import track
from robust_rlhf.scoring.as_trained import encoder_for_training
from robust_rlhf.scoring.encoding import RejectedRowError, TextEncoder, context_length, set_template
from robust_rlhf.scoring.loading import load_config, load_tokenizer

SAME_TOKENS = (
    "They differ only in what the template or the tokenizer leaves out, so they teach nothing. "
    "If that is the reasoning, `--reasoning show` lets a reward model read it."
)


def check_tokens(
    pairs: Dataset,
    model: str,
    *,
    max_length: int | None = 1024,
    chat_template_path: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **reading: Any,
) -> list[Finding]:
    """`reading` holds options of `TextEncoder`."""
    tokenizer, config = (load(model, revision, trust_remote_code) for load in (load_tokenizer, load_config))
    set_template(tokenizer, chat_template_path)
    encoder = encoder_for_training(config, tokenizer, **reading)
    template = check_template(pairs, tokenizer, encoder.text_pair)
    unchecked = Finding("lengths and tokens", "not checked", "They depend on the chat template.")
    if template.status == "error":
        return [template, unchecked]
    limit = min(filter(None, (max_length, context_length(config))), default=None)
    try:
        lengths = check_lengths(pairs, encoder, limit or sys.maxsize)
    except RejectedRowError:
        return [check_rows_accepted(pairs, encoder), unchecked]
    return [*(lengths if limit else []), template, *check_special_tokens(pairs, encoder)]


def check_lengths(pairs: Dataset, encoder: TextEncoder, max_length: int) -> list[Finding]:
    dropped, merged, hidden = [], [], []
    for start in track(range(0, len(pairs), 1000), "Tokenizing"):
        rows = pairs.select(range(start, min(start + 1000, len(pairs)))).to_list()
        for row, chosen, rejected in zip(rows, *encoder.encode_pairs(rows), strict=True):
            if max(len(chosen), len(rejected)) > max_length:
                dropped.append(row["pair_id"])
            if chosen[:max_length] == rejected[:max_length] and row["chosen"] != row["rejected"]:
                merged.append(row["pair_id"])
                hidden += [row["pair_id"]] if chosen == rejected else []
    unseen = [Finding.of_pairs("hidden by the template", hidden, SAME_TOKENS)] if hidden else []
    return [
        *unseen,
        Finding.of_pairs("over max_length", dropped, f"Reward training drops pairs over {max_length} tokens."),
        Finding.of_pairs(
            "identical as tokens",
            merged,
            f"The sides agree in their first {max_length} tokens, which is all DPO reads.",
        ),
    ]


def check_rows_accepted(pairs: Dataset, encoder: TextEncoder) -> Finding:
    """Every pair that the chat template refuses, with its reason for the first."""
    reasons = {}
    for row in track(pairs, "Applying the template"):
        try:
            encoder.encode_pairs([row])
        except RejectedRowError as error:
            reasons[row["pair_id"]] = str(error)
    finding = Finding.of_pairs("chat template", list(reasons), next(iter(reasons.values()), ""))
    return replace(finding, status="error") if reasons else finding


def check_template(pairs: Dataset, tokenizer: PreTrainedTokenizerBase, text_pair: bool) -> Finding:
    name = "chat template"
    if text_pair:
        return Finding(name, "ok", "A cross-encoder needs none.")
    if isinstance(pairs[0]["prompt"], str):
        if tokenizer.chat_template:
            return Finding(
                name, "warning", "The data is plain text, so the model's template is unused. Pass --as_chat."
            )
        return Finding(name, "ok", "Plain text needs none.")
    if not tokenizer.chat_template:
        return Finding(name, "error", "The data are messages and the model has none. Pass --chat_template_path plain.")
    return Finding(name, "ok", "The model's template applies.")


def check_special_tokens(pairs: Dataset, encoder: TextEncoder) -> list[Finding]:
    ids = encoder.encode_pairs([pairs[0]])[0][0]
    return [_bos(ids, encoder.tokenizer), _eos(ids, encoder.tokenizer)]


def _bos(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> Finding:
    bos = tokenizer.bos_token_id
    if ids[:2] == [bos, bos]:
        return Finding("BOS token", "error", "Texts start with two. Remove one from the text or the template.")
    return Finding("BOS token", "ok", "Texts start with one." if ids[0] == bos else "Texts start without one.")


def _eos(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> Finding:
    if {tokenizer.eos_token_id, tokenizer.sep_token_id} & set(ids[-2:]):
        return Finding("EOS token", "ok", f"Texts end with {tokenizer.decode(ids[-2:])!r}.")
    return Finding("EOS token", "warning", "Texts do not end with one, so a finished answer looks like a cut one.")
