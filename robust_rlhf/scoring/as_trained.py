"""How a model was trained to read a prompt and an answer, from what its checkpoint says."""

import logging
import re
from dataclasses import replace
from typing import Any, Literal, Self, Unpack

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from robust_rlhf.conversation import Style, Text
from robust_rlhf.errors import ModelError
from robust_rlhf.scoring.checkpoint_metadata import CheckpointNotes
from robust_rlhf.scoring.encoding import READING, Ids, TextEncoder, row_arguments
from robust_rlhf.scoring.reward import Exchanges, Reward, Usage

logger = logging.getLogger(__name__)

Overlong = Literal["keep_end", "missing"]

# Sentence Transformers marks a cross-encoder's config. These publishers' models are known only by their names.
_CROSS_ENCODER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")
_CROSS_ENCODER_NAMES = re.compile(r"OpenAssistant(/|--)reward-model|^cross-encoder/|BAAI(/|--)bge-reranker")


class EncodedReward(Reward):
    """A reward model that reads the token ids of `encoder`, whether it runs here or on a server."""

    encoder: TextEncoder
    max_length: int | None
    overlong: Overlong = "keep_end"
    overlong_count = 0
    _heeds = ("sharded", "probing", "plain_strings", "cache")

    @property
    def conversation_style(self) -> Style:
        return self.encoder.conversation_style

    def style_for(self, prompt: Text) -> Style:
        return self.encoder.style_for(prompt)

    def using(self, **usage: Unpack[Usage]) -> Self:
        other = super().using(**usage)
        if other.probing:
            # A cut may remove the very thing that is probed.
            other.overlong = "missing"
        if other.plain_strings and self.encoder.style is None and self.encoder.tokenizer.chat_template:
            other.encoder = replace(self.encoder, style="plain")
        return other

    def token_ids(self, texts: Exchanges) -> list[Ids]:
        """A text that is too long loses the start of its prompt, or has no ids."""
        arguments, limit = row_arguments(texts.columns, len(texts)), self.max_length
        rows, cuts = self.encoder.encode(texts.prompts, texts.completions, arguments), self.overlong == "keep_end"
        for row, (ids, prompt) in enumerate(zip(rows, texts.prompts, strict=True)):
            if limit and len(ids) > limit:
                if not self.overlong_count:
                    outcome = "lose the start of their prompt, or if the answer itself is too long, " if cuts else ""
                    logger.warning("Texts over %d tokens %sget no score.", limit, outcome)
                self.overlong_count += 1
                rows[row] = self.encoder.with_whole_answer(ids, limit, prompt, arguments[row]) if cuts else []
        return rows


def encoder_as_trained(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, notes: CheckpointNotes | None = None, **options: Any
) -> TextEncoder:
    """The `options` of `TextEncoder` that are not None win over the notes, and the notes over the config."""
    given = {name: value for name, value in options.items() if value is not None}
    if notes := notes or CheckpointNotes.beside(config):
        return TextEncoder(tokenizer, **{name: getattr(notes, name) for name in READING} | given)
    text_pair = _reads_two_segments(config, tokenizer)
    if text_pair is None and not given.keys() & {"text_pair", "style"}:
        raise ModelError(
            f"{config.name_or_path or 'The model'} does not say how it was trained to read a prompt and an answer. If "
            "as two segments, as a cross-encoder does, pass text_pair=True (--text_pair). If as one text, pass "
            "text_pair=False (--no_text_pair). For a judge, the flags are --judge_text_pair and --no_judge_text_pair."
        )
    found = TextEncoder(tokenizer, text_pair=bool(text_pair), ends_at_eos=hasattr(config, "value_head_prefix"))
    return replace(replace(found, style="chat" if tokenizer.chat_template else None), **given)


def encoder_for_training(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, **options: Any) -> TextEncoder:
    """The data keep their own style, as in TRL. The result records how it reads, so a silent base gets one text."""
    return replace(encoder_as_trained(config, tokenizer, style="plain", **options), style=None)


def _reads_two_segments(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool | None:
    """None if the checkpoint does not tell."""
    if not (tokenizer.sep_token and "ForSequenceClassification" in str(config.architectures)):
        return False
    labels = [str(label).lower() for label in config.id2label.values()]
    marked = any(hasattr(config, key) for key in _CROSS_ENCODER_KEYS)
    if marked or _CROSS_ENCODER_NAMES.search(config.name_or_path) or "entailment" in labels:
        return True
    names_classes = len(labels) > 1 and labels[0] != "label_0" and config.problem_type != "regression"
    return False if names_classes or tokenizer.chat_template else None
