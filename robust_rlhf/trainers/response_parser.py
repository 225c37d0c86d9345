"""TRL's parser of a policy's responses, for the chat templates that it knows."""

import copy
from functools import partial

from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import add_response_schema, parse_response

from robust_rlhf.scoring.completions import Parser


def response_parser(tokenizer: PreTrainedTokenizerBase) -> Parser | None:
    """None for a template that has no schema. `tokenizer` is not changed, since GRPO acts on its schema."""
    if not any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
        try:
            tokenizer = add_response_schema(copy.copy(tokenizer))
        except ValueError:
            return None
    return partial(parse_response, tokenizer)
