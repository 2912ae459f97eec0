"""What the five middlewares share: their hooks, sync and async, and the check on their tool names.

Several guards may watch one call. One of them leads: the gate if there is one, and otherwise the outermost.
The others screen the call just before its worker starts, so their order in the list does not matter.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
    TracePolicy,
    omit_payload,
)
from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime

from handoff_gate._base.errors import GateError, require_functions
from handoff_gate._base.events import Listener
from handoff_gate._base.formats import KEY, Turn
from handoff_gate._base.messages import without_follow_up
from handoff_gate._base.mode import as_async, run_sync
from handoff_gate._base.outputs import Output, handoff_in
from handoff_gate._hosts import agent
from handoff_gate._hosts.agent import AGENT, ModelHandler, ModelOutput
from handoff_gate._hosts.handoffs import is_handoff_tool
from handoff_gate._hosts.offering import tool_name
from handoff_gate._hosts.tool_calls import ToolHandler, ToolHost, open_call, watch_own_call
from handoff_gate._hosts.tool_node import GuardedToolNode, ToolNodeHost
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._pipeline.launching import handle
from handoff_gate._state import GuardedAgentState, as_update
from handoff_gate._turns.finding import current_log
from handoff_gate._turns.invocation import execution, thread_id
from handoff_gate._worker import current_worker, worker_depth
from handoff_gate_rules.attempts import FOLLOW_UP

Proceed = Callable[[ToolCall], Awaitable[Output]]


class Guard(AgentMiddleware[Any, Any]):
    """A middleware that watches over named tools."""

    trace_policy = TracePolicy(process_inputs=omit_payload)

    def __init__(self, *tools: str) -> None:
        if not tools or not all(isinstance(name, str) and name for name in tools):
            kind = type(self).__name__
            raise GateError(f'{kind} takes one or more tool names, as in {kind}("a", "b"), not {tools!r}.')
        self._options = Options(tools=tuple(dict.fromkeys(tools)))
        self._is_checked = False

    @property
    def name(self) -> str:
        """This is also a node's name in checkpoints, where a colon or a bar is not allowed."""
        label = ",".join(self._options.tools).replace(":", "_").replace("|", "_")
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
        guards = sorted([self, *middleware], key=lambda guard: guard._options.rules is None)
        node = GuardedToolNode(tools, **options)
        registered = list(node.real_tools.values())
        recorded = {name for g in guards if isinstance(g, RecordingGuard) for name in g._options.tools}
        host = ToolNodeHost(recorded, is_supervisor=any(map(is_handoff_tool, registered)))
        for guard in guards:
            guard._check(host, registered)

        async def guarding(request: ToolCallRequest, handler: ToolHandler) -> Output:
            for guard in reversed(guards):
                handler = partial(guard._on_tool_call, handler=handler, host=host)
            return await handler(request)

        node.guard(
            guarding, recorded, {name: g._options for g in reversed(guards) for name in g._options.tools}
        )
        return node

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._on_tool_call(request, as_async(handler), AGENT))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Any:
        return await self._on_tool_call(request, handler, AGENT)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelOutput:
        if not self._applies_to(request):
            return handler(request)
        return run_sync(self._on_model_call(request, as_async(handler)))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        if not self._applies_to(request):
            return await handler(request)
        return await self._on_model_call(request, handler)

    async def _on_tool_call(self, request: ToolCallRequest, handler: ToolHandler, host: ToolHost) -> Output:
        raise NotImplementedError

    async def _on_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        return await handler(request)

    def _check(self, host: ToolHost, tools: Sequence[object]) -> None:
        """Raises if this guard cannot do its job in that host, with those tools."""
        known = [tool_name(tool) for tool in tools]
        for name in self._options.tools:
            if name not in known:
                nearest = ", ".join(get_close_matches(name, known, n=3, cutoff=0)) or "none"
                message = (
                    f"{type(self).__name__} names the tool {name!r}, and there is none (nearest: {nearest})."
                )
                if host is AGENT:
                    message += " List it after middleware that adds the tool, and before any that hides it."
                raise GateError(message)

    def _applies_to(self, request: ModelRequest[Any]) -> bool:
        """A middleware first sees the agent's tools here, before any model call has been paid for.

        Some apps give their planner and its workers one list of middleware. In a worker that has none of
        the guard's tools, the guard does nothing.
        """
        if current_worker() and not any(tool_name(tool) in self._options.tools for tool in request.tools):
            return False
        if not self._is_checked:
            self._check(AGENT, request.tools)
            self._is_checked = True
        return True


@dataclass(frozen=True)
class _Passing:
    """What the guards that a tool call has passed leave for those further in."""

    config: RunnableConfig
    waiting: Sequence["SpawnGuard"] = ()
    """The companions that are listed before the gate."""
    call: GatedCall | None = None
    """The call, once a guard leads on it."""
    is_noted: bool = False
    """For a call that launches no worker, whether a gate has noted it."""


