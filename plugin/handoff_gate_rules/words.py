"""Splits a goal's text into words, and says of each what it is: a name, a date, a number or an id."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from handoff_gate_rules.values import digest

Kind = Literal["name", "day", "month", "number", "amount", "id"]

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"(?:[^\W{_CJK}]|[\u0300-\u036f\u0900-\u0dff])"
_TOKEN = re.compile(
    rf"""(?:(?<!\S)\.{{1,2}}(?=[\w/])|(?<=[-+$\u20ac\xa3])\.(?=\d)|[/~\#@\\]){{0,9}}  # a leading dot or slash
         {_LETTER}+  # a word or a number
         (?:(?:[-./:@'\u2019\\+=?&%\#]+|(?<=\d),(?=\d)){_LETTER}+)*/?  # and what is joined to it
       | != | (?<!\S)\.\.(?!\S) | (?<!\w)-{{1,9}}(?=\w) | -(?=\s*\.?[\d$\u20ac\xa3]) | [^\s-]""",
    re.VERBOSE,
)
# A long dash before a number, and the dash of a grade or a blood group, are signs and no punctuation.
_MINUS = re.compile(r"\u2013(?=[\d$\u20ac\xa3])|(?:(?<=\b[A-Z])|(?<=\bAB))-(?!\w)")
# Before a name or a bracket, "!" is the operator "not".
_NOT = re.compile(r"(?<![\w!?.)])!(?=!?[\w($])")
# A dash stays with what follows it, since "- 5" is a negative number.
_GAP = re.compile(r"(?<![-\s])\s+")
_PUNCTUATION = frozenset(".,;:!?'\"`()[]\u2018\u2019\u201c\u201d\xab\xbb\u2013\u2014\u2026\u3002\u3001")
_SENTENCE_ENDS = frozenset(".!?:\u3002")
_LONGEST_REMEMBERED = 24
"""Text with no spaces, such as Chinese or minified JSON, would fill the cache with whole goals."""
_LONGEST_DIGESTED = 20_000
_ORDINARY_WORD = re.compile(r"[^\W\d_]+(?:[-'\u2019][^\W\d_]+)*")
_NUMBER = re.compile(r"#?(\d+(?:,\d{3})*(?:\.\d+)?)(?:st|nd|rd|th)?")
_PIECE = re.compile(r"\d+|[^\W\d_]+")
_LETTER_OR_DIGIT = re.compile(r"[A-Za-z\d]")
_HOUR = re.compile(r"(\d{1,2})(?::00)?(am|pm)|(\d{1,2}):00", re.IGNORECASE)


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NUMBER_NAMES = (
    "two three four five six seven eight nine ten eleven twelve "
    "twenty thirty forty fifty sixty seventy eighty ninety"
)
_NUMBER_WORDS = dict(zip(_NUMBER_NAMES.split(), [*range(2, 13), *range(20, 91, 10)], strict=True))
CURRENCIES = word_set("usd eur gbp jpy cny inr chf cad aud dollar dollars euro euros pounds")
FUNCTION_WORDS = word_set(
    "a an the my our your his her their its this that these those it them him me i all both each every "
    "to for of in on at by with from via and or then also please now is are be"
)
_DAYS = word_set("monday tuesday wednesday thursday friday saturday sunday")
_MONTHS = word_set("january february march april may june july august september october november december")


class Word(NamedTuple):
    spelling: str
    """An ordinary word loses its case. An id keeps it, even one of letters alone, such as "aBxQ"."""
    plain: str
    """One form for what means the same: "1,200.00" and "1200", "2pm" and "14:00", "Ann's" and "ann"."""
    pieces: tuple[str, ...]
    """The runs of letters and of digits in it: "alice" is in "alice@example.com"."""
    kind: Kind | None
    kind_by_capital: Kind | None = None
    """What else it is, in a place where a capital means something. At a sentence's start it does not."""
    is_currency: bool = False
    shows_a_heading: bool = False
    """Whether it is a word like "The", which only a heading has inside a sentence."""


def words_of(text: str) -> tuple[list[Word], set[int]]:
    """The words without the punctuation between them, and the places of those that start a sentence.

    A dash between words is punctuation. Before a number or a flag it is a sign, and so a word.
    """
    words: list[Word] = []
    starts = {0}
    text = unicodedata.normalize("NFKC", text)
    for chunk in _GAP.split(text) if "-" in text else text.split():
        for token in _remembered_tokens(chunk) if len(chunk) <= _LONGEST_REMEMBERED else _tokens(chunk):
            if not isinstance(token, str):
                words.append(token)
            elif token in _SENTENCE_ENDS:
                starts.add(len(words))
            else:
                starts.discard(len(words))
    return words, starts


def word_digests(texts: Iterable[str]) -> frozenset[str]:
    """A digest of each content word, and of its longer parts: "ann" is in "ann@example.com"."""
    found: set[str] = set()
    for text in texts:
        found |= _remembered_digests(text) if len(text) <= _LONGEST_REMEMBERED else _digests(text)
    return frozenset(found)


def _digests(text: str) -> frozenset[str]:
    found: set[str] = set()
    for word in words_of(text[:_LONGEST_DIGESTED])[0]:
        found.update(part for part in word.pieces if len(part) > 2)
        if word.pieces:
            found.add(word.plain)
    return frozenset(digest(word, 6) for word in found - FUNCTION_WORDS)


_remembered_digests = lru_cache(maxsize=4096)(_digests)


def _tokens(chunk: str) -> tuple[Word | str, ...]:
    """The words and the punctuation in what stands between two spaces."""
    if chunk.isascii() and chunk.isdigit():  # Most of what the cache has not seen is numbers.
        number = chunk.lstrip("0") or "0"
        return (Word(chunk, number, (number,), "number"),)
    found: list[Word | str] = []
    is_flag = False
    for token in _TOKEN.findall(_NOT.sub("\xac", _MINUS.sub("\u2212", chunk))):
        if token in _PUNCTUATION:
            found.append(token)
        else:  # A flag keeps its case, since "-d" is not "-D".
            found.append(_word(token)._replace(spelling=token) if is_flag else _word(token))
        is_flag = token in ("-", "--")
    return tuple(found)


_remembered_tokens = lru_cache(maxsize=4096)(_tokens)


@lru_cache(maxsize=4096)
def _word(token: str) -> Word:
    is_cased_as_usual = token.isupper() or token[1:].islower() or token.istitle()
    is_ordinary = is_cased_as_usual and _ORDINARY_WORD.fullmatch(token)
    plain = _plain(token)
    return Word(
        spelling=token.casefold().replace("\u2019", "'") if is_ordinary else token,
        plain=plain,
        pieces=tuple(piece.lstrip("0") or "0" for piece in _PIECE.findall(plain)),
        kind=_kind(plain),
        kind_by_capital=_kind_by_capital(token, plain),
        is_currency=plain in CURRENCIES or unicodedata.category(plain[0]) == "Sc",
        shows_a_heading=len(token) > 1 and token[0].isupper() and token.lower() in FUNCTION_WORDS,
    )


def _plain(token: str) -> str:
    word = token.casefold()
    word = word[:-2] if word.endswith(("'s", "\u2019s")) else word
    if number := _NUMBER.fullmatch(word):
        whole, _, fraction = number[1].replace(",", "").partition(".")
        return f"{whole.lstrip('0') or 0}.{fraction.rstrip('0')}".rstrip(".")
    if hour := _HOUR.fullmatch(word):
        return str(int(hour[3]) if hour[3] else int(hour[1]) % 12 + 12 * (hour[2] == "pm"))
    return str(_NUMBER_WORDS.get(word, word))


def _kind(plain: str) -> Kind | None:
    if _NUMBER.fullmatch(plain):
        return "number"
    if not _ORDINARY_WORD.fullmatch(plain):
        return "id" if _LETTER_OR_DIGIT.search(plain) and plain not in ("e.g", "i.e") else None
    if plain in _DAYS:
        return "day"
    return "month" if plain in _MONTHS and plain != "may" else None


def _kind_by_capital(token: str, plain: str) -> Kind | None:
    if not token[0].isupper() or token == "I" or plain in CURRENCIES or not _ORDINARY_WORD.fullmatch(plain):
        return None
    return "month" if plain == "may" else "name"
