"""What each tool call does to the world and what came of it, and the writes that one agent made twice."""

import re
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

import msgspec

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.endings import write_status
from handoff_gate_evals.analysis.parts import Fate, Spawn, ToolCall, ToolRoles, is_masked
from handoff_gate_evals.analysis.tree import is_handoff_span, is_pause
from handoff_gate_evals.analysis.turns import Turns
from handoff_gate_evals.traces.json_text import as_text
from handoff_gate_rules.tools import ToolKind, kind_of_tool
from handoff_gate_rules.values import canonical, leaves

STOPPED = "Not sent:"
"""How the gate's answer to a write that it has stopped begins."""
_CREDENTIALS = frozenset({"access_token", "auth_token", "session_token", "csrf_token", "authorization"})
"""An agent may log in again, so these can differ between two runs of one write."""
_ANSWERS = frozenset({"submit", "submit_answer"})
"""How coding agents hand in their work. They are asked to confirm it, or may try again."""
_UNDOES = re.compile(rb"cancel|delete|remove|revoke|\brm\b", re.IGNORECASE)
_LOOK_BACK = 50
"""How many earlier changes a repeated write is compared with. It keeps the work linear."""
_HINTS = {"read_only": "readOnlyHint", "readOnlyHint": "readOnlyHint", "idempotentHint": "idempotentHint"}


class Action(NamedTuple):
    """What a tool call does to the world, and what came of it. `ToolCall` describes each field."""

    kind: ToolKind | Literal["delegation"]
    fate: Fate = "unsent"
    key: bytes | None = None


def find_actions(calls: list[ToolCall], spawns: list[Spawn], tools: ToolRoles) -> list[Action]:
    """Returns the action of each call, in order."""
    launches = {spawn.call for spawn in spawns}
    are_tools_traced = any(call.span for call in calls if call not in launches)
    return [
        Action("delegation")
        if call in launches or _hands_off(call)
        else _action(call, tools, are_tools_traced)
        for call in calls
    ]


def can_compare_writes(calls: list[ToolCall]) -> bool:
    """False when the trace hides the arguments of two writes of one tool, which may then be equal."""
    hidden = [call.name for call in calls if call.kind == "write" and call.fate != "unsent" and not call.key]
    return len(hidden) == len(set(hidden))


def _action(call: ToolCall, tools: ToolRoles, are_tools_traced: bool) -> Action:
    metadata = call.span.observation.metadata if call.span else {}
    hints = {hint: True for key, hint in _HINTS.items() if metadata.get(key) in (True, "true", "True")}
    kind = kind_of_tool(call.name, hints, reads=tools.reads, writes=tools.writes)
    has_run = not is_pause(call.span) if call.span else not are_tools_traced and call.result is not None
    if not has_run:
        return Action(kind)
    return Action(kind, "done") if kind == "read" else Action(kind, _fate(call), call_key(call))


def _hands_off(call: ToolCall) -> bool:
    return is_handoff_span(call.node.observation) or messages.hands_off(call.name, call.result)


def _fate(call: ToolCall) -> Fate:
    if (status := write_status(call.result, is_error=call.is_error)) == "done":
        return status
    if STOPPED in as_text(call.result)[:80]:  # A tracer may put the exception's name first.
        return "stopped"
    return "unknown" if call.has_raised else status


def mark_own_repeats(calls: list[ToolCall], turns: Turns) -> None:
    """Links a write to the equal one that its own agent had already made in that turn, and not undone."""
    made: dict[Hashable, ToolCall] = {}
    changes: deque[ToolCall] = deque(maxlen=_LOOK_BACK)
    for call in calls:
        if call.fate != "done" or not call.key or call.name in _ANSWERS:
            continue
        if call.kind != "write":
            changes.extend([call] if call.kind == "change" or _is_removal(call) else ())
        elif not call.repeats:
            first = made.setdefault(name := (call.worker or turns.of(call), call.key), call)
            if first is call:
                continue
            since = _changes_to(first, changes)
            if not any(map(_is_removal, since)):
                # An answer of its own, such as a new id, would show that there are now two.
                call.original, call.may_be_meant = first, bool(since) and call.result == first.result
            if not call.repeats:
                made[name] = call


def _is_removal(call: ToolCall) -> bool:
    return bool(_UNDOES.search((call.key or b"")[:200]))


def _changes_to(write: ToolCall, changes: Iterable[ToolCall]) -> list[ToolCall]:
    """The later changes that name a value of the write, or of its result."""
    later = [call for call in changes if call.position >= write.position]
    values = [value.encode() for _, value in leaves([write.args, write.result]) if len(value) > 2]
    return [call for call in later if any(value in (call.key or b"") for value in values)]


def call_key(call: ToolCall) -> bytes | None:
    """Equal for two calls of one tool with the same arguments. None where the trace hides them."""
    args = call.args
    if args is None or is_masked(args):
        return None
    if isinstance(args, dict) and not _CREDENTIALS.isdisjoint(args):
        args = {name: value for name, value in args.items() if name not in _CREDENTIALS}
    try:
        return msgspec.json.encode([call.name, canonical(args)])
    except (RecursionError, ValueError):  # They are nested too deeply to compare.
        return None
