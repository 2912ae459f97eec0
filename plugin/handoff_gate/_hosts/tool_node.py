"""The host for a `StateGraph` with a `ToolNode`, and for langgraph-supervisor."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Final

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.func import task
from langgraph.graph import END
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from handoff_gate._base import wording
from handoff_gate._base.compat import one_tool_call
from handoff_gate._base.messages import last_request, messages_of
from handoff_gate._base.mode import as_async, run_sync
from handoff_gate._base.outputs import Output, messages_in, parts, reply, with_update
from handoff_gate._hosts import graph
from handoff_gate._hosts.offering import stand_in
from handoff_gate._hosts.tool_calls import ToolHandler
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.answers import Outcome
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._pipeline.last_words import last_message, note_stop, reason_to_stop
from handoff_gate._pipeline.twins import answer_twins
from handoff_gate._state import read_record
from handoff_gate._turns.finding import current_log
from handoff_gate._turns.invocation import as_node_of, own_graph
from handoff_gate_rules.attempts import Attempt

Guarding = Callable[[ToolCallRequest, ToolHandler], Awaitable[Output]]


@dataclass(frozen=True)
class ToolNodeHost:
    recorded: Collection[str]
    """The tools whose guards need the turn's log."""
    is_supervisor: bool
    name: Final = "tool node"

    def gated(self, state: Any) -> Collection[str]:
        return self.recorded

    async def log(self, options: Options, state: Any) -> TurnLog | None:
        if not any(tool in self.recorded for tool in options.tools):
            return None
        return await current_log(options, state, "tool node")

    async def deliver(self, call: GatedCall, outcome: Outcome, request: ToolCallRequest) -> Output:
        if outcome.reported_as == "twin":  # The call that runs answers this one.
            return Command(update={"messages": []})
        twins = await answer_twins(call, outcome)
        if self.is_supervisor and graph.is_wasted(call, outcome):
            outcome = await _stop_if_stuck(call, outcome)
        await graph.warn_or_raise_if_stuck(call, outcome)
        return graph.with_record(call, outcome, twins)

    def deliver_own(self, log: TurnLog, attempt: Attempt, output: Output, call: ToolCall) -> Output:
        return with_update(output, graph.update_for(log, [attempt]))


async def _stop_if_stuck(call: GatedCall, outcome: Outcome) -> Outcome:
    """With no hook on the model, a supervisor is stopped by leaving its graph for the parent's end."""
    if (reason := reason_to_stop(call.log, call.options)) is None:
        return outcome
    (answer,) = messages_in(outcome.output)
    answers = [
        answer.model_copy(update={"tool_call_id": each["id"], "id": None})
        if (each["name"], each["args"]) == (call.tool_call["name"], call.tool_call["args"])
        else reply(each, "gate_error", wording.RUN_ENDED)
        for each in call.step.calls
    ]
    last = last_message(call.log, call.options, reason, call.step.messages[-1].name)
    messages = [*call.step.messages, *answers, last]
    await note_stop(call.log, call.options, reason)
    return replace(outcome, output=Command(graph=Command.PARENT, goto=END, update={"messages": messages}))


class _Unhandled(GraphBubbleUp):
    """Carries an error past `ToolNode`, which would answer one call with it and leave its twins open."""


class GuardedToolNode(ToolNode):
    """A `ToolNode` runs all of a message's calls in one task, and a pause in any runs them all again.

    So here each gated call among several is a LangGraph task of its own, whose result is checkpointed.
    """

    def __init__(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> None:
        self._stand_ins: dict[str, BaseTool] = {}
        super().__init__(tools, wrap_tool_call=self._wrap, awrap_tool_call=self._awrap, **options)
        self.real_tools = dict(self.tools_by_name)

    def guard(self, guarding: Guarding, recorded: Collection[str], options: Mapping[str, Options]) -> None:
        """`options` has each guarded tool, with the options of the guard that leads on it."""
        self._guarding, self._recorded = guarding, recorded
        self._stand_ins = {name: stand_in(self.real_tools[name], options[name]) for name in options}

    @property
    def tools_by_name(self) -> dict[str, BaseTool]:
        """Prebuilt agents bind these to the model, and a supervisor may put them in a new, unguarded node."""
        return {**super().tools_by_name, **self._stand_ins}

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        run = super().invoke

        def spawn(call: ToolCall, host: str) -> Any:
            with _unwrapping(), as_node_of(host):
                return run(one_tool_call(call, input), get_config())

        spawns, others = self._split(input)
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

        async def spawn(call: ToolCall, host: str) -> Any:
            with _unwrapping(), as_node_of(host):
                return await run(one_tool_call(call, input), get_config())

        spawns, others = self._split(input)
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

    def _split(self, input: Any) -> tuple[list[ToolCall], list[ToolCall]]:
        """The calls that need a task each, and the others. Raises if the state cannot hold the record."""
        if not self._recorded:
            return [], []
        read_record(input)
        _, calls = last_request(messages_of(input))  # One call in a task of its own has none.
        spawns = [call for call in calls if call["name"] in self._recorded and len(calls) > 1]
        return spawns, [call for call in calls if call["name"] not in self._recorded]

    def _wrap(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._through_guards(request, as_async(handler)))

    async def _awrap(self, request: ToolCallRequest, handler: ToolHandler) -> Any:
        return await self._through_guards(request, handler)

    async def _through_guards(self, request: ToolCallRequest, handler: ToolHandler) -> Output:
        if tool := self.real_tools.get(request.tool_call["name"]):
            request = replace(request, tool=tool)
        try:
            return await self._guarding(request, handler)
        except GraphBubbleUp:
            raise
        except Exception as error:  # `handle_tool_errors` has had its chance, further in.
            raise _Unhandled(error) from None


@contextmanager
def _unwrapping() -> Iterator[None]:
    try:
        yield
    except _Unhandled as carrier:
        error = carrier.args[0]
        raise error from error.__cause__


def _as_task(spawn: Callable[[ToolCall, str], Any], call: ToolCall) -> Any:
    decorate: Any = task(name=call["name"])
    return decorate(spawn)(call, own_graph())


def _joined(outputs: Sequence[Any]) -> list[Command[Any]]:
    flat = (part for output in outputs for part in parts(output))
    return [part if isinstance(part, Command) else Command(update=part) for part in flat]
