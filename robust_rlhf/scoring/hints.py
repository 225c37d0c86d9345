"""Warnings for a model that may have been trained to read text otherwise than it is now given."""

import logging
from collections.abc import Sequence
from functools import cache

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from robust_rlhf.conversation import Text
from robust_rlhf.scoring.encoding import TextEncoder

logger = logging.getLogger(__name__)


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


def hint_text_pair(source: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """A checkpoint does not say whether its encoder was trained on one segment or two."""
    if tokenizer.sep_token and not tokenizer.chat_template:
        warn_once(
            f"{source} reads prompt and answer as one text. A cross-encoder, or one of OpenAssistant's DeBERTa "
            "models, needs them as two segments: pass text_pair=True (--text_pair, or --judge_text_pair)."
        )


def hint_chat_style(source: str, encoder: TextEncoder, prompts: Sequence[Text]) -> None:
    """A chat template does not show that the model was trained on chats, since base models have one too."""
    if encoder.style or encoder.text_pair or not encoder.tokenizer.chat_template:
        return
    bos = encoder.tokenizer.bos_token
    if any(isinstance(prompt, str) and not (bos and prompt.startswith(bos)) for prompt in prompts):
        warn_once(
            f"{source or 'The reward model'} reads plain strings as they are, without its chat template. If it was "
            'trained on chats, pass messages or style="chat" (--text_style chat, or --judge_text_style chat).'
        )


def hint_own_code(source: str, model: PreTrainedModel) -> None:
    """Without `trust_remote_code`, `transformers` puts its own class in place of the checkpoint's, in silence."""
    own = (getattr(model.config, "auto_map", None) or {}).get("AutoModelForSequenceClassification")
    if own:
        warn_once(
            f"{source} has code of its own ({own}) that was not run, so these may not be its scores. If you trust "
            "it, pass trust_remote_code=True (--trust_remote_code)."
        )
