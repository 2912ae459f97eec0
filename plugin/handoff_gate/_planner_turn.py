"""The gate's hook on the model: it shapes the planner's next turn, or ends the run in its place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langgraph.config import get_config
from langgraph.types import Command

from handoff_gate._attempt import event_for, last_request, reply
from handoff_gate._events import Listener, emit
from handoff_gate._guard import ModelHandler, ModelOutput, without
from handoff_gate._handoffs import settle_handoffs
from handoff_gate._jobs import Jobs
from handoff_gate._launch import Launcher
from handoff_gate._mode import Mode
from handoff_gate._outputs import as_json
from handoff_gate._record import KEY, Entry, Record, attempt_key
from handoff_gate._results import judge
from handoff_gate._runs import History, agent_run, opening
from handoff_gate._state import LIVE, as_update


async def planner_turn(
    launcher: Launcher,
    listeners: Sequence[Listener],
    request: ModelRequest[Any],
    handler: ModelHandler,
    mode: Mode,
) -> ModelOutput:
    state: Any = request.state
    if _is_idle(launcher.jobs, state):
        return await handler(_with_follow_ups(launcher.jobs, request))
    jobs, messages, record = launcher.jobs, state["messages"], agent_run(state)
    record.gated = sorted({*record.gated, *jobs.tools})
    record.writes.update(launcher.memory.writes(record.id))
    settle_handoffs(record, jobs.tools, messages, launcher.accept)
    twins = _catch_up(jobs, record, messages)
    answers: list[Any] = [answer for _, _, answer in twins]

    if (ending := jobs.ending(record)) is not None:
        name = next((m.name for m in reversed(messages) if isinstance(m, AIMessage)), None)
        response = ModelResponse([AIMessage(ending, name=name)])
    else:
        if answers:
            request = request.override(messages=[*request.messages, *answers])
        response = await handler(_offering(jobs, record, request))
    launcher.memory.forget(record)

    for call, entry, _ in twins:
        await emit(event_for(call, entry), listeners, get_config(), mode)
    if answers:
        response = replace(response, result=[*answers, *response.result])
    if state[KEY] == {**record.dump(), LIVE: True}:
        return response
    return ExtendedModelResponse(response, Command(update=as_update(record)))


def _is_idle(jobs: Jobs, state: Any) -> bool:
    """Whether nothing has been spawned in this run. Most model calls leave by this door, at little cost."""
    stored = state[KEY]
    if not stored[LIVE] or stored["attempts"]:
        return False
    asked = next((message for message in reversed(state["messages"]) if isinstance(message, AIMessage)), None)
    return not (asked and any(call["name"] in jobs.tools for call in asked.tool_calls))


def _catch_up(jobs: Jobs, record: Record, messages: History) -> list[tuple[ToolCall, Entry, BaseMessage]]:
    """Records the calls that other middleware answered, and answers the twins that this left open.

    That happens when a human declines a call, or when a worker's exception is made into a message.
    """
    asked, unanswered = last_request(messages)
    later = messages[len(asked) :]
    answers = {message.tool_call_id: message for message in later if isinstance(message, ToolMessage)}
    if not answers or opening(later) is not None:
        return []
    step, calls = asked[-1].id or "", getattr(asked[-1], "tool_calls", [])
    missed = [call for call in calls if attempt_key(step, call["id"]) not in record.attempts]
    twins: list[tuple[ToolCall, Entry, BaseMessage]] = []
    for each in sorted(jobs.assign(record, missed), key=lambda each: each.call in unanswered):
        call = each.call
        entry = Entry(tool=call["name"], step=step, job=each.job, follow_up=each.follow_up, reason="failed")
        if answer := answers.get(call["id"] or ""):
            entry = replace(
                entry, reason=judge(answer, call), goal=as_json(call["args"]), content=answer.content
            )
        else:
            entry, content = jobs.twin(record, entry, call)
            twins.append((call, entry, reply(call, entry.reason, content)))
        record.attempts[attempt_key(step, call["id"])] = entry
    return twins


def _offering(jobs: Jobs, record: Record, request: ModelRequest[Any]) -> ModelRequest[Any]:
    if jobs.after_success == "withdraw" and jobs.all_done(record):
        return request.override(tools=without(request.tools, jobs.tools))
    return _with_follow_ups(jobs, request)


def _with_follow_ups(jobs: Jobs, request: ModelRequest[Any]) -> ModelRequest[Any]:
    return (
        request.override(tools=[jobs.offered(tool) for tool in request.tools]) if jobs.follow_ups else request
    )
