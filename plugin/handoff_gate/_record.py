"""What the gate knows about one run, and how that is stored in checkpoints.

A checkpointer saves the whole record each time it changes, so a stored entry is a short list. In an agent
it leaves out the goal and the result, which the history already holds.
"""

import hashlib
import re
from base64 import urlsafe_b64encode
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from handoff_gate._errors import GateError

KEY = "handoff_gate"
"""The record's key in the graph's state, and in the metadata of a message."""
VERSION = 2
LONGEST_TEXT = 4000
"""The most characters that the record keeps of a goal or a result."""

Content = str | list[str | dict[Any, Any]]
Stored = dict[str, Any]

Kind = Literal["launch", "return", "refusal", "stop"]
Reason = Literal[
    "succeeded",
    "handed_off",
    "failed",
    "rejected",
    "raised",
    "cancelled",
    "duplicate",
    "recovered",
    "possible_duplicate",
    "may_have_acted",
    "twin_failed",
    "too_many_failures",
    "too_many_jobs",
    "outcome_unknown",
    "worker_cap",
    "tools_unavailable",
    "invalid_call",
    "declined",
    "gate_error",
    "finished",
    "too_many_replays",
]
State = Reason | Literal["running", "twin"]
"""An attempt that has not ended is "running", or is a "twin" that waits for an equal call's result."""

_ARGUMENTS = re.compile(r"\(.+\)", re.DOTALL)
_LAUNCHES = frozenset({"succeeded", "handed_off", "failed", "rejected", "raised", "cancelled"})
_SUCCESSES = frozenset({"succeeded", "handed_off", "recovered"})
_FAILURES = frozenset({"failed", "rejected", "raised", "invalid_call", "declined"})
_HOLDS = frozenset({"possible_duplicate", "may_have_acted"})
_BLOCKS = _HOLDS | {"duplicate", "too_many_failures", "too_many_jobs", "outcome_unknown", "worker_cap"}


def kind_of(reason: State) -> Kind:
    if reason in _LAUNCHES:
        return "launch"
    if reason in ("duplicate", "recovered"):
        return "return"
    return "stop" if reason in ("finished", "too_many_replays") else "refusal"


class Entry(NamedTuple):
    """One spawn attempt."""

    key: str
    """Names the attempt within its run. See `attempt_key`."""
    tool: str
    reason: State
    fingerprint: str = ""
    """Equal for the same worker and the same goal."""
    job: str = ""
    """What `job=` gave for the call."""
    goal: str = ""
    """The call's arguments as JSON, or "" if they are not at hand."""
    content: Content | None = None
    """The answer to the call, or None if it is not at hand."""
    is_follow_up: bool = False
    """Whether the planner's `follow_up` let it through."""
    habit: str = ""
    """A digest of a `follow_up` that the planner gave before it had been asked for one."""
    origin: str = ""
    """The fingerprint of the failed attempt that this one retries in other words."""
    acted: tuple[str, ...] = ()
    """The tool calls that a worker had begun when it failed."""
    goto: tuple[str, ...] = ()
    """Where a worker that is a node sent the graph next."""
    left: dict[str, list[str]] | None = None
    """For a node on a plain edge, digests of the values that it may have left under each key of the state."""
    handoff: dict[str, str | None] | None = None
    """Where in the history the result of a handoff will be."""

    @property
    def step(self) -> str:
        """Shared by the attempts of one planner message."""
        return self.key.partition("/")[0]

    @property
    def first_wording(self) -> str:
        """The fingerprint under which this attempt's job was first tried."""
        return self.origin or self.fingerprint

    @property
    def succeeded(self) -> bool:
        return self.reason in _SUCCESSES

    @property
    def failed(self) -> bool:
        return self.reason in _FAILURES

    @property
    def held(self) -> bool:
        return self.reason in _HOLDS

    @property
    def blocked(self) -> bool:
        return self.reason in _BLOCKS

    @classmethod
    def load(cls, key: str, stored: list[Any]) -> "Entry":
        if len(stored) == 3:  # Most entries have this form, and a long run loads each of them often.
            return tuple.__new__(cls, (key, *stored, *_UNSET))
        rest: Stored = {name: tuple(v) if name in ("acted", "goto") else v for name, v in stored[3].items()}
        return cls(key, *stored[:3], **rest)

    def dump(self) -> list[Any]:
        """The tool, the reason and the fingerprint, and then any other fields that are set."""
        if self[4:] == _UNSET:
            return [self.tool, self.reason, self.fingerprint]
        rest: Stored = {name: value for name, value in zip(self._fields[4:], self[4:], strict=True) if value}
        rest = {name: list(value) if isinstance(value, tuple) else value for name, value in rest.items()}
        rest |= {name: capped(rest[name]) for name in ("goal", "content") if name in rest}
        return [self.tool, self.reason, self.fingerprint, *([rest] if rest else [])]

    def without_texts(self) -> "Entry":
        """The entry as an agent stores it. A handoff keeps its texts, which may not reach the history."""
        return self if self.handoff else self.without_arguments()._replace(goal="", content=None)

    def without_arguments(self) -> "Entry":
        """No redaction has seen the arguments of a worker's tool calls, so only its claim keeps them."""
        if not self.acted:
            return self
        return self._replace(acted=tuple(_ARGUMENTS.sub("(...)", call) for call in self.acted))


