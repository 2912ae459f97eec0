"""Gives an agent a pack of tools that is too large to bind: it searches, and what it finds is bound."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.types import Command

from handoff_gate_graphs.search import search

MAX_BOUND_TOOLS = 128
"""The most that providers accept in one request."""
SEARCH_TOOL = "search_tools"
SEARCH_RESULTS = 8
ToolHandler = Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]]

_QUERY = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "A few keywords, or a tool's exact name."}},
    "required": ["query"],
}


def search_tool(pack: Sequence[BaseTool], purpose: str) -> BaseTool:
    descriptions = {tool.name: tool.description for tool in pack}
    catalog = tuple(descriptions.items())

    async def find(query: object = "", **_: object) -> tuple[str, list[str]]:
        names = search(catalog, str(query), SEARCH_RESULTS)
        return json.dumps([{"name": name, "description": descriptions[name]} for name in names]), names

    return StructuredTool(
        name=SEARCH_TOOL,
        description=f"Search the {len(pack)} available tools, best match first. {purpose}",
        args_schema=_QUERY,
        coroutine=find,
        response_format="content_and_artifact",
    )


class Toolbox:
    """Binds the `preloaded` tools of a pack, and those that the agent has found or called since."""

    def __init__(self, pack: Sequence[BaseTool], *, preloaded: Iterable[str] = ()) -> None:
        self._pack = {tool.name: tool for tool in pack}
        self._preloaded = list(preloaded)
        self._turn = asyncio.Lock()
        self._broken_step: object = None

    def bound(self, messages: Sequence[AnyMessage], room: int) -> tuple[str, ...]:
        """The most recently wanted names, in first-seen order, which suits providers' prompt caches."""
        wanted = [name for name in (*self._preloaded, *_mentioned(messages)) if name in self._pack]
        kept = set(list(dict.fromkeys(reversed(wanted)))[:room])
        return tuple(name for name in dict.fromkeys(wanted) if name in kept)

    def tools(self, names: Iterable[str]) -> list[BaseTool]:
        return [self._pack[name] for name in names]

    async def call(self, request: ToolCallRequest, handler: ToolHandler) -> ToolMessage | Command[Any]:
        """A pack's calls in one message run in the order written: `cd` then `ls` must not race."""
        name = request.tool_call["name"]
        if request.tool is not None:
            return await handler(request)
        if name not in self._pack:
            return _unknown(request, [*self._pack, *(tool.name for tool in request.runtime.tools)])
        async with self._turn:
            if self._broken_step is request.state:
                raise asyncio.CancelledError  # an earlier call raised, and the agent has stopped
            try:
                return await handler(request.override(tool=self._pack[name]))
            except Exception:
                self._broken_step = request.state
                raise


def _unknown(request: ToolCallRequest, known: list[str]) -> ToolMessage:
    name = request.tool_call["name"]
    nearest = ", ".join(get_close_matches(name, known, n=5, cutoff=0))
    answer = f"No tool named '{name}'. The nearest are: {nearest}."
    return ToolMessage(answer, name=name, tool_call_id=request.tool_call["id"], status="error")


def _mentioned(messages: Sequence[AnyMessage]) -> Iterable[str]:
    for message in messages:
        if isinstance(message, AIMessage):
            yield from (call["name"] for call in message.tool_calls)
        elif isinstance(message, ToolMessage) and message.name == SEARCH_TOOL:
            yield from message.artifact or ()
