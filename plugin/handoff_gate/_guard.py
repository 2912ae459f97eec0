"""What the five middlewares share: their hooks, sync and async, and the check on their tool names."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
    TracePolicy,
    omit_payload,
)
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime

from handoff_gate._attempt import Attempt, Host, Proceed, last_request
from handoff_gate._errors import GateError, require_functions
from handoff_gate._events import Listener
from handoff_gate._mode import Mode, as_async, run_sync
from handoff_gate._outputs import Output, handoff_in, with_answer
from handoff_gate._record import KEY
from handoff_gate._runs import agent_run, begin_run, execution, history, stamped
from handoff_gate._state import GuardedAgentState, as_update
from handoff_gate._tool_node import GuardedToolNode

ToolHandler = Callable[[ToolCallRequest], Awaitable[Output]]
ModelHandler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
ModelOutput = ModelResponse[Any] | ExtendedModelResponse[Any]

_attempt: ContextVar[Attempt | None] = ContextVar("handoff_gate_attempt", default=None)


class Guard(AgentMiddleware[Any, Any]):
    """A middleware that watches over named tools."""

    trace_policy = TracePolicy(process_inputs=omit_payload)
    _is_gate = False

    def __init__(self, *tools: str) -> None:
        if not tools or not all(isinstance(name, str) and name for name in tools):
            kind = type(self).__name__
            raise GateError(f'{kind} takes one or more tool names, as in {kind}("a", "b"), not {tools!r}.')
        self._names = tuple(dict.fromkeys(tools))  # `tools` is taken: it holds tools that a middleware adds
        self._checked = False

    @property
    def name(self) -> str:
        label = ",".join(self._names).replace(":", "_").replace("|", "_")  # not allowed in a node's name
        return f"{type(self).__name__}[{label}]"

    def tool_node(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        *,
        middleware: Sequence["Guard"] = (),
        **options: Any,
    ) -> ToolNode:
        """A `ToolNode` under this guard, for a `StateGraph` or langgraph-supervisor.

        Args:
            tools: All the node's tools, guarded or not.
            middleware: More of this package's middlewares, in any order.
            options: `name`, `tags` and `handle_tool_errors`, as for `ToolNode`.
        """
        if strangers := [each for each in middleware if not isinstance(each, Guard)]:
            raise GateError(f"tool_node takes only handoff_gate's own middleware, not {strangers[0]!r}.")
        if unknown := options.keys() - {"name", "tags", "handle_tool_errors"}:
            raise GateError(f"tool_node takes name, tags and handle_tool_errors, not {min(unknown)}.")
        guards = sorted([self, *middleware], key=lambda guard: not guard._is_gate)
        return GuardedToolNode(tools, guards, **options)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._on_tool_call(request, as_async(handler), Mode.SYNC, "agent"))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Any:
        return await self._on_tool_call(request, handler, Mode.ASYNC, "agent")

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelOutput:
        self._check_once(request)
        return run_sync(self._on_model_call(request, as_async(handler), Mode.SYNC))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        self._check_once(request)
        return await self._on_model_call(request, handler, Mode.ASYNC)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: Host
    ) -> Output:
        raise NotImplementedError

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        return await handler(request)

    def _check(self, host: Host, tools: Sequence[object]) -> None:
        """Raises if this guard cannot do its job in that host, with those tools."""
        known = [tool_name(tool) for tool in tools]
        for name in self._names:
            if name not in known:
                nearest = ", ".join(get_close_matches(name, known, n=3, cutoff=0)) or "none"
                order = " List it after middleware that adds the tool, and before any that hides it."
                raise GateError(
                    f"{type(self).__name__} names the tool {name!r}, and there is none (nearest: {nearest})."
                    + order * (host == "agent")
                )

    def _check_once(self, request: ModelRequest[Any]) -> None:
        """A middleware first sees the agent's tools here, before any model call has been paid for."""
        if not self._checked:
            self._check("agent", request.tools)
            self._checked = True


class SpawnGuard(Guard):
    """A guard on tools that launch workers. The outermost opens the attempt, and the others join it."""

    def __init__(self, *tools: str, on_event: Listener | None) -> None:
        super().__init__(*tools)
        require_functions(on_event=on_event)
        self._listeners = [] if on_event is None else [on_event]

    async def _admit(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
        """Answers the call, or lets it `proceed`."""
        raise NotImplementedError

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: Host
    ) -> Output:
        call = request.tool_call
        if call["name"] not in self._names:
            return await handler(request)
        outer = _attempt.get()
        joins = outer is not None and outer.config is request.runtime.config
        attempt = outer if outer and joins else _open(request, mode, host)
        attempt.listeners += [each for each in self._listeners if each not in attempt.listeners]

        async def proceed(admitted: ToolCall) -> Output:
            return await attempt.start(handler(request.override(tool_call=admitted)))

        gives_way = not (self._is_gate or attempt.gate) and call["name"] in _gated(request.state, host)
        token = _attempt.set(attempt)
        try:
            if gives_way:
                attempt.deferred.append(self._admit)
            guarded = proceed(call) if gives_way else self._admit(attempt, proceed, call)
            return await (guarded if joins else attempt.run(guarded))
        finally:
            _attempt.reset(token)


class RecordingGuard(SpawnGuard):
    """A spawn guard that keeps the run's record in the graph's state."""

    state_schema = GuardedAgentState

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any]:
        record = begin_run(state)
        if self._is_gate:
            record.gated = sorted({*record.gated, *self._names})
        return as_update(record)

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any]:
        return self.before_agent(state, runtime)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: Host
    ) -> Output:
        if request.tool_call["name"] in self._names:
            return await super()._on_tool_call(request, handler, mode, host)
        output = await handler(request)
        if type(output) is ToolMessage or host != "agent" or not handoff_in(output):
            return output
        # Any handoff leaves the agent and its state behind, so the record goes along in the history.
        record = agent_run(request.state)
        return with_answer(
            output, request.tool_call, lambda m: m if KEY in m.response_metadata else stamped(m, record)
        )


def tool_name(tool: object) -> str:
    if isinstance(tool, dict):
        return str(tool.get("name") or tool.get("function", {}).get("name") or tool.get("type"))
    return str(getattr(tool, "name", tool))


def without(tools: Sequence[Any], names: Collection[str]) -> list[Any]:
    return [tool for tool in tools if tool_name(tool) not in names]


def _open(request: ToolCallRequest, mode: Mode, host: Host) -> Attempt:
    messages, calls = last_request(history(request.state), request.tool_call)
    asked = messages[-1] if messages else None
    is_asked = any(call["id"] == request.tool_call["id"] for call in getattr(asked, "tool_calls", ()))
    return Attempt(
        host=host,
        mode=mode,
        config=request.runtime.config,
        state=request.state,
        messages=messages,
        step=(asked.id if asked and is_asked else None) or execution().checkpoint_id,
        call=request.tool_call,
        calls=calls,
        runs_in_thread=_runs_in_thread(request.tool),
    )


def _gated(state: Any, host: Host) -> Collection[str]:
    """The tools whose gate may be further in. `tool_node` puts its gates first."""
    return tuple(state.get(KEY, {}).get("gated", ())) if host == "agent" else ()


def _runs_in_thread(tool: BaseTool | None) -> bool:
    if tool is None:
        return False
    return tool.coroutine is None if hasattr(tool, "coroutine") else type(tool)._arun is BaseTool._arun
