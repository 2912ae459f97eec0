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
from handoff_gate._outputs import Output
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
            attempt.started = True
            return _as_commands(await work(payload))

        return await attempt.run(admit(attempt, proceed, attempt.call))

    def invoke(payload: Any, config: RunnableConfig) -> Output:
        work = as_async(lambda given: runnable.invoke(given, config))
        return run_sync(guarded(payload, config, Mode.SYNC, work))

    async def ainvoke(payload: Any, config: RunnableConfig) -> Output:
        return await guarded(payload, config, Mode.ASYNC, lambda given: runnable.ainvoke(given, config))

    return RunnableLambda(invoke, ainvoke, name=name)


def _open(payload: Any, name: str, config: RunnableConfig, mode: Mode) -> Attempt:
    info = execution()
    sends, own = sends_of_step(config)
    if own is None:
        calls = {0: _as_call(payload, name, info.task_id)}
    else:
        calls = {
            place: _as_call(send.arg, name, f"{info.checkpoint_id}:{place}", is_sent=True)
            for place, send in enumerate(sends)
            if send.node == sends[own].node
        }
    return Attempt(
        host="node",
        mode=mode,
        config=config,
        state=None,  # a payload's copy of the record may be stale, so it is read from the graph
        messages=history({"messages": read_state(config, "messages")}),
        step=info.checkpoint_id,
        call=calls[own or 0],
        calls=list(calls.values()),
    )


def _as_call(payload: Any, name: str, identity: str, *, is_sent: bool = False) -> ToolCall:
    """The attempt as `job=` and the events see it. A tool call that stands behind it lends its id."""
    fields = _fields(payload)
    asked = fields if fields.get("type") == "tool_call" else fields.get("tool_call")
    messages = history(fields)
    if not is_sent and messages and isinstance(messages[-1], AIMessage) and len(messages[-1].tool_calls) == 1:
        asked = messages[-1].tool_calls[0]
    if isinstance(asked, Mapping) and asked.get("id"):
        return ToolCall(name=name, args=asked.get("args", {}), id=asked["id"])
    args = {key: value for key, value in fields.items() if key not in ("messages", "remaining_steps", KEY)}
    if messages and not args:
        args = {"request": str(messages[-1].text)}
    return ToolCall(name=name, args=args, id=args.pop("tool_call_id", None) or f"{NODE_CALL}{identity}")


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else {"input": value}


def _as_commands(returned: Any) -> Output:
    if isinstance(returned, list | tuple):
        return [_as_commands(part) for part in returned]
    return returned if isinstance(returned, Command) else Command(update=returned)
