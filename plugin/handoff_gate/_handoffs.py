"""Handoffs, as in a supervisor or a swarm: the tool only routes, and the worker runs after it."""

from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langchain_core.tools import BaseTool
from langgraph.types import Command, Send

from handoff_gate._outputs import targets
from handoff_gate._record import Entry, Record
from handoff_gate._results import Accept, json_object, judge
from handoff_gate._runs import History
from handoff_gate._used_tools import tools_answered

# Both langgraph-supervisor and langgraph-swarm use these.
_DESTINATION = "__handoff_destination"
_HANDS_BACK = "__is_handoff_back"
_TOOL_PREFIX = "transfer_"


def is_handoff_tool(tool: object) -> bool:
    return isinstance(tool, BaseTool) and _DESTINATION in (tool.metadata or {})


def bookmark(command: Command[Any], messages: History) -> dict[str, str | None]:
    """Where to look for the result. The planner's own message, the last one, may not reach the parent."""
    names = [target.node if isinstance(target, Send) else target for target in targets(command)]
    return {
        "agent": names[0] if names else None,
        "planner": messages[-1].name if messages else None,
        "step": messages[-1].id if messages else None,
        "after": messages[-2].id if len(messages) > 1 else None,
    }


def settle_handoffs(record: Record, tools: Collection[str], messages: History, accept: Accept | None) -> None:
    """Replaces "successfully transferred" with what the worker then said, now that the planner is back."""
    for key, entry in record.attempts.items():
        if entry.reason != "handed_off" or entry.tool not in tools:
            continue
        work = _work_after(entry, messages)
        said = [m for m in work if m.text.strip() and not (m.name or "").startswith(_TOOL_PREFIX)]
        by_agent = [m for m in said if entry.handoff and m.name == entry.handoff["agent"]]
        if work:
            answer = (by_agent or said or [AIMessage(entry.content)])[-1]
            call = ToolCall(name=entry.tool, args=json_object(entry.goal) or {}, id=key.partition("/")[2])
            used = dict.fromkeys(name for name in tools_answered(work) if not name.startswith(_TOOL_PREFIX))
            reason = judge(answer, call, accept, tuple(used))
            record.attempts[key] = replace(entry, reason=reason, content=answer.content, handoff=None)


def _work_after(entry: Entry, messages: History) -> list[BaseMessage]:
    mark = entry.handoff or {}
    places = {message.id: place for place, message in enumerate(messages) if message.id}
    start = places.get(mark["step"] or "", places.get(mark["after"] or ""))
    if start is None:  # trimmed away: only a message under the worker's name can be trusted
        later = [message for message in messages if message.name == mark["agent"]]
    else:
        later = list(messages[start + 1 :])

    def is_planners(message: BaseMessage) -> bool:
        return isinstance(message, AIMessage) and bool(message.name) and message.name == mark["planner"]

    while later and is_planners(later[0]):  # its call, rewritten under a new id
        del later[0]
    work = takewhile(lambda message: not is_planners(message), later)
    return [message for message in work if _HANDS_BACK not in message.response_metadata]
