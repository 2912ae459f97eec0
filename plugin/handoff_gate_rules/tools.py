"""Tells four kinds of tools apart by what a second call would do."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, Literal

from handoff_gate_rules.words import word_set

ToolKind = Literal["read", "change", "write", "unknown"]
"""
- `"read"`: a second call is harmless.
- `"change"`: a second call is usually harmless, but results from before the first may be stale.
- `"write"`: a second call does the thing twice.
- `"unknown"`: a shell, code, a browser or a name that says nothing. It may be any of the others.
"""

_READS = word_set(
    "get list read show search find fetch lookup look query retrieve view describe inspect check count load "
    "grep glob ls cat scrape crawl preview peek exists whoami calculate calculator compute think "
    "login logon logout signin authenticate auth"
)
_CHANGES = word_set(
    "set update edit delete remove write put patch replace rename move mark clear reset save upsert cancel "
    "assign unassign archive enable disable modify change close revoke mkdir"
)
_WRITES = word_set(
    "send resend pay create add post book refund record submit insert append buy publish invite notify "
    "register reserve withdraw upload"
)
# These are mostly nouns, as in `email_search` or `order_status`, so another verb in the name counts first.
_WRITES_OR_NOUNS = word_set(
    "transfer charge order purchase deposit email mail message sms reply forward comment tweet "
    "schedule ship place issue"
)
_THINGS_TO_READ = word_set("status history details info policy search lookup")
_RUNS_ANYTHING = word_set("run exec execute eval shell bash terminal python repl sql git browser computer")
# After a verb that reads, as in `search_replace`, these are a second verb.
_NEVER_NOUNS = word_set("replace add append insert delete remove create send")
_DATABASES = word_set("db database mysql postgres postgresql sqlite")
# An agent's way to answer, or to keep its own plan, changes nothing outside it.
_BOOKKEEPING = word_set("final_answer final_result write_todos todo_write")
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Each starts like a write. A tool that is named after an HTTP route posts its search, and a second call of
# the others finds the thing already there.
_PHRASES = {
    "search": re.compile(r"\bpost( \w+)* (query|search)$"),
    "upsert": re.compile(r"\b(create|add|insert) or (update|replace)\b|\bupdate or (create|add|insert)\b"),
    "mkdir": re.compile(r"\bcreate dir(ectory|ectories)?$"),
}
_PARTICLE = re.compile(r"\b(log|sign|check) (in|on|out)\b")


def kind_of_tool(
    name: str,
    hints: Mapping[str, Any] | None = None,
    *,
    reads: Collection[str] = (),
    writes: Collection[str] = (),
) -> ToolKind:
    """The names that the app lists decide first, then MCP's `hints` where they are true, then the name."""
    if name in reads:
        return "read"
    if name in writes:
        return "write"
    if hints and hints.get("readOnlyHint") is True:
        return "read"
    if hints and hints.get("idempotentHint") is True:
        return "change"
    return _kind_by_name(name)


def name_words(name: str) -> list[str]:
    """The words of a tool's own name, in lower case. An MCP server or an app puts its name before that."""
    return [word.lower() for word in _NAME_PART.findall(name.rpartition("__")[2])]


@lru_cache(maxsize=1024)
def _kind_by_name(name: str) -> ToolKind:
    """The first verb decides, as in `bank_get_balance`. A later one wins after "and" or "or"."""
    words = _PARTICLE.sub(r"\1\2", " ".join(name_words(name)))
    if words.replace(" ", "_").removesuffix("_tool") in _BOOKKEEPING:
        return "read"
    if words in ("add", "send keys"):  # One is arithmetic, and the other types into a browser.
        return "unknown"
    for verb, phrase in _PHRASES.items():
        words = phrase.sub(verb, words)
    first, *later = (clause.split() for clause in re.split(r" (?:and|or) ", words))
    kinds = [_kind_of_clause(first) or "unknown", *(_kind_of_later(first, clause) for clause in later)]
    by_danger: tuple[ToolKind, ...] = ("write", "unknown", "change", "read")
    return next(kind for kind in by_danger if kind in kinds)


def _kind_of_later(first: list[str], clause: list[str]) -> ToolKind:
    """Two nouns are joined in `list_files_and_folders`, and two verbs in `check_and_fix`."""
    return _kind_of_clause(clause) or ("read" if len(first) > 1 else "unknown")


def _kind_of_clause(words: list[str]) -> ToolKind | None:
    kind = _first_verb(words)
    is_raw_query = words[-1:] == ["query"] and not _DATABASES.isdisjoint(words)
    return "unknown" if kind == "read" and (words[-1] in _NEVER_NOUNS or is_raw_query) else kind


def _first_verb(words: list[str]) -> ToolKind | None:
    verbs: dict[ToolKind, frozenset[str]] = {
        "read": _READS,
        "change": _CHANGES,
        "write": _WRITES,
        "unknown": _RUNS_ANYTHING,
    }
    if words[:1] in (["book"], ["refund"]) and words[-1] in _THINGS_TO_READ:
        return "read"
    for word in words:
        for kind, known in verbs.items():
            if word in known:
                return kind
    # At the end of a longer name, as in `customer_email`, such a word is most likely the noun.
    if _WRITES_OR_NOUNS.isdisjoint(words[:-1] or words):
        return None
    return "read" if words[-1] in _THINGS_TO_READ else "write"
