"""Text as words and symbols, in any script. These are not a model's tokens."""

from functools import lru_cache

import regex

# These scripts put no spaces between words, so each of their characters is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\w--[{_UNSPACED}]]"
_APOSTROPHE = "['\u2019]"
# The first choice only makes English faster.
_SPACED = rf"[a-z]++(?=[ ,.])|{_LETTER}++(?:{_APOSTROPHE}{_LETTER}++)?"
WORD = regex.compile(rf"{_SPACED}|(?=\w)\X", regex.V1)
TOKEN = regex.compile(rf"{_SPACED}|(?=\S)\X", regex.V1)
SENTENCE_GAP = regex.compile(
    rf"(?<=\p{{Sentence_Terminal}})(?:\s++|(?=[{_UNSPACED}]))|(?<=[\u3002\uff01\uff1f])(?=\w)|(?<!\s)[^\S\n]*+\n\s*+"
)
EMOJI = regex.compile(r"(?=[\p{Extended_Pictographic}--[\u00a9\u00ae\u2122]])\X", regex.V1)
_SPACED_WORD = regex.compile(_LETTER, regex.V1)
_WORD_BEFORE, _WORD_AFTER = (regex.compile(rf"{way}(?:{_LETTER}|{_APOSTROPHE})*+", regex.V1) for way in ("(?r)", ""))


def tokens_of(text: str) -> list[str]:
    """In lower case, and with one kind of apostrophe."""
    return TOKEN.findall(text.lower().replace("\u2019", "'"))


@lru_cache(maxsize=4)  # Several features in a row read the same answer.
def words_of(text: str) -> tuple[str, ...]:
    """The `tokens_of` a text, less punctuation and symbols."""
    return tuple(WORD.findall(text.lower().replace("\u2019", "'")))


def sentences_of(text: str) -> list[str]:
    return [sentence for sentence in SENTENCE_GAP.split(text) if sentence]


def is_word(token: str) -> bool:
    return token[:1].isalnum()


def word_around(text: str, position: int) -> tuple[int, int]:
    """The nearest places on either side of `position` where a cut splits no word."""
    position = min(max(position, 0), len(text))
    before, after = _WORD_BEFORE.match(text, 0, position), _WORD_AFTER.match(text, position)
    return before.start() if before else position, after.end() if after else position


def word_count(text: str) -> float:
    """A character of a script without spaces counts as half a word."""
    return sum(1 if word.isascii() or _SPACED_WORD.match(word) else 0.5 for word in words_of(text) if is_word(word))


def phrase_pattern(phrase: str) -> str:
    """Matches the phrase's tokens in order, whatever their case and spacing. It needs `regex.V1`."""
    tokens = TOKEN.findall(phrase)
    # Ignoring case in the whole pattern would fold every set of letters, which takes 20 ms to compile.
    parts = [f"(?i:{regex.sub(_APOSTROPHE, _APOSTROPHE, regex.escape(token))})" for token in tokens]
    whole = (
        rf"(?<!{_LETTER}|{_LETTER}{_APOSTROPHE}){part}(?!{_APOSTROPHE}?{_LETTER})"
        if _SPACED_WORD.match(token)
        else part
        for token, part in zip(tokens, parts, strict=True)
    )
    return r"\s*+".join(whole)
