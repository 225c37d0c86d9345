"""Text to token ids, the same way for training, audits and rewards, and what a model is shown of reasoning."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from jinja2 import TemplateError, TemplateSyntaxError

from robust_rlhf import scoring
from robust_rlhf.data.prompts import pair_texts
from robust_rlhf.errors import ConfigError, DataError, ModelError
from robust_rlhf.text.conversation import (
    Message,
    Style,
    Text,
    answer_messages,
    as_completions,
    as_messages,
    assistant_text,
    exchange,
    restyle_prompt,
    style_of,
)
from robust_rlhf.text.responses import END_THINK, REASONING_FIELDS, THINK, content_text, read_response, written_calls

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Reasoning = Literal["template", "show", "hide"]
"""Whether a reward model reads the reasoning: as its template has it, always, or never."""

_SLOT = "\ue000{}\ue001"


def without_reasoning(prompt: Text, answer: Text) -> Text:
    if isinstance(answer, str):
        said, thought = assistant_text(prompt, answer)
        # The space that joins a plain answer to its prompt stays.
        return answer[: len(answer) - len(answer.lstrip())] + said if thought or "think>" in answer else answer
    return [_with_content(turn, "") if _thinks(turn) else turn for turn in answer]


def bare_answer(prompt: Text, answer: Text, reasoning: Reasoning) -> str:
    """For a model that reads no messages."""
    said, thought = assistant_text(prompt, answer)
    return f"{THINK}{thought}{END_THINK}{said}" if thought and reasoning == "show" else said


def with_calls_in_content(messages: list[Message], template: Any) -> list[Message]:
    """A template that knows nothing of `tool_calls` would leave them out."""
    if not any(message.get("tool_calls") for message in messages) or "tool_calls" in str(template):
        return messages
    return [turn | {"content": content_text(turn) + written_calls(turn)} for turn in messages]


def rendered_with_reasoning(
    render: Callable[[list[Message]], str], prompt: list[Message], answer: list[Message]
) -> str:
    """Many templates drop a thought. Each such one is put back before its turn's words, once the template has run."""
    text = render(prompt + answer)
    thoughts = {at: read_response(turn).reasoning for at, turn in enumerate(answer) if _thinks(turn)}
    if not (lost := {at: thought for at, thought in thoughts.items() if thought not in text}):
        return text
    marked = [_with_content(turn, _SLOT.format(at)) if at in lost else turn for at, turn in enumerate(answer)]
    slots = {_SLOT.format(at): f"{THINK}{thought}{END_THINK}" for at, thought in lost.items()}
    return re.sub("|".join(slots), lambda slot: slots[slot[0]], render(prompt + marked))


