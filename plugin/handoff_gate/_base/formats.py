"""How a turn and its attempts are stored, and how what earlier releases stored is read.

A *record* is a turn's own fields and some of its attempts, as a plain dict. Records stand in a graph's
state and in the metadata of messages. The journal and the ledger store attempts in the same form.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from handoff_gate._base.errors import GateError
from handoff_gate_rules.attempts import Attempt, BlockReason, Content, StoppedWrite, Write
from handoff_gate_rules.values import digest

KEY = "handoff_gate"
"""The record's key in the graph's state, and in the metadata of a message."""
VERSION = 3
LONGEST_TEXT = 4000
"""The most characters that are stored of a result."""

Stored = dict[str, Any]

ASKED = ("tool", "goal", "fingerprint", "job", "follow_up", "is_payload", "answers", "origin", "is_inherited")
"""The fields of an attempt that are known at its start."""
_FLAGS = ("is_twin", "is_lost", "is_pending", "is_watched", "has_changed")
FIELDS = (*ASKED, *_FLAGS, "reason", "acted", "stopped", "notes")
"""The fields that are always stored. A result is not among them, since it may yet be redacted."""
_LOST_IN_VERSION_2 = set(get_args(BlockReason)) - {"too_many_failures"}
_ARGUMENTS = re.compile(r"\(.*\)", re.DOTALL)


class Turn(NamedTuple):
    """Names one user turn, which lasts across any number of pauses, resumes and restarts."""

    number: int
    """Counts the thread's turns, so that an echo of an earlier record never replaces a later one."""
    id: str
    """The id of the checkpoint at which the turn began. Two turns never share it."""
    turn: str | None
    """The id of the user's message, or the name that `turn=` gave."""
    is_named: bool = False
    request: str = ""
    """A digest of the user's message, which tells an edited message from the same one sent again."""
    branch: str = ""
    """Tells apart planners that work on one user message side by side."""
    starts_after: str = ""
    """The step of the planner's last message before the turn, if that message made calls."""
    gated: tuple[str, ...] = ()
    """The tools that have a gate, to which companions give way."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Turn":
        _check_version(record)
        fields = {name: record[name] for name in cls._fields if name in record}
        return cls(**{**fields, "gated": tuple(record.get("gated", ()))})

    def is_edit_of(self, earlier: "Turn") -> bool:
        """Whether the user's message that began the `earlier` turn has begun this one too."""
        return self.turn is not None and self.turn == earlier.turn

    def record(self, attempts: Iterable[Attempt] = (), *, with_results: bool = False) -> Stored:
        names = (*FIELDS, "writes", "content") if with_results else (*FIELDS, "writes")
        rows = {each.key: dump(each, names) | {"goal": capped(each.goal)} for each in attempts}
        fields = {**self._asdict(), "gated": list(self.gated), "attempts": rows}
        return {"version": VERSION, "turn": self.turn} | {name: v for name, v in fields.items() if v}


def dump(attempt: Attempt, names: Iterable[str]) -> Stored:
    """Those of the named fields that are set."""
    fields = {name: value for name in names if (value := getattr(attempt, name))}
    if "content" in fields:
        fields["content"] = capped(fields["content"])
    if "output" in fields:
        fields["output"] = dump_output(attempt.output)
    if "writes" in fields:
        fields["writes"] = {key: dump_write(write) for key, write in list(attempt.writes.items())}
    if "stopped" in fields:
        fields["stopped"] = [dict(vars(stop)) for stop in attempt.stopped]
    if "notes" in fields:
        fields["notes"] = dict(attempt.notes)
    return fields


def dump_output(output: Any) -> Any:
    """A serialiser flattens a message's artifact to plain data. Beside the message, it keeps its type."""
    if (artifact := getattr(output, "artifact", None)) is None:
        return output
    return {"message": output.model_copy(update={"artifact": None}), "artifact": artifact}


