"""What an agent and a `ToolNode` share: reading a tool call, and the planner's message that it came in."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, Protocol

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolCall

from handoff_gate._base.compat import runs_in_thread
from handoff_gate._base.events import emit
from handoff_gate._base.formats import attempt_key
from handoff_gate._base.messages import Messages, last_request, messages_of
from handoff_gate._base.outputs import Output
from handoff_gate._hosts.handoffs import has_news_since, is_handoff_tool, settle_handoffs
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.answers import Outcome
from handoff_gate._pipeline.calls import GatedCall, Host, Step, event_of
from handoff_gate._pipeline.own_calls import handle_own_call
from handoff_gate._state import records_in
from handoff_gate._turns.invocation import execution
from handoff_gate._worker import current_worker
from handoff_gate_rules.attempts import Attempt

ToolHandler = Callable[[ToolCallRequest], Awaitable[Output]]


class ToolHost(Protocol):
    """A place where gated tools run."""

    @property
    def name(self) -> Host: ...

    def gated(self, state: Any) -> Collection[str]:
        """The tools that launch workers, under any of the guards here."""

    async def log(self, options: Options, state: Any) -> TurnLog | None:
        """The log of the current turn, or None if no guard here keeps one."""

    async def deliver(self, call: GatedCall, outcome: Outcome, request: ToolCallRequest) -> Output:
        """What the tool call is to return."""

    def deliver_own(self, log: TurnLog, attempt: Attempt, output: Output, call: ToolCall) -> Output:
        """The same for a call that launches no worker."""


async def open_call(options: Options, log: TurnLog, request: ToolCallRequest, host: ToolHost) -> GatedCall:
    tool_call, messages = request.tool_call, messages_of(request.state)
    newest = messages[-1] if messages else None
    if (step := log.step(options, newest)) is None:
        if host.name != "agent" and log.turn.number:  # An agent has done this before its model call.
            await log.adopt(records_in(request.state, ()), messages)
        await settle_handoffs(log, options, messages)
        log.note_request(messages)
    with log.lock:
        step = log.step(options, newest)
        if step is None or (place := step.place_of(tool_call)) is None:
            step, place = _read_step(options, log, messages, tool_call)
            log.steps[options] = newest, step
    return GatedCall(
        options=options,
        log=log,
        step=step,
        place=place,
        runs_in_thread=runs_in_thread(request.tool),
        host=host.name,
    )


def _read_step(options: Options, log: TurnLog, messages: Messages, call: ToolCall) -> tuple[Step, int]:
    """The planner's message that holds the call, and the call's place in it."""
    messages, calls = last_request(messages, call)
    if not any(each["id"] == call["id"] and each["name"] in options.tools for each in calls):
        calls = [call if each["id"] == call["id"] else each for each in calls]  # Middleware has renamed it.
    has_news = partial(has_news_since, messages=messages)
    step = Step(options, log, _name_of_step(messages, call), calls, messages, has_news=has_news)
    return step, step.place_of(call) or 0


def _name_of_step(messages: Messages, call: ToolCall) -> str:
    asked = getattr(messages[-1], "tool_calls", ()) if messages else ()
    return (any(each["id"] == call["id"] for each in asked) and messages[-1].id) or execution().checkpoint_id


async def watch_own_call(
    options: Options, request: ToolCallRequest, handler: ToolHandler, host: ToolHost
) -> Output:
    """Runs one of the planner's other tools under the gate's eye."""
    tool_call = request.tool_call
    kind = options.kind_of(tool_call["name"], getattr(request.tool, "metadata", None))
    if kind == "read" or request.tool is None or is_handoff_tool(request.tool):
        return await handler(request)
    log = await host.log(options, request.state)
    # Before the first job there is no result to make stale. Inside a worker, that worker's gate sees writes.
    if log is None or not (log.history.attempts or (kind == "write" and not current_worker())):
        return await handler(request)
    messages, _ = last_request(messages_of(request.state), tool_call)
    key = attempt_key(_name_of_step(messages, tool_call), tool_call["id"])
    attempt, output = await handle_own_call(log, options, key, tool_call, kind, partial(handler, request))
    if attempt.stopped:
        await emit(event_of(log, options, attempt, "repeated_write", tool_call["id"]), options.listeners)
    return host.deliver_own(log, attempt, output, tool_call)