def _thinks(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(read_response(turn).reasoning or "think>" in content_text(turn))


def _with_content(turn: Message, opening: str) -> Message:
    """The turn with `opening` in the place of its reasoning."""
    kept = {name: value for name, value in turn.items() if name not in REASONING_FIELDS}
    return kept | {"content": opening + read_response(content_text(turn)).answer.lstrip()}


PLAIN_TEMPLATE = Path(__file__).with_name("plain_template.jinja")
READING = ("style", "append_eos", "text_pair", "reasoning", "ends_at_eos")
"""The options of `TextEncoder`, which a checkpoint's notes hold under the same names."""

Ids = list[int]


class RejectedRowError(DataError):
    """A chat template refused a conversation. `row` is its place among the texts that were encoded together."""

    row: int | None = None


@dataclass(frozen=True)
class TextEncoder:
    """Joins a prompt and an answer and tokenises them once, as TRL's `RewardTrainer` does.

    Attributes:
        style: how the model's training data was written, if known. Messages and plain text are converted to it.
            Without it, strings are read as they are and messages go through the chat template, as in TRL.
        append_eos: end plain text with the EOS token, if the tokenizer has one.
        text_pair: give prompt and answer as two segments, as cross-encoders such as OpenAssistant's expect.
        reasoning: "show" or "hide" an answer's reasoning. With "template", the chat template decides.
        ends_at_eos: end every text as OpenRLHF does, with EOS and no line break after it.
    """

    tokenizer: "PreTrainedTokenizerBase"
    style: Style | None = None
    append_eos: bool = True
    text_pair: bool = False
    reasoning: Reasoning = "template"
    ends_at_eos: bool = False

    def __post_init__(self) -> None:
        if self.style not in (None, *get_args(Style)):
            raise ConfigError(f"style is one of {', '.join(get_args(Style))}, not {self.style!r}.")
        if self.reasoning not in get_args(Reasoning):
            raise ConfigError(f"reasoning is one of {', '.join(get_args(Reasoning))}, not {self.reasoning!r}.")

    def encode(
        self,
        prompts: Sequence[Text],
        answers: Sequence[Text],
        template_arguments: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[Ids]:
        if self.text_pair:
            bare = [bare_answer(p, a, self.reasoning).removeprefix(" ") for p, a in zip(prompts, answers, strict=True)]
            asked = [restyle_prompt(prompt, "plain") for prompt in prompts]
            return self.tokenizer(asked, bare, verbose=False)["input_ids"] if asked else []
        arguments = template_arguments or [{}] * len(prompts)
        rendered = [
            self._render(row, *parts) for row, parts in enumerate(zip(prompts, answers, arguments, strict=True))
        ]
        ids: list[Ids] = [[] for _ in rendered]
        for add_special_tokens in (True, False):
            rows = [row for row, (_, add) in enumerate(rendered) if add == add_special_tokens]
            if rows:
                texts = [self._ended(rendered[row][0]) for row in rows]
                encoded = self.tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
                for row, tokens in zip(rows, encoded, strict=True):
                    ids[row] = tokens
        return ids

    def style_for(self, prompt: Text) -> Style:
        """How to write an exchange that starts with `prompt`, so that it is read as `encode` reads that prompt."""
        if isinstance(prompt, str) and self.style in (None, "plain"):
            return style_of(prompt)
        return self.conversation_style

    @property
    def conversation_style(self) -> Style:
        """How messages are written for this model."""
        return self.style or ("chat" if self.tokenizer.chat_template else "plain")

    @property
    def reading(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in READING}

    @property
    def separator(self) -> int | None:
        """The token that ends the first of two segments."""
        return self.tokenizer.sep_token_id if self.text_pair else None

    def _render(self, row: int, prompt: Text, answer: Text, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """The whole text, and whether the tokenizer should still add its special tokens."""
        if self.reasoning == "hide":
            answer = without_reasoning(prompt, answer)
        if self._needs_restyling(prompt, answer):
            prompt, answer = exchange(prompt, bare_answer(prompt, answer, self.reasoning), self.style or "plain")
        if isinstance(prompt, str) and isinstance(answer, str):
            if self.style != "chat" or prompt.startswith(self._special_tokens):
                eos, bos = self.tokenizer.eos_token or "", self.tokenizer.bos_token
                ending = eos if self.append_eos and not (self.ends_at_eos or answer.endswith(eos)) else ""
                return prompt + answer + ending, not (bos and prompt.startswith(bos))
            # The space that joins a plain answer to its prompt is no part of a message.
            answer = answer.removeprefix(" ") if style_of(prompt) == "plain" else answer
        if not self.tokenizer.chat_template:
            raise ModelError(
                f"The data are messages, but the tokenizer of {self.tokenizer.name_or_path or 'the model'} has no chat "
                "template. Set tokenizer.chat_template, or train with --chat_template_path plain."
            )
        asked, said = as_messages(prompt), answer_messages(prompt, answer)

        def render(messages: list[Message]) -> str:
            messages = with_calls_in_content(messages, self.tokenizer.chat_template)
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments)

        with rejected_by_template(asked + said, row):
            shown = self.reasoning == "show"
            return rendered_with_reasoning(render, asked, said) if shown else render(asked + said), False

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        """A string that starts with one of these has been through the chat template already."""
        return tuple(str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special)

    def _ended(self, text: str) -> str:
        if not self.ends_at_eos:
            return text
        text, eos = text.rstrip("\n"), self.tokenizer.eos_token
        return text if text.endswith(eos) else f"{text} {eos}"

    def _needs_restyling(self, prompt: Text, answer: Text) -> bool:
        if isinstance(prompt, str) and isinstance(answer, str):
            return self.style == "transcript" and "Human:" not in prompt + answer
        return self.style in ("plain", "transcript")

    def keep_end(self, ids: Ids, limit: int) -> Ids:
        """Cut from the left, where the prompt is, and keep a leading BOS or CLS."""
        start = ids[:1] if ids[0] in (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id) else []
        return ids if len(ids) <= limit else start + ids[len(ids) - limit + len(start) :]

    def with_whole_answer(self, ids: Ids, limit: int, prompt: Text, arguments: Mapping[str, Any]) -> Ids:
        """`keep_end` for `prompt` and an answer, or no ids if the cut would reach the answer."""
        others = self.encode([prompt] * 2, as_completions([prompt] * 2, ["a", "Z"]), [arguments] * 2)
        answer_length = len(ids) - len(commonprefix([ids, *others]))
        # A leading BOS stays, and so does the token that opens the answer.
        return self.keep_end(ids, limit) if answer_length + 2 <= limit else []

    def encode_pairs(self, rows: Sequence[Mapping[str, Any]]) -> tuple[list[Ids], list[Ids]]:
        """Ids of the chosen and of the rejected side of rows in any of TRL's four forms."""
        texts = [pair_texts(row) for row in rows]
        prompts, arguments = [text[0] for text in texts], [template_arguments(row) for row in rows]
        with naming_pairs(rows):
            chosen, rejected = (self.encode(prompts, [text[side] for text in texts], arguments) for side in (1, 2))
        return chosen, rejected


@contextmanager
def rejected_by_template(messages: Any, row: int | None = None) -> Iterator[None]:
    """Turn a chat template's refusal of `messages` into an error that shows which conversation it was."""
    try:
        yield
    except TemplateSyntaxError as error:
        raise ModelError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from error
    # A template that joins strings meets a null or a list with a TypeError.
    except (TemplateError, TypeError) as error:
        roles = ", ".join(str(message.get("role")) for message in messages[:8]) + (", ..." if messages[8:] else "")
        asked = next((content_text(message) for message in messages if message.get("role") == "user"), "")
        rejection = RejectedRowError(
            f"The chat template rejects {'a prompt' if row is None else f'row {row}'} ({roles}; {asked[:60]!r}): "
            f"{str(error).rstrip('.')}. Change or remove that row, or use another chat template."
        )
        rejection.row = row
        raise rejection from error


@contextmanager
def naming_pairs(rows: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """Name a rejected text by its `pair_id`. The texts are one side of `rows`, or one side and then the other."""
    try:
        yield
    except RejectedRowError as error:
        place = (error.row or 0) % len(rows)
        name = f"the pair with pair_id {rows[place]['pair_id']!r}" if "pair_id" in rows[place] else f"row {place}"
        raise RejectedRowError(str(error).replace(f"row {error.row}", name, 1)) from error


def template_arguments(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row's `tools` and `chat_template_kwargs`, as TRL reads them."""
    tools = row.get("tools")
    tools = json.loads(tools) if isinstance(tools, str) and tools else tools
    given = row.get("chat_template_kwargs") or {}
    return {"tools": tools or None, **(json.loads(given) if isinstance(given, str) else given)}


def row_arguments(columns: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The `template_arguments` of each of `count` texts, from the columns that TRL gives a reward function."""
    given = {name: columns[name] for name in ("tools", "chat_template_kwargs") if name in columns}
    return [template_arguments({name: given[name][row] for name in given}) for row in range(count)]


def set_template(tokenizer: "PreTrainedTokenizerBase", path: str | None) -> None:
    """Apply TRL's `chat_template_path`: a Jinja file, a model to take the template from, or our `plain`."""
    if path:
        file = PLAIN_TEMPLATE if path == "plain" else Path(path)
        tokenizer.chat_template = (
            file.read_text("utf-8") if file.is_file() else scoring.load_tokenizer(path).chat_template
        )


def context_length(config: "PreTrainedConfig") -> int | None:
    """The most tokens that the model can read, or None if it sets no limit."""
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if positions is None or not getattr(config, "position_biased_input", True):
        return None
    # These count positions from the pad id, and so lose the first two.
    return positions - 2 if config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet") else positions
