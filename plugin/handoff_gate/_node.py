"""The host for a worker that is a node or a subgraph, also under `Send`."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from inspect import iscoroutinefunction
from typing import Any

from langchain_core.messages import AIMessage, ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.types import Command

from handoff_gate._attempt import NODE_CALL, Attempt, Stage
from handoff_gate._events import Listener
from handoff_gate._langgraph import as_runnable, read_state, sends_of_step
from handoff_gate._mode import Mode, as_async, run_sync
from handoff_gate._outputs import (
    Output,
    answer_in,
    as_json,
    fields_of,
    messages_in,
    parts,
    with_messages,
    with_update,
)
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

        withheld = {call["id"] for call in attempt.calls[1:] if attempt.is_only_task} - {attempt.call["id"]}

        async def proceed(_: ToolCall) -> Output:
            given = _without_calls(payload, withheld) if withheld else payload
            return _as_commands(await attempt.start(work(given)))

        output = await attempt.run(admit(attempt, proceed, attempt.call))
        if not attempt.started:
            return _answering_all(output, attempt, payload)
        return _rejoining(output, history(payload)[-1].id, withheld) if withheld else output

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
        lent = Counter(call["id"] for call in calls.values())
        for place, call in calls.items():
            if lent[call["id"]] > 1:  # one tool call fanned out, and no one of these answers it
                call["id"] = f"{NODE_CALL}{info.checkpoint_id}:{place}"
    elif asked := _routed_calls(payload):
        tool = name if any(call["name"] == name for call in asked) else asked[0]["name"]
        calls = dict(
            enumerate(ToolCall(name=name, args=c["args"], id=c["id"]) for c in asked if c["name"] == tool)
        )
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
        is_only_task=own is None,
        goal=goal,
    )


def _as_call(payload: Any, name: str, identity: str) -> ToolCall:
    """The attempt as `job=` and the events see it. A tool call that stands behind it lends its id."""
    if (fields := fields_of(payload)) is None:
        fields = {"input": payload}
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


def _without_calls(state: Any, withheld: set[str | None]) -> Any:
    """`state` as if its last message had not made these calls: a worker would carry out each one."""
    *earlier, asked = history(state)
    calls = [call for call in _routed_calls(state) if call["id"] not in withheld]
    content = asked.content
    if isinstance(content, list):  # some providers' blocks repeat the calls
        content = [
            b for b in content if isinstance(b, str) or b.get("call_id", b.get("id", 0)) not in withheld
        ]
    messages = [*earlier, asked.model_copy(update={"tool_calls": calls, "content": content})]
    if isinstance(state, Mapping):
        return {**state, "messages": messages}
    state = copy(state)
    state.messages = messages
    return state


def _rejoining(output: Output, request: str | None, withheld: set[str | None]) -> Output:
    """The history keeps the whole request, and the gate's answers come straight after it."""

    def reordered(messages: list[Any]) -> list[Any]:
        kept = [message for message in messages if not request or getattr(message, "id", None) != request]
        return sorted(kept, key=lambda message: getattr(message, "tool_call_id", 0) not in withheld)

    return [part if part.graph else with_messages(part, reordered) for part in parts(output)]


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


def _as_commands(returned: Any) -> Output:
    if isinstance(returned, list | tuple):
        return [_as_commands(part) for part in returned]
    return returned if isinstance(returned, Command) else Command(update=returned)
