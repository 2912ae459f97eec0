"""Gives an agent a pack of tools that is too large to bind: it searches, and what it finds is bound."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from difflib import get_close_matches
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.types import Command

from handoff_gate_graphs.search import search

MAX_BOUND_TOOLS = 128
"""The most that providers accept in one request."""
SEARCH_TOOL = "search_tools"
SEARCH_RESULTS = 8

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


class Toolbox(AgentMiddleware):
    """Binds the `preloaded` tools of a pack, and those that the agent has found or called since.

    The calls of one message run in the order written: `cd` then `ls` must not race.
    """

    def __init__(self, pack: Sequence[BaseTool], *, preloaded: Iterable[str] = ()) -> None:
        self._pack = {tool.name: tool for tool in pack}
        self._preloaded = list(preloaded)
        self._finished: dict[str | None, asyncio.Event] = defaultdict(asyncio.Event)

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        wanted = [name for name in (*self._preloaded, *_mentioned(request.messages)) if name in self._pack]
        kept = set(list(dict.fromkeys(reversed(wanted)))[: MAX_BOUND_TOOLS - len(request.tools)])
        # First-seen order keeps the request's prefix stable, for providers' prompt caches.
        bound = [self._pack[name] for name in dict.fromkeys(wanted) if name in kept]
        return await handler(request.override(tools=[*request.tools, *bound]))

    async def awrap_tool_call(
        self,
        request: ToolCallRequest,
        handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]],
    ) -> ToolMessage | Command[Any]:
        name = request.tool_call["name"]
        if request.tool is not None:
            return await handler(request)
        if name in self._pack:
            async with self._in_order(request):
                return await handler(request.override(tool=self._pack[name]))
        known = [*self._pack, *(tool.name for tool in request.runtime.tools)]
        nearest = ", ".join(get_close_matches(name, known, n=5, cutoff=0))
        return ToolMessage(
            f"No tool named '{name}'. The nearest are: {nearest}.",
            name=name,
            tool_call_id=request.tool_call["id"],
            status="error",
        )

    @asynccontextmanager
    async def _in_order(self, request: ToolCallRequest) -> AsyncIterator[None]:
        asked = next(m for m in reversed(request.state["messages"]) if isinstance(m, AIMessage))
        ids = [call["id"] for call in asked.tool_calls if call["name"] in self._pack]
        place = ids.index(request.tool_call["id"])
        if place:
            await self._finished[ids[place - 1]].wait()
            self._finished.pop(ids[place - 1], None)
        yield
        if place < len(ids) - 1:
            self._finished[ids[place]].set()


def _mentioned(messages: Sequence[AnyMessage]) -> Iterable[str]:
    for message in messages:
        if isinstance(message, AIMessage):
            yield from (call["name"] for call in message.tool_calls)
        elif isinstance(message, ToolMessage) and message.name == SEARCH_TOOL:
            yield from message.artifact or ()
