"""Token counts from Langfuse's usage details, whose keys overlap in a different way for each provider."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct

_Part = Literal["input", "output", "total", "input_tier", "output_tier", "repeat", "other"]


class Tokens(Struct, frozen=True, gc=False):
    """The tokens of one model call.

    `input` includes cached tokens and `output` reasoning tokens. Both are None with only a total.
    """

    input: int | None
    output: int | None
    total: int


NO_TOKENS = Tokens(0, 0, 0)


def read_tokens(usage: Mapping[str, float] | None) -> Tokens | None:
    """Reads a model call's usage. It is None if nothing, or only zeros, was reported."""
    if not usage:
        return None
    prompt, reply, total = usage.get("input"), usage.get("output"), usage.get("total")
    if len(usage) == 3 and prompt and reply and total == prompt + reply:  # There are no details to untangle.
        return Tokens(int(prompt), int(reply), int(prompt) + int(reply))
    return _from_details(usage)


def _from_details(usage: Mapping[str, float]) -> Tokens | None:
    sums: dict[_Part, int] = {}
    for key, value in usage.items():
        part = _part(key)
        sums[part] = sums.get(part, 0) + int(value)
    if "repeat" in sums and not any(
        n for key, n in usage.items() if "cache_creation" in key and _part(key) != "repeat"
    ):
        # LangChain gives Anthropic's cache writes by lifetime alone, and sets their sum to zero.
        sums["input"] = sums.get("input", 0) + sums.pop("repeat", 0)
    # A service tier's keys repeat the plain ones (priority), or stand in for them (flex).
    prompt = sums.get("input") or sums.get("input_tier", 0)
    reply = sums.get("output") or sums.get("output_tier", 0)
    total = sums.get("total", 0)
    if not total or total == prompt + reply + sums.get("repeat", 0):  # the server adds up every key
        total = prompt + reply
    if not total:
        return None
    if not prompt and not reply:
        return Tokens(None, None, total)
    if prompt + reply > total:  # the details were not taken out of the plain counts
        reply = min(int(usage.get("output", reply)), total)
    elif prompt + reply < total:  # some providers count reasoning only in the total
        reply = total - prompt
    return Tokens(total - reply, reply, total)


def cached_input(usage: Mapping[str, float] | None) -> int:
    """The input tokens that the provider read from its prompt cache."""
    reads = (value for key, value in (usage or {}).items() if "cache_read" in key or "cached" in key)
    return int(max(reads, default=0))  # where there are two keys, they name the same tokens


def written_input(usage: Mapping[str, float] | None) -> int:
    """The input tokens that the provider wrote to its prompt cache."""
    counts = (usage or {}).items()
    whole = max((value for key, value in counts if "cache_creation" in key), default=0)
    return int(max(whole, sum(value for key, value in counts if "ephemeral" in key)))


def is_cache_hit(usage: Mapping[str, float] | None) -> bool:
    """LangChain's cache replays a reply with its old usage, and marks it with a cost of zero."""
    return usage is not None and usage.get("total_cost") == 0


@lru_cache(maxsize=1024)
def _part(key: str) -> _Part:
    key = key.lower()
    tier = "priority" in key or "flex" in key
    if "cost" in key or (tier and "cache_creation" in key):  # The tier's own key counts cache writes too.
        return "other"
    if "ephemeral" in key:  # Anthropic's cache writes again, split by lifetime
        return "repeat"
    if key.startswith("total"):
        return "total"
    if any(word in key for word in ("output", "completion", "candidates", "reasoning", "thoughts")):
        return "output_tier" if tier else "output"
    if any(word in key for word in ("input", "prompt", "cache")):
        return "input_tier" if tier else "input"
    return "other"