_passing: ContextVar[_Passing | None] = ContextVar("handoff_gate_passing", default=None)


@contextmanager
def _passing_on(passing: _Passing) -> Iterator[None]:
    token = _passing.set(passing)
    try:
        yield
    finally:
        _passing.reset(token)


def _passed(config: RunnableConfig) -> _Passing:
    """A call made inside a worker has a config of its own, and so has passed no guard yet."""
    passing = _passing.get()
    return passing if passing and passing.config is config else _Passing(config)


class SpawnGuard(Guard):
    """A guard on tools that launch workers."""

    def __init__(self, *tools: str, on_event: Listener | None) -> None:
        super().__init__(*tools)
        require_functions(on_event=on_event)
        self._options = replace(self._options, listeners=() if on_event is None else (on_event,))

    async def _screen(self, call: GatedCall, proceed: Proceed, tool_call: ToolCall) -> Output:
        """Lets the call `proceed`, or answers it and says why in `call.refusal`."""
        return await proceed(tool_call)

    async def _on_tool_call(self, request: ToolCallRequest, handler: ToolHandler, host: ToolHost) -> Output:
        name, passed = request.tool_call["name"], _passed(request.runtime.config)
        is_gate = self._options.rules is not None
        if name not in self._options.tools:
            return await self._on_other_tool(request, handler, host, passed)

        async def proceed(call: ToolCall) -> Output:
            return await handler(request if call is request.tool_call else request.override(tool_call=call))

        if passed.call and is_gate and passed.call.options.rules:
            raise GateError(f"Two gates name the tool {name!r}. Name each tool in one gate only.")
        if passed.call and not is_gate:
            self._listen(passed.call)
            return await self._screen(passed.call, proceed, request.tool_call)
        if not is_gate and host is AGENT and name in host.gated(request.state):  # The gate is further in.
            with _passing_on(replace(passed, waiting=[*passed.waiting, self])):
                return await handler(request)
        return await self._lead(request, proceed, host, passed)

    async def _lead(
        self, request: ToolCallRequest, proceed: Proceed, host: ToolHost, passed: _Passing
    ) -> Output:
        options, tool_call = self._options, request.tool_call
        kept = await host.log(options, request.state)
        log = kept or TurnLog(Turn(number=0, id=execution().task_id, turn=None), thread_id(), worker_depth())
        call = await open_call(options, log, request, host)
        has_own_argument = FOLLOW_UP in tool_call["args"] and FOLLOW_UP in getattr(request.tool, "args", ())
        if options.rules and not options.observes and not has_own_argument:
            tool_call = without_follow_up(tool_call)
        for guard in reversed([*passed.waiting, self]):
            guard._listen(call)
            proceed = partial(guard._screen, call, proceed)

        async def work() -> Output:
            with _passing_on(_Passing(passed.config, call=call)):
                return await proceed(tool_call)

        outcome = await handle(call, work)
        return await host.deliver(call, outcome, request) if kept else outcome.output

    async def _on_other_tool(
        self, request: ToolCallRequest, handler: ToolHandler, host: ToolHost, passed: _Passing
    ) -> Output:
        return await handler(request)

    def _listen(self, call: GatedCall) -> None:
        call.listeners += [each for each in self._options.listeners if each not in call.listeners]


class RecordingGuard(SpawnGuard):
    """A spawn guard that keeps a log of the turn."""

    state_schema = GuardedAgentState

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return run_sync(self._begin(state))

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await self._begin(state)

    async def _begin(self, state: Any) -> dict[str, Any] | None:
        options = self._options
        if options.rules is None and state[KEY].get("is_named"):  # Only the gate knows how turns are named.
            return None
        log = await current_log(options, state, "agent starts")
        return as_update(log.turn._replace(gated=options.tools if options.rules else ()).record())

    async def _on_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        options = self._options
        if options.rules is None and set(options.tools) <= set(AGENT.gated(request.state)):
            return await handler(request)
        return await agent.around_model(options, request, handler)

    async def _on_other_tool(
        self, request: ToolCallRequest, handler: ToolHandler, host: ToolHost, passed: _Passing
    ) -> Output:
        options, tool_call = self._options, request.tool_call
        if options.rules is None or passed.is_noted or tool_call["name"] in host.gated(request.state):
            output = await handler(request)
        else:
            with _passing_on(replace(passed, is_noted=True)):
                output = await watch_own_call(options, request, handler, host)
        if host is AGENT and handoff_in(output) and (log := await host.log(options, request.state)):
            return agent.stamp_handoff(log, output, tool_call)
        return output
