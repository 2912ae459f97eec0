"""The host for a plain function or coroutine, which has no state and no history to read."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial, wraps
from typing import Any
from uuid import uuid4

from langchain.tools import ToolRuntime
from langchain_core.messages import ToolCall, ToolMessage
from langgraph.runtime import Runtime

from handoff_gate._base.errors import GateError, NotStarted
from handoff_gate._base.formats import text_of
from handoff_gate._base.messages import messages_of
from handoff_gate._base.mode import run_sync
from handoff_gate._base.outputs import fields_of
from handoff_gate._hosts import graph
from handoff_gate._hosts.numbering import keep_numbers, skip_numbers
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.answers import Outcome
from handoff_gate._pipeline.calls import GatedCall, Step
from handoff_gate._pipeline.launching import handle
from handoff_gate._turns.functions import current_calls, log_of_function
from handoff_gate_rules.attempts import FOLLOW_UP, Attempt
from handoff_gate_rules.values import as_json

_logs_with_objects: deque[TurnLog] = deque(maxlen=128)
"""A checkpointer cannot store every object, so the newest such logs stay in memory for a resume."""


def guarded_function(
    worker: Callable[..., Any], name: str, options: Options, on_block: Callable[[str], Any] | None
) -> Callable[..., Any]:
    signature = inspect.signature(worker)
    if FOLLOW_UP in signature.parameters:
        raise GateError(f"The gate takes the argument {FOLLOW_UP!r}, which {name} already has. Rename it.")

    async def guarded(
        args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Awaitable[Any]]
    ) -> Any:
        declared = {FOLLOW_UP: kwargs.pop(FOLLOW_UP)} if FOLLOW_UP in kwargs else {}
        given = _arguments(signature, args, kwargs)
        tool_call = ToolCall(name=name, args={**_goal(given), **declared}, id=uuid4().hex)

        async def work() -> ToolMessage:
            value = await run()
            return ToolMessage(_as_text(value), artifact=value, name=name, tool_call_id=tool_call["id"])

        log, calls = await log_of_function(options), current_calls()
        with log.lock:
            message = calls.message_of(Attempt.of_call("", name, tool_call["args"]), log)
            step = Step(options, log, message, [tool_call])
            call = GatedCall(options=options, log=log, step=step, place=0, host="function")
            call.asked.follows_other_work = calls.follows_other_work(call.asked)
            keep_numbers(call.asked, log.history.tries_of(call.asked))
            log.arguments += [given] * (" at 0x" in call.asked.goal)
        call.on_success = partial(_note_value, log)
        outcome = await handle(call, work)
        with log.lock:
            calls.note_end(message, call.asked, ran := outcome.source or outcome.attempt)
            if not call.has_started:
                skip_numbers(call.asked, log.history.tries_of(call.asked))
        if not (ran.succeeded and ran.step == call.asked.step):  # Otherwise the node is only running again.
            await graph.warn_or_raise_if_stuck(call, outcome)
        try:
            value = _value_of(call, outcome)
        except NotStarted as block:
            if on_block is None:
                raise
            return on_block(str(block))
        return value if call.has_started else _as_answer_to(given, value)

    @wraps(worker)
    def call(*args: Any, **kwargs: Any) -> Any:
        async def run() -> Any:
            value = worker(*args, **kwargs)
            if inspect.iscoroutine(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
                raise GateError(
                    f"{name!r} returned a {type(value).__name__}, so its work would run outside the gate. "
                    "Gate a function that returns its result, with `async def` if it awaits."
                )
            return value

        return run_sync(guarded(args, kwargs, run))

    @wraps(worker)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await guarded(args, kwargs, lambda: worker(*args, **kwargs))

    return acall if inspect.iscoroutinefunction(worker) else call


def _note_value(log: TurnLog, attempt: Attempt, output: ToolMessage) -> None:
    if not isinstance(output.artifact, str):
        attempt.notes["is_object"] = True
    if ("is_object" in attempt.notes or log.arguments) and log.journal and log not in _logs_with_objects:
        _logs_with_objects.append(log)


def _value_of(call: GatedCall, outcome: Outcome) -> Any:
    """What the function is to return. If the planner must be told more than that, it raises `NotStarted`."""
    ran, text = outcome.source or outcome.attempt, text_of(outcome.output.content)
    if not (ran.launched or ran.succeeded) or (ran.output is None and "is_object" in ran.notes):
        raise NotStarted(text)
    value = ran.output.artifact if ran.output else ran.content
    if call.options.observes or not (ran.is_lost or ran.reason == "rejected"):
        return value
    if isinstance(value, str) and ran.reason != "rejected":  # The text says which writes were stopped.
        return text
    raise NotStarted(text)


def _arguments(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        is_spread = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        given |= value if is_spread else {name: value}
    return given


def _goal(given: Mapping[str, Any]) -> dict[str, Any]:
    """A whole tool call counts by its tool and its arguments, since its id is new each time."""
    goal: dict[str, Any] = {}
    for name, value in given.items():
        if _is_tool_call(value):
            goal |= {name: value["name"], **value["args"]}
        elif not _is_plumbing(name, value):
            goal[name] = value
    return goal


def _is_tool_call(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("type") == "tool_call"


def _as_answer_to(given: Mapping[str, Any], value: Any) -> Any:
    """A stored `ToolMessage` must answer the new call, or the first would be answered twice."""
    ids = [call["id"] for call in given.values() if _is_tool_call(call)]
    call_id = ids[0] if ids else given.get("tool_call_id")
    if call_id and isinstance(value, ToolMessage):
        return value.model_copy(update={"tool_call_id": call_id, "id": None})
    return value


def _is_plumbing(name: str, value: object) -> bool:
    """A graph's state, config and runtime are no part of a goal. An app's own `state="Ohio"` is."""
    if name == "config":
        return isinstance(value, Mapping) and not {"configurable", "callbacks"}.isdisjoint(value)
    if name == "runtime":
        return isinstance(value, Runtime | ToolRuntime)
    if name == "state":
        return fields_of(value) is not None
    return name in ("self", "cls", "tool_call_id")


def _as_text(value: object) -> str:
    """`None` and other empty values that are not text stay successes."""
    if isinstance(value, str):
        return value
    fields = fields_of(value) or {}
    if (messages := messages_of(fields)) and messages is fields["messages"]:
        # It is an agent's state, whose tool calls are not for the planner.
        return as_json({**fields, "messages": messages[-1].text})
    return as_json(fields or value)
