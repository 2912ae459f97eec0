"""What the five middlewares share: their hooks, sync and async, and the check on their tool names.

Several guards may watch one call. One of them leads: the gate if there is one, and otherwise the outermost.
The others screen the call just before its worker starts, so their order in the list does not matter.
"""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, Protocol

from langchain.agents.middleware import (
    AgentMiddleware,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
    TracePolicy,
    omit_payload,
)
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime

from handoff_gate._attempt import Attempt, Options, Outcome, Passage, Work
from handoff_gate._errors import GateError, require_functions
from handoff_gate._events import Listener
from handoff_gate._hosts.agent import AGENT, leaving_ungated
from handoff_gate._hosts.chain import Chain, chain_of, open_attempt
from handoff_gate._hosts.compat import with_known_signature
from handoff_gate._hosts.handoffs import is_handoff_tool
from handoff_gate._hosts.history import FOLLOW_UP, without_follow_up
from handoff_gate._hosts.offering import tool_name
from handoff_gate._hosts.outputs import Output, handoff_in
from handoff_gate._hosts.planner_turn import ModelHandler, ModelOutput, is_idle, planner_turn
from handoff_gate._hosts.state import GuardedAgentState, as_update
from handoff_gate._hosts.tool_node import GuardedToolNode, ToolHandler, ToolNodeHost
from handoff_gate._hosts.turns import begin_run, execution
from handoff_gate._mode import Mode, as_async, run_sync
from handoff_gate._record import KEY, Record
from handoff_gate._spawn import Plan, carry_out, plan_for


class ToolHost(Protocol):
    """A place where gated tools run: an agent or a `ToolNode`."""

    def gated(self, state: Any) -> Sequence[str]:
        """The tools whose gate may be further in than the calling guard."""

    async def record(self, options: Options, state: Any, config: RunnableConfig, mode: Mode) -> Record | None:
        """The current run, or None if no guard here keeps one."""

    async def save(self, attempt: Attempt, plan: Plan, outcome: Outcome) -> Output:
        """What the tool call is to return, so that its outcome is saved."""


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

        async def guarding(request: ToolCallRequest, handler: ToolHandler, mode: Mode) -> Output:
            for guard in reversed(guards):
                handler = partial(guard._on_tool_call, handler=handler, mode=mode, host=host)
            return await handler(request)

        node.guard(
            guarding, recorded, {n: g._options.asks for g in reversed(guards) for n in g._options.tools}
        )
        return node

    @with_known_signature
    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._on_tool_call(request, as_async(handler), Mode.SYNC, AGENT))

    @with_known_signature
    async def awrap_tool_call(self, request: ToolCallRequest, handler: ToolHandler) -> Any:
        return await self._on_tool_call(request, handler, Mode.ASYNC, AGENT)

    @with_known_signature
    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelOutput:
        self._check_once(request)
        return run_sync(self._on_model_call(request, as_async(handler), Mode.SYNC))

    @with_known_signature
    async def awrap_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        self._check_once(request)
        return await self._on_model_call(request, handler, Mode.ASYNC)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: ToolHost
    ) -> Output:
        raise NotImplementedError

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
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

    def _check_once(self, request: ModelRequest[Any]) -> None:
        """A middleware first sees the agent's tools here, before any model call has been paid for."""
        if not self._is_checked:
            self._check(AGENT, request.tools)
            self._is_checked = True


class SpawnGuard(Guard):
    """A guard on tools that launch workers."""

    def __init__(self, *tools: str, on_event: Listener | None) -> None:
        super().__init__(*tools)
        require_functions(on_event=on_event)
        self._listeners = [] if on_event is None else [on_event]

    async def _screen(self, attempt: Attempt, proceed: Work, call: ToolCall) -> Output:
        """Lets the call `proceed`, or answers it and says why in `attempt.passage`."""
        return await proceed(call)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: ToolHost
    ) -> Output:
        if request.tool_call["name"] not in self._options.tools:
            return await handler(request)

        async def proceed(call: ToolCall) -> Output:
            return await handler(request if call is request.tool_call else request.override(tool_call=call))

        chain = chain_of(request.runtime.config) or Chain(request.runtime.config)
        is_gate, attempt = self._options.rules is not None, chain.attempt()
        if attempt and is_gate and attempt.options.rules:
            raise GateError(
                f"Two gates name the tool {request.tool_call['name']!r}. Name each tool in one gate only."
            )
        if attempt and not is_gate:
            self._listen(attempt.passage)
            return await self._screen(attempt, proceed, request.tool_call)
        if not is_gate and request.tool_call["name"] in host.gated(request.state):
            with Chain(chain.config, [*chain.waiting, self]):
                return await handler(request)
        return await self._lead(request, proceed, mode, host, chain)

    async def _lead(
        self, request: ToolCallRequest, proceed: Work, mode: Mode, host: ToolHost, chain: Chain
    ) -> Output:
        record = await host.record(self._options, request.state, request.runtime.config, mode)
        attempt = open_attempt(
            self._options, record or Record(number=1, id=execution().task_id, turn=None), request, mode
        )
        call = request.tool_call
        has_own_argument = FOLLOW_UP in call["args"] and FOLLOW_UP in getattr(request.tool, "args", ())
        if self._options.rules and not self._options.observes and not has_own_argument:
            call = without_follow_up(call)
        for guard in reversed([*chain.waiting, self]):
            guard._listen(attempt.passage)
            proceed = partial(guard._screen, attempt, proceed)

        async def work(_: ToolCall) -> Output:
            with Chain(chain.config, make_attempt=lambda: attempt):
                return await proceed(call)

        plan = plan_for(attempt)
        outcome = await carry_out(attempt, plan, work)
        return await host.save(attempt, plan, outcome) if record else outcome.output

    def _listen(self, passage: Passage) -> None:
        passage.listeners += [each for each in self._listeners if each not in passage.listeners]


class RecordingGuard(SpawnGuard):
    """A spawn guard that keeps the run's record in the graph's state."""

    state_schema = GuardedAgentState

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return run_sync(self._begin(state, Mode.SYNC))

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await self._begin(state, Mode.ASYNC)

    async def _begin(self, state: Any, mode: Mode) -> dict[str, Any] | None:
        options = self._options
        if options.rules is None and state[KEY].get("is_named"):  # Only the gate knows how turns are named.
            return None
        record = await begin_run(state, get_config(), mode, options.turn)
        return as_update(record._replace(gated=(*record.gated, *options.tools)) if options.rules else record)

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        options = self._options
        gives_way = options.rules is None and set(options.tools) <= set(AGENT.gated(request.state))
        if gives_way or is_idle(options, request.state):
            return await handler(request)
        return await planner_turn(options, self._listeners, request, handler, mode)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: ToolHost
    ) -> Output:
        if request.tool_call["name"] in self._options.tools:
            return await super()._on_tool_call(request, handler, mode, host)
        output = await handler(request)
        if type(output) is ToolMessage or host is not AGENT or not handoff_in(output):
            return output
        return leaving_ungated(output, request.tool_call, request.state, request.runtime.config)
