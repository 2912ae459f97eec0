"""Ranks tools against a few words, with BM25 over their names and descriptions."""

import math
import re
from collections import Counter
from functools import lru_cache

NAME_WEIGHT = 3
K1, B = 1.2, 0.75  # BM25's usual constants

Catalog = tuple[tuple[str, str], ...]
"""(name, description) pairs."""


def search(catalog: Catalog, query: str, limit: int) -> list[str]:
    """The best-matching names. A query that is exactly a name finds that tool alone."""
    if any(name == query.strip() for name, _ in catalog):
        return [query.strip()]
    index = _index(catalog)
    scores: dict[str, float] = {}
    for word in dict.fromkeys(_words(query)):
        for name, weight in index.get(word, {}).items():
            scores[name] = scores.get(name, 0) + weight
    return sorted(scores, key=lambda name: (-scores[name], name))[:limit]


@lru_cache(maxsize=16)
def _index(catalog: Catalog) -> dict[str, dict[str, float]]:
    """Each word's weight in each tool. Cached, because every episode of a suite has the same pack."""
    documents = {name: Counter(_words(name) * NAME_WEIGHT + _words(text)) for name, text in catalog}
    mean_length = sum(words.total() for words in documents.values()) / max(len(documents), 1)
    spread = Counter(word for words in documents.values() for word in words)
    index: dict[str, dict[str, float]] = {}
    for name, words in documents.items():
        for word, count in words.items():
            rarity = math.log(1 + (len(documents) - spread[word] + 0.5) / (spread[word] + 0.5))
            damping = K1 * (1 - B + B * words.total() / mean_length)
            index.setdefault(word, {})[name] = rarity * count * (K1 + 1) / (count + damping)
    return index


def _words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced.lower())]
