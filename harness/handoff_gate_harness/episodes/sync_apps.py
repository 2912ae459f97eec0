"""Runs a graph with `ainvoke`, unless its middleware lets it run only with `invoke`."""

import asyncio
from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.runnables import Runnable
from langchain_core.tools import StructuredTool, Tool
from langgraph.prebuilt import ToolNode

from handoff_gate_graphs.single import Graph
from handoff_gate_harness.late_calls import refusing_late_calls
from handoff_gate_harness.user_code.references import bound_values, parts_of_graph, reachable

_MISSING_HOOKS = (AgentMiddleware.awrap_model_call, AgentMiddleware.awrap_tool_call)
"""What middleware inherits if it has only the sync form of a hook. They raise when they are called."""


async def invoke_in_thread(graph: Graph, given: Any, config: Any, **options: Any) -> Any:
    """`graph.invoke`, which makes no further call once it has been cancelled."""
    with refusing_late_calls():
        return await asyncio.to_thread(graph.invoke, given, config, **options)


def is_sync_only(graph: Graph) -> bool:
    """Whether `ainvoke` would reach a hook that has no async form.

    Trying it is no way to find out, since the graph may have paid somebody by the time that it raises.
    """
    reached = reachable([graph], _reached_by_ainvoke)
    return any(isinstance(each, MethodType) and each.__func__ in _MISSING_HOOKS for each in reached)


def _reached_by_ainvoke(value: object) -> Iterable[Any]:
    """Only a tool or a node that has both forms is followed. Any other runs its workers in one fixed way."""
    if isinstance(value, ToolNode):
        return vars(value).values()  # Its tools, and the hooks around them.
    if isinstance(value, StructuredTool | Tool):
        return [value.coroutine] if value.func else []
    if isinstance(value, Runnable) and (function := vars(value).get("afunc")):
        # LangGraph gives a plain function an async form, which is a partial that runs it in a thread.
        return [function] if vars(value).get("func") and not isinstance(function, partial) else []
    if isinstance(value, dict):
        return [each for each in value.values() if isinstance(each, Runnable)]
    return [*bound_values(value), *parts_of_graph(value)]
