"""What each tool call does to the world and what came of it."""

import msgspec

from handoff_gate_evals.analysis import messages
from handoff_gate_evals.analysis.endings import write_status
from handoff_gate_evals.analysis.parts import Fate, Spawn, ToolCall, ToolRoles, is_masked
from handoff_gate_evals.analysis.tree import is_handoff_span, is_pause
from handoff_gate_evals.traces.json_text import as_text
from handoff_gate_rules.tools import kind_of_tool
from handoff_gate_rules.values import canonical

STOPPED = "Not sent:"
"""How the gate's answer to a write that it has stopped begins."""
_CREDENTIALS = frozenset({"access_token", "auth_token", "session_token", "csrf_token", "authorization"})
"""An agent may log in again, so these can differ between two runs of one write."""
_HINTS = {"read_only": "readOnlyHint", "readOnlyHint": "readOnlyHint", "idempotentHint": "idempotentHint"}


def mark_actions(calls: list[ToolCall], spawns: list[Spawn], tools: ToolRoles) -> None:
    """Sets each call's `kind`, `fate` and `key`."""
    launches = {spawn.call for spawn in spawns}
    are_tools_traced = any(call.span for call in calls if call not in launches)
    for call in calls:
        if call in launches or _hands_off(call):
            call.kind = "delegation"
            continue
        call.kind = kind_of_tool(call.name, _hints(call), reads=tools.reads, writes=tools.writes)
        has_run = not is_pause(call.span) if call.span else not are_tools_traced and call.result is not None
        if has_run:
            call.fate, call.key = ("done", None) if call.kind == "read" else (_fate(call), call_key(call))


def can_compare_writes(calls: list[ToolCall]) -> bool:
    """False when the trace hides the arguments of two writes of one tool, which may then be equal."""
    hidden = [call.name for call in calls if call.kind == "write" and call.fate != "unsent" and not call.key]
    return len(hidden) == len(set(hidden))


def _hints(call: ToolCall) -> dict[str, bool] | None:
    if not call.span or _HINTS.keys().isdisjoint(metadata := call.span.observation.metadata):
        return None
    return {hint: True for key, hint in _HINTS.items() if metadata.get(key) in (True, "true", "True")}


def _hands_off(call: ToolCall) -> bool:
    return is_handoff_span(call.node.observation) or messages.hands_off(call.name, call.result)


def _fate(call: ToolCall) -> Fate:
    if (status := write_status(call.result, is_error=call.is_error)) == "done":
        return status
    if STOPPED in as_text(call.result)[:80]:  # A tracer may put the exception's name first.
        return "stopped"
    return "unknown" if call.has_raised else status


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
