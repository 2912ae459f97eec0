"""The host for a plain function or coroutine. With no state to write to, it keeps its record in memory."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any
from uuid import uuid4

from langchain.tools import ToolRuntime
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.runtime import Runtime, get_runtime

from handoff_gate._attempt import Attempt, Options, Passage, memory_key
from handoff_gate._errors import GateError, NotStarted
from handoff_gate._events import Listener
from handoff_gate._hosts import graph
from handoff_gate._hosts.history import FOLLOW_UP
from handoff_gate._hosts.outputs import as_json, fields_of
from handoff_gate._hosts.turns import execution, invocation, is_nested, newest_input
from handoff_gate._mode import Mode, run_sync
from handoff_gate._record import Record, digest, step_key, text_of
from handoff_gate._spawn import carry_out, plan_for

REMEMBERED_RUNS = 1024

_run: ContextVar[Record | None] = ContextVar("handoff_gate_run", default=None)


@contextmanager
def explicit_run(name: str | None) -> Iterator[None]:
    token = _run.set(Record(number=1, id=name or uuid4().hex, turn=name, is_named=name is not None))
    try:
        yield
    finally:
        _run.reset(token)


def guarded_function(
    worker: Callable[..., Any],
    name: str,
    options: Options,
    listeners: list[Listener],
    on_block: Callable[[str], Any] | None,
) -> Callable[..., Any]:
    signature = inspect.signature(worker)
    if FOLLOW_UP in signature.parameters:
        raise GateError(f"The gate takes the argument {FOLLOW_UP!r}, which {name} already has. Rename it.")

    async def guarded(
        args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode, run: Callable[[], Awaitable[Any]]
    ) -> Any:
        declared = {FOLLOW_UP: kwargs.pop(FOLLOW_UP)} if FOLLOW_UP in kwargs else {}
        given = _arguments(signature, args, kwargs)
        call = ToolCall(name=name, args={**_goal(given), **declared}, id=uuid4().hex)

        async def work(_: ToolCall) -> ToolMessage:
            value = await run()
            return ToolMessage(_as_text(value), artifact=value, name=name, tool_call_id=call["id"])

        config = ensure_config()
        record, step = await _run_and_step(options, config, mode)
        with options.memory.using(memory_key(record.id)) as memory:
            holds = [entry for entry in memory.unsaved.values() if entry.reason == "may_have_acted"]
            if FOLLOW_UP in call["args"] and any(entry.step == step_key(step) for entry in holds):
                step = uuid4().hex  # The node has asked its planner again, so this is a later message.
            attempt = Attempt(
                options=options,
                passage=Passage(listeners),
                mode=mode,
                config=config,
                record=record._replace(attempts=dict(memory.unsaved)),
                step=step,
                calls=[call],
                place=0,
            )
            plan = plan_for(attempt)
            outcome = await carry_out(attempt, plan, work)
            entry, source = outcome.entry, outcome.source
            memory.unsaved.update({each.key: each for each in (*outcome.learned, entry)})
            await graph.speak_up(attempt, plan, outcome)
            if entry.reason == "recovered":
                memory.results[entry.key] = outcome.recovered.artifact if outcome.recovered else entry.content
            elif attempt.passage.has_started:
                memory.results[entry.key] = outcome.output.artifact
            key = source.key if source and entry.reason == "duplicate" else entry.key
            if key in memory.results and (entry.reason != "rejected" or options.observes):
                value = memory.results[key]
                return value if attempt.passage.has_started else _as_answer_to(given, value)
        if on_block is None:
            raise NotStarted(text_of(outcome.output.content))
        return on_block(text_of(outcome.output.content))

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

        return run_sync(guarded(args, kwargs, Mode.SYNC, run))

    @wraps(worker)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await guarded(args, kwargs, Mode.ASYNC, lambda: worker(*args, **kwargs))

    return acall if inspect.iscoroutinefunction(worker) else call


async def _run_and_step(options: Options, config: RunnableConfig, mode: Mode) -> tuple[Record, str]:
    """In a graph, the calls that one run of a node makes count as one planner message."""
    if record := _run.get():
        return record, uuid4().hex
    if not _is_in_graph():
        raise GateError("Outside a graph, the gate cannot tell where a run begins. Use `with gate.run():`.")
    info, current = execution(), invocation()
    # Planners that work side by side in subgraphs each have a run of their own.
    branch = digest(info.checkpoint_ns.rpartition("|")[0]) if is_nested() else ""
    if options.turn:
        name = str(options.turn(None, config))
        record = Record(number=1, id=f"{info.thread_id}/{name}", turn=name, is_named=True)
        return record, info.task_id
    current.input_id = current.input_id or await newest_input(config, mode) or current.name
    return Record(number=1, id=current.input_id + branch, turn=current.input_id, branch=branch), info.task_id


def _is_in_graph() -> bool:
    with suppress(RuntimeError):
        return getattr(get_runtime(), "execution_info", None) is not None
    return False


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
    return as_json(fields_of(value) or value)