def output_from(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    return stored["message"].model_copy(update={"artifact": stored["artifact"]})


def dump_write(write: Write) -> Stored:
    return {name: value for name, value in vars(write).items() if value not in (None, [])}


def fields_from(stored: Mapping[str, Any]) -> Stored:
    """Stored fields as an `Attempt` takes them."""
    fields = {name: stored[name] for name in (*FIELDS, "content", "writes", "output") if name in stored}
    if "writes" in fields:
        fields["writes"] = {key: Write(**write) for key, write in fields["writes"].items()}
    if "output" in fields:
        fields["output"] = output_from(fields["output"])
    if "stopped" in fields:
        fields["stopped"] = [StoppedWrite(**stop) for stop in fields["stopped"]]
    # Version 2 had its hosts' notes among the other fields, and showed the arguments of a worker's calls.
    if notes := {name: stored[name] for name in ("goto", "left", "handoff") if stored.get(name)}:
        fields["notes"] = notes
    if "acted" in fields:
        fields["acted"] = [_ARGUMENTS.sub("", call) for call in fields["acted"]]
    return fields


def attempts_in(record: Mapping[str, Any]) -> dict[str, Stored]:
    """The stored attempts of a record of any version, by their keys and in today's form."""
    _check_version(record)
    rows: dict[str, Any] = record.get("attempts", {})
    if record["version"] == VERSION:
        return rows
    if record["version"] == 1:
        rows = dict(_from_version_1(key, row) for key, row in rows.items())
    else:
        rows = {key: _from_version_2(*row) for key, row in rows.items()}
    if writes := record.get("writes"):  # They did not say which worker had made them.
        made = {slot: dump_write(old_write(slot, write.get("content"))) for slot, write in writes.items()}
        rows[f"writes/{digest(' '.join(made))}"] = {"tool": "", "reason": "withdrawn", "writes": made}
    return rows


def old_write(slot: str, content: str | None) -> Write:
    """A write as `WriteOnce` kept it up to version 2. One with no answer had been cut off."""
    identity = slot.rpartition("#")[0]
    tool = identity.rpartition(":")[0]
    return Write(
        key=slot,
        tool=tool,
        identity=identity,
        status="unknown" if content is None else "done",
        content=content,
    )


def _from_version_2(tool: str, reason: str, fingerprint: str, rest: Mapping[str, Any] = {}) -> Stored:
    more = {"follow_up": rest.get("habit", ""), "is_lost": reason in _LOST_IN_VERSION_2}
    return {**rest, **more, "tool": tool, "reason": reason, "fingerprint": fingerprint}


def _from_version_1(key: str, old: Mapping[str, Any]) -> tuple[str, Stored]:
    """Version 1 spelt out its keys, and added the name of a follow-up to `job` on a second line."""
    marked_id = key.removeprefix(f"{old['step']}/")
    call_id = marked_id.rstrip("'")
    row = {**old, "job": old["job"].partition("\n")[0], "follow_up": ""}
    return attempt_key(old["step"], call_id, len(marked_id) - len(call_id)), row


def _check_version(record: Mapping[str, Any]) -> None:
    if record.get("version") not in range(1, VERSION + 1):
        raise GateError(
            f"This thread holds a gate record of version {record.get('version')!r}, and this release "
            f"reads up to version {VERSION}. Upgrade handoff-gate."
        )


def merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> Stored:
    """Joins two records. Parallel tasks and subgraphs each write a part or the whole, in any order."""
    if not old or new["number"] > old["number"]:
        return dict(new)
    if new["number"] < old["number"]:
        return dict(old)
    attempts = dict(attempts_in(old))
    for key, row in attempts_in(new).items():
        attempts.setdefault(key, row)
    gated = tuple(sorted({*old.get("gated", ()), *new.get("gated", ())}))
    turn = Turn.of({**new, **old})._replace(gated=gated)
    return turn.record() | ({"attempts": attempts} if attempts else {})


def merge_copy(record: Mapping[str, Any], copy: Mapping[str, Any]) -> Stored:
    """Joins a subgraph's copy to a turn in progress. It may have taken its input for the next turn."""
    return merge(record, {**copy, "number": min(record["number"], copy["number"])})


@lru_cache(maxsize=64)
def step_key(message_id: str | None) -> str:
    return digest(message_id or "", 8)


def attempt_key(message_id: str, call_id: str | None, earlier_with_id: int = 0) -> str:
    """Some providers use a call id again in a later message, or for all the calls of one message."""
    return f"{step_key(message_id)}/{digest(str(call_id), 6)}" + "'" * earlier_with_id


def text_of(content: Content | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "".join(block if isinstance(block, str) else str(block.get("text", "")) for block in content)


def capped(content: Content, limit: int = LONGEST_TEXT) -> str:
    text = text_of(content)
    return text if len(text) <= limit else f"{text[: limit - 6]} [cut]"
