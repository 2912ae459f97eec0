"""What the gate knows about one run. It is stored in checkpoints, as plain data with a version."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from handoff_gate._errors import GateError
from handoff_gate._events import Reason

KEY = "handoff_gate"
"""The record's key in the graph's state, and in the metadata of a worker's answer."""
VERSION = 1

Content = str | list[str | dict[Any, Any]]

_SUCCESSES = frozenset({"succeeded", "handed_off", "recovered"})
_FAILURES = frozenset({"failed", "rejected", "invalid_call", "declined"})
_BLOCKS = frozenset({"duplicate", "too_many_failures", "outcome_unknown", "worker_cap"})


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One spawn attempt."""

    tool: str
    step: str
    """Shared by the attempts of one model turn."""
    reason: Reason
    job: str = ""
    follow_up: str = ""
    """The name under which the planner declared a new job."""
    goal: str = ""
    content: Content = ""
    goto: list[str] = field(default_factory=list)
    """Where a worker that is a node sent the graph next."""
    handoff: dict[str, str | None] | None = None
    """Where in the history the result of a handoff will be."""

    @property
    def succeeded(self) -> bool:
        return self.reason in _SUCCESSES

    @property
    def failed(self) -> bool:
        return self.reason in _FAILURES

    @property
    def blocked(self) -> bool:
        return self.reason in _BLOCKS


@dataclass(kw_only=True)
class Record:
    number: int
    """Counts the thread's runs, so that an echo of an earlier record never replaces a later one."""
    id: str
    """Unique to the run, even where two runs share a thread id and a message id."""
    turn: str | None
    """The id of the user's message."""
    gated: list[str] = field(default_factory=list)
    """The tools that have a gate, to which companions give way."""
    attempts: dict[str, Entry] = field(default_factory=dict)
    writes: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        check_version(stored)
        return cls(
            number=stored["number"],
            id=stored["id"],
            turn=stored["turn"],
            gated=list(stored["gated"]),
            attempts={key: Entry(**entry) for key, entry in stored["attempts"].items()},
            writes=dict(stored["writes"]),
        )

    def dump(self) -> dict[str, Any]:
        attempts = {key: dict(vars(entry)) for key, entry in self.attempts.items()}
        return {"version": VERSION, **vars(self), "attempts": attempts}

    def entries(self, tools: Collection[str], job: str | None = None) -> list[Entry]:
        return [e for e in self.attempts.values() if e.tool in tools and job in (None, e.job)]


def attempt_key(step: str, call_id: str | None) -> str:
    """Some providers use a call id again in a later message."""
    return f"{step}/{call_id}"


def check_version(stored: Mapping[str, Any]) -> None:
    if stored.get("version") != VERSION:
        raise GateError(
            f"This thread holds a gate record of version {stored.get('version')!r}, and this release "
            f"reads version {VERSION}. Upgrade handoff-gate."
        )


def merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Joins two stored records. Parallel tasks and subgraphs each write a whole one, in any order."""
    check_version(new)
    if not old or new["number"] > old["number"]:
        return dict(new)
    if new["number"] < old["number"]:
        return dict(old)
    attempts = dict(old["attempts"])
    for key, entry in new["attempts"].items():
        if key not in attempts or attempts[key]["reason"] == "handed_off":
            attempts[key] = entry
    gated = sorted({*old["gated"], *new["gated"]})
    return {**old, "gated": gated, "attempts": attempts, "writes": {**new["writes"], **old["writes"]}}


def absorb(record: Mapping[str, Any], copy: Mapping[str, Any]) -> dict[str, Any]:
    """Joins a subgraph's copy to a run in progress. It may have taken its input for the start of the next."""
    check_version(copy)
    return merge(record, {**copy, "number": min(record["number"], copy["number"])})
