"""Ranks tools against the few words that a model searches with.

The score is BM25 over a tool's name, description and field names. A model uses the task's words and not
the tool's, so each word of the query also stands for its synonyms, at a discount.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

K1, B = 1.2, 0.75  # BM25's usual constants
NAME_WEIGHT, FIELD_WEIGHT, SYNONYM_WEIGHT = 3, 0.5, 0.7
UNASKED_WEIGHT = 0.85

_FILLER_TEXT = """a about all an and any are as at be by did do does for from how i in is it its me much my of
on or that the their this to was what when which with you your"""
_FILLERS = frozenset(_FILLER_TEXT.split())
_ACTIONS = (
    "show get read list view see open fetch retrieve find search look lookup browse check",
    "create add make new write save put set post record insert append",
    "update edit change modify rename set mark complete disable enable",
    "delete remove cancel discard erase clear empty",
    "send reply respond forward",
    "pay send create",
    "move rename",
    "approve accept join confirm",
    "deny reject decline refuse",
    "login signin authenticate",
    "logout signout",
    "signup register",
    "compress zip",
    "decompress unzip extract",
    "order buy purchase checkout",
)
_THINGS = (
    "payment pay transaction transfer money",
    "balance owe debt",
    "expense bill cost spend",
    "directory folder",
    "file document",
    "email mail inbox",
    "outbox sent",
    "message text sms",
    "song track music",
    "review rate rating",
    "product item",
    "task todo",
    "time date today now current",
    "contact friend family parent sibling partner roommate coworker colleague relationship",
)


class ToolText(NamedTuple):
    """What is searched of one tool."""

    name: str
    description: str
    fields: tuple[str, ...] = ()
    """The names of its parameters, and of the fields in its result where those are known."""


Index = dict[str, dict[str, float]]
"""Each word's weight in each tool that has it."""


def search(catalog: tuple[ToolText, ...], query: str, limit: int) -> list[str]:
    """The best-matching names, best first."""
    index = _index(catalog)
    words = list(dict.fromkeys(_query_words(query, index)))
    scores: dict[str, float] = {}
    for word in words:
        for name, weight in _matches(word, index).items():
            scores[name] = scores.get(name, 0) + weight
    asked = {each for word in words for each in (word, *_synonyms().get(word, ()))}
    if not _action_words().intersection(words):  # "spotify playlists" most often wants to read them.
        asked |= _synonyms()["show"]
    return sorted(scores, key=lambda name: (-scores[name] * _name_fit(name, asked), name))[:limit]


def _name_fit(name: str, asked: set[str]) -> float:
    """Scores a tool's name. Each of its words that was not asked for counts against the tool."""
    unasked = {_stem(word) for word in _spelt_words(name) if word not in _FILLERS} - asked
    return UNASKED_WEIGHT ** (len(unasked) + len(unasked & _action_words()))  # A wrong action counts twice.


def _matches(word: str, index: Index) -> dict[str, float]:
    """Each tool's weight for `word`, or for the synonym that suits it best."""
    best = dict(index.get(word, {}))
    ceiling = max(best.values(), default=math.inf)  # A rare synonym must not outweigh the word itself.
    for synonym in _synonyms().get(word, ()):
        for name, weight in index.get(synonym, {}).items():
            best[name] = max(best.get(name, 0), SYNONYM_WEIGHT * min(weight, ceiling))
    return best


def _query_words(query: str, index: Index) -> Iterator[str]:
    """Follows the tools' spelling: "log in" is also "login", "wishlist" "wish list", "reassign" "assign"."""

    def is_known(word: str) -> bool:
        return _stem(word) in index or _stem(word) in _synonyms()

    spelt = _spelt_words(query)
    yield from (_stem(first + second) for first, second in pairwise(spelt) if is_known(first + second))
    for word in spelt:
        if word in _FILLERS:
            continue
        halves = ([word[:cut], word[cut:]] for cut in range(3, min(len(word) - 2, 20)))
        readings = [[word], *halves, [re.sub(r"^(re|un|be)", "", word)]]
        yield from map(_stem, next((parts for parts in readings if all(map(is_known, parts))), []))


@lru_cache(maxsize=16)
def _index(catalog: tuple[ToolText, ...]) -> Index:
    """Cached, because every episode of a suite has the same tools."""
    documents = {entry.name: _word_counts(entry) for entry in catalog}
    mean_length = sum(sum(words.values()) for words in documents.values()) / max(len(documents), 1)
    spread = Counter(word for words in documents.values() for word in words)
    index: Index = {}
    for name, words in documents.items():
        damping = K1 * (1 - B + B * sum(words.values()) / (mean_length or 1))
        for word, count in words.items():
            rarity = math.log(1 + (len(documents) - spread[word] + 0.5) / (spread[word] + 0.5))
            index.setdefault(word, {})[name] = rarity * count * (K1 + 1) / (count + damping)
    return index


def _word_counts(entry: ToolText) -> dict[str, float]:
    counts: dict[str, float] = {}
    for text, weight in (
        (entry.name, NAME_WEIGHT),
        (entry.description, 1),
        (" ".join(entry.fields), FIELD_WEIGHT),
    ):
        for word in (_stem(word) for word in _spelt_words(text) if word not in _FILLERS):
            counts[word] = counts.get(word, 0) + weight
    return counts


@cache
def _synonyms() -> dict[str, set[str]]:
    synonyms: dict[str, set[str]] = {}
    for group in (*_ACTIONS, *_THINGS):
        stems = set(map(_stem, group.split()))
        for stem in stems:
            synonyms.setdefault(stem, set()).update(stems)
    return synonyms


@cache
def _action_words() -> set[str]:
    return {_stem(word) for group in _ACTIONS for word in group.split()}


def _spelt_words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    return re.findall(r"[^\W_]+", spaced.lower().replace("'s ", " "))


@lru_cache(maxsize=20_000)
def _stem(word: str) -> str:
    from snowballstemmer import stemmer  # It loads thirty languages, and most agents never search.

    return str(stemmer("english").stemWord(word))  # A stemmer keeps state, so threads cannot share one.