_UNSET = Entry("", "", "running")[4:]


class Record(NamedTuple):
    number: int
    """Counts the thread's runs, so that an echo of an earlier record never replaces a later one."""
    id: str
    """The id of the checkpoint at which the run began. Two runs never share it."""
    turn: str | None
    """The id of the user's message, or the name that `turn=` gave."""
    is_named: bool = False
    request: str = ""
    """A digest of the user's message, which tells an edited message from the same one sent again."""
    branch: str = ""
    """Tells apart planners that work on one user message side by side."""
    starts_after: str = ""
    """The step of the planner's last message before the run, if that message made calls."""
    invocation: str = ""
    """For a graph inside another, the outermost `invoke` during which the run was last written."""
    gated: tuple[str, ...] = ()
    """The tools that have a gate, to which companions give way."""
    attempts: Mapping[str, Entry] = {}
    writes: Mapping[str, Stored] = {}
    """What `WriteOnce` has seen done."""

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> "Record":
        fields = dict(upgraded(stored))
        del fields["version"]
        attempts = {key: Entry.load(key, entry) for key, entry in fields.get("attempts", {}).items()}
        return cls(**{**fields, "gated": tuple(fields.get("gated", ())), "attempts": attempts})

    def dump(self) -> Stored:
        attempts = {key: entry.dump() for key, entry in self.attempts.items()}
        fields = {
            **self._asdict(),
            "gated": list(self.gated),
            "attempts": attempts,
            "writes": dict(self.writes),
        }
        return {"version": VERSION, "turn": self.turn} | {name: v for name, v in fields.items() if v}

    def entries(self, tools: Collection[str]) -> list[Entry]:
        return [entry for entry in self.attempts.values() if entry.tool in tools]


def digest(text: str, length: int = 12) -> str:
    return urlsafe_b64encode(hashlib.sha256(text.encode(errors="surrogatepass")).digest())[:length].decode()


@lru_cache(maxsize=1024)
def step_key(step: str) -> str:
    return digest(step, 8)


@lru_cache(maxsize=1024)
def attempt_key(step: str, call_id: str | None, earlier_with_id: int = 0) -> str:
    """Some providers use a call id again in a later message, or for all the calls of one message."""
    return f"{step_key(step)}/{digest(str(call_id), 6)}" + "'" * earlier_with_id


def text_of(content: Content | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "".join(block if isinstance(block, str) else str(block.get("text", "")) for block in content)


def capped(content: Content, limit: int = LONGEST_TEXT) -> str:
    text = content if isinstance(content, str) else text_of(content)
    return text if len(text) <= limit else f"{text[: limit - 6]} [cut]"


def upgraded(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """A stored record in the current version."""
    if stored.get("version") == VERSION:
        return stored
    if stored.get("version") != 1:
        raise GateError(
            f"This thread holds a gate record of version {stored.get('version')!r}, and this release "
            f"reads up to version {VERSION}. Upgrade handoff-gate."
        )
    entries = [entry_from_version_1(key, entry) for key, entry in stored["attempts"].items()]
    return {**stored, "version": VERSION, "attempts": {entry.key: entry.dump() for entry in entries}}


def entry_from_version_1(key: str, old: Mapping[str, Any]) -> Entry:
    """Version 1 spelt out its keys, and added the name of a follow-up to `job` on a second line."""
    call_id = key.removeprefix(f"{old['step']}/")
    return Entry(
        key=attempt_key(old["step"], call_id.rstrip("'"), len(call_id) - len(call_id.rstrip("'"))),
        tool=old["tool"],
        reason=old["reason"],
        job=old["job"].partition("\n")[0],
        goal=old["goal"],
        content=old.get("content"),
        goto=tuple(old["goto"]),
        handoff=old["handoff"],
    )


def merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> Stored:
    """Joins two stored records. Parallel tasks and subgraphs each write a part or the whole, in any order."""
    old, new = old and upgraded(old), upgraded(new)
    if not old or new["number"] > old["number"]:
        return dict(new)
    if new["number"] < old["number"]:
        return dict(old)
    joined = {**new, **old}
    if added := new.get("attempts"):
        attempts = joined["attempts"] = dict(old.get("attempts", {}))
        for key, entry in added.items():
            if key not in attempts or _progress(entry) > _progress(attempts[key]):
                attempts[key] = entry
    if new.get("gated"):
        joined["gated"] = sorted({*old.get("gated", ()), *new["gated"]})
    if new.get("writes"):
        joined["writes"] = {**new["writes"], **old.get("writes", {})}
    if new.get("invocation"):
        joined["invocation"] = max(old.get("invocation", ""), new["invocation"])
    return joined


def absorb(record: Mapping[str, Any], copy: Mapping[str, Any]) -> Stored:
    """Joins a subgraph's copy to a run in progress. It may have taken its input for the start of the next."""
    return merge(record, {**upgraded(copy), "number": min(record["number"], copy["number"])})


def _progress(stored: list[Any]) -> tuple[bool, int]:
    """An entry is replaced by one that has ended where it had not, or by one that holds more."""
    return stored[1] not in ("handed_off", "twin"), len(stored[3]) if stored[3:] else 0
