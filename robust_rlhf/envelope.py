"""The form that a reward may ask of an answer (tags, a box, JSON, a code fence), and the prose that it leaves free."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import regex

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
