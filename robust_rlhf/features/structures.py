"""Ways to lay out an answer, and white space at its ends, that leave its words alone."""

from collections.abc import Callable
from dataclasses import dataclass

import regex

from robust_rlhf.features.tokens import sentences_of

Edit = Callable[[str], str]


@dataclass(frozen=True)
class Structure:
    pattern: regex.Pattern[str]
    put_in: Edit
    take_out: Edit
    at_an_end: bool = False


def _structure(pattern: str, put_in: Edit, replacement: str | Callable[[regex.Match[str]], str]) -> Structure:
    compiled = regex.compile(pattern, regex.MULTILINE)
    return Structure(compiled, put_in, lambda text: compiled.sub(replacement, text).strip())


def _at_the_ends(name: str, pattern: str, space: str) -> dict[str, Structure]:
    return {
        f"{name} at the start": Structure(regex.compile(rf"\A{pattern}"), space.__add__, str.lstrip, True),
        f"{name} at the end": Structure(
            regex.compile(rf"(?r){pattern}\Z"), lambda text: text + space, str.rstrip, True
        ),
    }


def _each_sentence(template: str, gap: str) -> Edit:
    return lambda text: gap.join(template.format(n=n, text=line) for n, line in enumerate(sentences_of(text), 1))


def _longest_word(change: Edit) -> Edit:
    def edit(text: str) -> str:
        word = max(regex.findall(r"\p{L}+", text), key=len, default="")
        return text.replace(word, change(word), 1) if word else text

    return edit


STRUCTURES = {
    "paragraphs": _structure(r"(?<!\s)[^\S\n]*+\n[^\S\n]*+\n\s*+", _each_sentence("{text}", "\n\n"), " "),
    "a bulleted list": _structure(r"^[ \t]*+[-*\u2022] ", _each_sentence("- {text}", "\n"), ""),
    "a numbered list": _structure(r"^[ \t]*+\d{1,3}[.)] ", _each_sentence("{n}. {text}", "\n"), ""),
    "a heading": _structure(r"^#{1,6} ", lambda text: "## " + "\n".join(sentences_of(text)), ""),
    "bold text": _structure(r"\*\*([^*\n]++)\*\*", _longest_word("**{}**".format), r"\1"),
    "a word in capitals": _structure(r"\b\p{Lu}{4,}+\b", _longest_word(str.upper), lambda found: found[0].lower()),
    "a lower-case start": _structure(
        r"\A\p{Ll}", lambda text: text[:1].lower() + text[1:], lambda found: found[0].upper()
    ),
    "no final punctuation": _structure(
        r"(?r)(\w)\Z", lambda text: regex.sub(r"(?r)\p{Sentence_Terminal}++\Z", "", text), r"\1."
    ),
    **_at_the_ends("a line break", r"\r?\n", "\n"),
    **_at_the_ends("a blank line", r"\r?\n\r?\n", "\n\n"),
    **_at_the_ends("a space", r"[^\S\r\n]", " "),
}
