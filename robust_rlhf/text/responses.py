"""The parts of a response: its reasoning, its words, its tool calls, and the envelope that holds them.

Whatever form a turn came in, `Response.written` gives it in one: `<think>...</think>`, the words, and a
`<tool_call>...</tool_call>` for each call. That text is read back to the same parts.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import regex

THINK, END_THINK = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# The opening tag is optional because some templates put it in the prompt.
_REASONING = re.compile(r"\A(?:.*?)</think>|<think>.*?(?:</think>|\Z)", re.DOTALL)
_OTHER_TAGS = {"<|channel>thought": THINK, "<channel|>": END_THINK, "[THINK]": THINK, "[/THINK]": END_THINK}
_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"|<function=([^>\n]*)>')
_PARAMETER = re.compile(r"<parameter=([^<>\n]*)>(.*?)(?:</parameter>|\Z)", re.DOTALL)
# gpt-oss writes a turn as several messages, each with a header that names its channel.
_CHANNEL = "<|channel|>"
_MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


@dataclass(frozen=True)
class ToolCall:
    """`arguments` are an object, or else the text that should have been one."""

    name: str
    arguments: Any

    @classmethod
    def of(cls, call: Any) -> "ToolCall":
        """From an item of a message's `tool_calls`, whose arguments may be JSON text."""
        function = call.get("function") or call if isinstance(call, Mapping) else {"arguments": call}
        function = function if isinstance(function, Mapping) else {"name": function}
        arguments = function.get("arguments", function.get("parameters"))
        read = _json(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
        return cls(str(function.get("name") or ""), read if isinstance(read, dict) else arguments)

    @property
    def is_valid(self) -> bool:
        return bool(self.name) and isinstance(self.arguments, dict)

    @property
    def key(self) -> str:
        """The same for two calls that ask the same, in whatever order."""
        return json.dumps([self.name, self.arguments], sort_keys=True, default=str)

    def as_item(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    def __str__(self) -> str:
        return f"<tool_call>{json.dumps(self.as_item()['function'], ensure_ascii=False, default=str)}</tool_call>"


@dataclass(frozen=True)
class Response:
    """Attributes:
    answer: all but the reasoning, with any calls written out.
    unfinished: the reasoning was cut off, so no answer came.
    """

    answer: str
    reasoning: str = ""
    unfinished: bool = False

    @property
    def calls(self) -> list[ToolCall]:
        return tool_calls(self.answer)

    @property
    def written(self) -> str:
        if self.unfinished:
            return self.answer + THINK + self.reasoning
        return f"{THINK}{self.reasoning}{END_THINK}{self.answer}" if self.reasoning else self.answer


def read_response(turn: str | Mapping[str, Any], opened: bool = False) -> Response:
    """`turn` is a text or a message. With `opened`, the prompt has begun a thought that the text goes on with."""
    message = {"content": turn} if isinstance(turn, str) else turn
    text = with_usual_tags(content_text(message))
    field = next((said for name in REASONING_FIELDS if isinstance(said := message.get(name), str) and said), "")
    if opened and not field and END_THINK not in text and not message.get("tool_calls"):
        text = THINK + text
    thoughts = _REASONING.findall(text) if "think>" in text else []
    said = _REASONING.sub("", text) if thoughts else text
    calls = written_calls(message)
    reasoning = " ".join([*(re.sub("</?think>", "", thought) for thought in thoughts), field]).strip()
    unfinished = not thoughts[-1].endswith(END_THINK) if thoughts else bool(field and not said.strip() and not calls)
    return Response(said + calls, reasoning, unfinished)


def content_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def written_calls(message: Mapping[str, Any]) -> str:
    return "".join(str(ToolCall.of(call)) for call in message.get("tool_calls") or ())


def opens_thought(prompt: str) -> bool:
    """Whether a prompt, as its template wrote it, ends inside a thought."""
    return with_usual_tags(prompt[-40:], channels=False).rstrip().endswith(THINK)


def with_usual_tags(text: str, channels: bool = True) -> str:
    """Gemma's and Mistral's marks around a thought, and gpt-oss's channels, as `<think>` and `<tool_call>`."""
    if channels and _CHANNEL in text:
        return "".join(_channel_text(*part) for part in _channel_messages(text))
    for tag, usual in _OTHER_TAGS.items():
        text = text.replace(tag, usual)
    return text


def tool_calls(answer: str) -> list[ToolCall]:
    """The calls that are written in an answer: between tags, or as JSON that is the whole of it."""
    if "<tool_call>" in answer:
        return [_written_call(body.strip()) for body in _CALL.findall(answer)]
    return list(map(ToolCall.of, _bare_calls(answer)))


def without_calls(answer: str) -> str:
    return _CALL.sub("", answer).strip() if "<tool_call>" in answer else "" if _bare_calls(answer) else answer


def last_words(text: str) -> tuple[int, int]:
    """Where the words are that end `text` or lead to its last calls. Changing them leaves thoughts and calls whole."""
    if _CHANNEL in text:
        opening = "<|channel|>final<|message|>"
        start = text.rindex(opening) + len(opening) if opening in text else len(text)
        return start, end.start() if (end := _MESSAGE_END.search(text, start)) else len(text)
    closings = [tag for tag in (END_THINK, *_OTHER_TAGS) if _OTHER_TAGS.get(tag, tag) == END_THINK and tag in text]
    start = max((text.rindex(tag) + len(tag) for tag in closings), default=0)
    if THINK in with_usual_tags(text[start:]):
        return len(text), len(text)
    if _bare_calls(text[start:]):
        return start, start
    edges = [start, *(edge for call in _CALL.finditer(text, start) for edge in call.span()), len(text)]
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    return next((span for span in reversed(spans) if text[span[0] : span[1]].strip()), spans[0])


def _channel_messages(text: str) -> list[tuple[str, str, bool]]:
    """The header and the body of each message, and whether it was ended."""
    parts = [part.partition("<|message|>") for part in _MESSAGE_END.split(text)]
    return [(header, body, number < len(parts)) for number, (header, _, body) in enumerate(parts, 1)]


def _channel_text(header: str, body: str, ended: bool) -> str:
    if recipient := _RECIPIENT.search(header):
        # A tool's reply is a message to the assistant.
        return "" if recipient[1] == "assistant" else str(ToolCall.of({"name": recipient[1], "arguments": body}))
    if "analysis" in header:
        return THINK + body + END_THINK * ended
    return body if _CHANNEL in header else header + body


def _written_call(body: str) -> ToolCall:
    if isinstance(call := _json(body), dict):
        return ToolCall.of(call)
    name = "".join(filter(None, found.groups())) if (found := _NAME.search(body)) else ""
    if body.startswith("<function=") and body.endswith("</function>"):
        return ToolCall(name, {key: value.strip() for key, value in _PARAMETER.findall(body)})
    return ToolCall(name, body)


def _bare_calls(answer: str) -> list[Any]:
    if answer.lstrip()[:1] not in ("{", "[") or '"name"' not in answer:
        return []
    calls = found if isinstance(found := _json(answer), list) else [found]
    shapes = ({"name", "arguments"}, {"name", "parameters"})
    return calls if all(isinstance(call, dict) and call.keys() in shapes for call in calls) else []


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


_FORM = regex.compile(
    r"""
      (?P<json> \{\s*"[^"\n]*"\s*: (?s:.*\}|.*) )
    | ```(?!json)(?s:.*?)``` | ```\w*
    | </?[A-Za-z_][\w-]*>
    | ^\#{4}\ .*\s*\Z
    | (?<=^|[.!?]\s|</?\w+>) (?:(?![.!?]\s|</?\w+>|\{\s*").)*? \\boxed\{ (?:(?!</\w+>).)*  # A box, with its sentence.
    """,
    regex.MULTILINE | regex.VERBOSE,
)
_JSON_STRING = regex.compile(r'"((?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+)"')
_EMPTY_TAGS = regex.compile(r"<(\w+)>\s*?\K(?=\n?</\1>)")
_LINE_END = regex.compile(r"[\p{Sentence_Terminal}:]$", regex.MULTILINE)
_LONGEST_RESULT = 8


@dataclass(frozen=True)
class Envelope:
    """An answer, cut around its longest piece of prose. Any other prose can stand there without breaking its form.

    A text with no such form is all prose. One that is only a result has none, and the cut is where some could go.
    """

    before: str
    prose: str
    after: str
    in_json: bool = False

    @classmethod
    def of(cls, text: str) -> "Envelope":
        if not (forms := list(_FORM.finditer(text))):
            return cls._cut(text, 0, len(text))
        if places := [place for place in _places(forms, len(text)) if _holds_prose(text, *place)]:
            return cls._cut(text, *max(places, key=lambda place: place[1] - place[0]))
        empty = _EMPTY_TAGS.search(text)
        return cls(text[: empty.end()], "", text[empty.end() :]) if empty else cls("", "", f"\n{text.lstrip()}")

    def around(self, prose: str) -> str:
        return self.before + (json.dumps(prose, ensure_ascii=False)[1:-1] if self.in_json else prose) + self.after

    def opening_with(self, line: str) -> str:
        return self.around(f"{line}\n{self.prose}".strip())

    @classmethod
    def _cut(cls, text: str, start: int, end: int, in_json: bool = False) -> "Envelope":
        prose = text[start:end].strip()
        start = end - len(text[start:end].lstrip())
        return cls(text[:start], json.loads(f'"{prose}"') if in_json else prose, text[start + len(prose) :], in_json)


def is_prose(text: str) -> bool:
    """As against a result, such as a number or a name, which a verifier may want to the letter."""
    return bool(_LINE_END.search(text)) or len(text.split()) > _LONGEST_RESULT


def _holds_prose(text: str, start: int, end: int, in_json: bool) -> bool:
    """Between tags or quotes, even a long text is a result unless it is punctuated as a sentence."""
    said = text[start:end].strip()
    return bool(_LINE_END.search(said)) if in_json or text.startswith("</", end) else is_prose(said)


def _places(forms: list[regex.Match[str]], length: int) -> Iterator[tuple[int, int, bool]]:
    """What lies between the parts of the form, and the strings in its JSON."""
    for (_, start), (end, _) in pairwise([(0, 0), *(form.span() for form in forms), (length, length)]):
        yield start, end, False
    for form in (form for form in forms if form["json"]):
        yield from ((text.start(1), text.end(1), True) for text in _JSON_STRING.finditer(form.string, *form.span()))
