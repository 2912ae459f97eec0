"""The host for a worker that is a node or a subgraph, also under `Send`."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, is_dataclass
from inspect import iscoroutinefunction
from typing import Any

from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.types import Command
from pydantic import BaseModel

from handoff_gate._attempt import NODE_CALL, Attempt, Stage
from handoff_gate._events import Listener
from handoff_gate._langgraph import as_runnable, read_state, sends_of_step
from handoff_gate._mode import Mode, as_async, run_sync
from handoff_gate._outputs import Output, answer_in, as_json, messages_in, with_update
from handoff_gate._record import KEY
from handoff_gate._runs import execution, history

Worker = Runnable[Any, Any] | Callable[..., Any]


def guarded_node(worker: Worker, name: str, admit: Stage, listeners: list[Listener]) -> Runnable[Any, Any]:
    runnable = as_runnable(worker, name)
    runs_in_thread = not isinstance(worker, Runnable) and not iscoroutinefunction(worker)

    async def guarded(
        payload: Any, config: RunnableConfig, mode: Mode, work: Callable[[Any], Awaitable[Any]]
    ) -> Output:
        attempt = _open(payload, name, config, mode)
        attempt.listeners, attempt.runs_in_thread = listeners, runs_in_thread

        async def proceed(_: ToolCall) -> Output:
            return _as_commands(await attempt.start(work(payload)))

        output = await attempt.run(admit(attempt, proceed, attempt.call))
        return output if attempt.started else _answering_all(output, attempt, payload)

    def invoke(payload: Any, config: RunnableConfig) -> Output:
        work = as_async(lambda given: runnable.invoke(given, config))
        return run_sync(guarded(payload, config, Mode.SYNC, work))

    async def ainvoke(payload: Any, config: RunnableConfig) -> Output:
        return await guarded(payload, config, Mode.ASYNC, lambda given: runnable.ainvoke(given, config))

    return RunnableLambda(invoke, ainvoke, name=name)


def _open(payload: Any, name: str, config: RunnableConfig, mode: Mode) -> Attempt:
    info, messages, goal = execution(), history({"messages": read_state(config, "messages")}), ""
    sends, own = sends_of_step(config)
    if own is not None:
        siblings = {place: send.arg for place, send in enumerate(sends) if send.node == sends[own].node}
        calls = {
            place: _as_call(arg, name, f"{info.checkpoint_id}:{place}") for place, arg in siblings.items()
        }
    elif asked := _routed_calls(payload):
        calls = {0: ToolCall(name=name, args=asked[0]["args"], id=asked[0]["id"])}
    else:  # the input is the whole state, which is not for a model to see
        calls = {0: _as_call(payload, name, info.task_id)}
        goal = as_json({"request": messages[-1].text if messages else name})
    return Attempt(
        host="node",
        mode=mode,
        config=config,
        state=None,  # a payload's copy of the record may be stale, so it is read from the graph
        messages=messages,
        step=info.checkpoint_id,
        call=calls[own or 0],
        calls=list(calls.values()),
        goal=goal,
    )


def _as_call(payload: Any, name: str, identity: str) -> ToolCall:
    """The attempt as `job=` and the events see it. A tool call that stands behind it lends its id."""
    fields = _fields(payload)
    asked = fields if fields.get("type") == "tool_call" else fields.get("tool_call")
    if isinstance(asked, Mapping) and asked.get("id"):
        return ToolCall(name=name, args=asked.get("args", {}), id=asked["id"])
    args = {key: value for key, value in fields.items() if key not in ("messages", "remaining_steps", KEY)}
    identity = args.pop("tool_call_id", None) or f"{NODE_CALL}{identity}"
    if not args and (messages := history(fields)):
        args = {"request": str(messages[-1].text)}
    return ToolCall(name=name, args=args, id=identity)


def _routed_calls(state: Any) -> list[ToolCall]:
    """The tool calls on which an edge led to the worker."""
    messages = history(state)
    return messages[-1].tool_calls if messages and isinstance(messages[-1], AIMessage) else []


def _answering_all(output: Output, attempt: Attempt, payload: Any) -> Output:
    """The worker would have answered every call that led to it, so its stand-in does."""
    asked = _routed_calls(payload)
    if len(asked) < 2 or sends_of_step(attempt.config)[1] is not None:
        return output
    answer = answer_in(output, attempt.call)
    answered = {getattr(message, "tool_call_id", None) for message in messages_in(output)}
    open_ids = [call["id"] for call in asked if call["id"] not in answered]
    copies = [answer.model_copy(update={"tool_call_id": each, "id": None}) for each in open_ids]
    return with_update(output, {}, copies)


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else {"input": value}


def _as_commands(returned: Any) -> Output:
    if isinstance(returned, list | tuple):
        return [_as_commands(part) for part in returned]
    return returned if isinstance(returned, Command) else Command(update=returned)
