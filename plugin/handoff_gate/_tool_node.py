"""The host for a `StateGraph` with a `ToolNode`, and for langgraph-supervisor."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.func import task
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallWithContext
from langgraph.types import Command

from handoff_gate._attempt import Host, last_request
from handoff_gate._handoffs import is_handoff_tool
from handoff_gate._mode import Mode, as_async, run_sync
from handoff_gate._outputs import Output, parts
from handoff_gate._runs import history
from handoff_gate._state import GuardedAgentState, read_record

if TYPE_CHECKING:
    from handoff_gate._guard import Guard, ToolHandler


class _Unhandled(GraphBubbleUp):
    """Carries an error past `ToolNode`, which would answer one call with it and leave its twins open."""


class GuardedToolNode(ToolNode):
    """A `ToolNode` runs all of a message's calls in one task, and a pause in any runs them all again.

    So here each gated call among several is a LangGraph task of its own, whose result is checkpointed.
    """

    def __init__(
        self, tools: Sequence[BaseTool | Callable[..., Any]], guards: Sequence["Guard"], **options: Any
    ) -> None:
        super().__init__(tools, wrap_tool_call=self._wrap, awrap_tool_call=self._awrap, **options)
        registered = list(self.tools_by_name.values())
        self._host: Host = "supervisor" if any(map(is_handoff_tool, registered)) else "tool_node"
        for guard in guards:
            guard._check(self._host, registered)
        self._guards = guards
        self._recorded = {name for g in guards if g.state_schema is GuardedAgentState for name in g._names}

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        run = super().invoke

        def spawn(call: ToolCall) -> Any:
            with _unwrapping():
                return run(_alone(call, input), get_config())

        spawns, others = self._split(input, config)
        with _unwrapping():
            if not spawns:
                return run(input, config, **kwargs)
            futures = [_as_task(spawn, call) for call in spawns]
            try:
                rest = [run(others, config, **kwargs)] if others else []
            finally:
                wait(futures)
            return _joined([*(future.result() for future in futures), *rest])

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        run = super().ainvoke

        async def spawn(call: ToolCall) -> Any:
            with _unwrapping():
                return await run(_alone(call, input), get_config())

        spawns, others = self._split(input, config)
        with _unwrapping():
            if not spawns:
                return await run(input, config, **kwargs)
            futures = [_as_task(spawn, call) for call in spawns]
            rest = [run(others, config, **kwargs)] if others else []
            outputs = await asyncio.gather(*futures, *rest, return_exceptions=True)
            for output in outputs:
                if isinstance(output, BaseException):
                    raise output
            return _joined(outputs)

    def _split(self, input: Any, config: RunnableConfig | None) -> tuple[list[ToolCall], list[ToolCall]]:
        """The calls that need a task each, and the others. Raises if the state cannot hold the record."""
        if not self._recorded:
            return [], []
        read_record(input, ensure_config(config))
        _, calls = last_request(history(input))  # none if `input` is one call, sent to a task of its own
        spawns = [call for call in calls if call["name"] in self._recorded and len(calls) > 1]
        return spawns, [call for call in calls if call not in spawns]

    def _wrap(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._through_guards(request, as_async(handler), Mode.SYNC))

    async def _awrap(self, request: ToolCallRequest, handler: "ToolHandler") -> Any:
        return await self._through_guards(request, handler, Mode.ASYNC)

    async def _through_guards(self, request: ToolCallRequest, handler: "ToolHandler", mode: Mode) -> Output:
        for guard in reversed(self._guards):
            handler = partial(guard._on_tool_call, handler=handler, mode=mode, host=self._host)
        try:
            return await handler(request)
        except GraphBubbleUp:
            raise
        except Exception as error:  # `handle_tool_errors` has had its chance, further in
            raise _Unhandled(error) from None


@contextmanager
def _unwrapping() -> Iterator[None]:
    try:
        yield
    except _Unhandled as carrier:
        error = carrier.args[0]
        raise error from error.__cause__


def _as_task(spawn: Callable[[ToolCall], Any], call: ToolCall) -> Any:
    decorate: Any = task(name=call["name"])
    return decorate(spawn)(call)


def _alone(call: ToolCall, state: Any) -> ToolCallWithContext:
    return {"__type": "tool_call_with_context", "tool_call": call, "state": state}


def _joined(outputs: Sequence[Any]) -> list[Command[Any]]:
    flat = (part for output in outputs for part in parts(output))
    return [part if isinstance(part, Command) else Command(update=part) for part in flat]
