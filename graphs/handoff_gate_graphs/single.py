"""The agent that does the work: alone in single mode, or as a planner's worker.

It is a plain graph because binding tools on demand in `create_agent` takes middleware, which costs half as
much CPU again.
"""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AnyMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from handoff_gate_graphs import prompts
from handoff_gate_graphs.toolbox import MAX_BOUND_TOOLS, Toolbox, search_tool

Graph = Runnable[Any, Any]
"""Takes and returns a state with `messages`. Ours are async only."""


class _State(TypedDict):
    messages: Annotated[list[AnyMessage], operator.add]


def single_agent(
    model: BaseChatModel,
    pack: Sequence[BaseTool],
    *,
    guidance: str = "",
    extra_tools: Sequence[BaseTool] = (),
    preloaded: Sequence[str] | None = None,
    name: str = "single",
) -> Graph:
    """An agent that can reach the whole `pack`, and always has `extra_tools`.

    It starts with the `preloaded` names and searches for the rest. By default it starts with the whole
    pack where providers would accept that, and otherwise with none of it.
    """
    if preloaded is None:
        fits = len(pack) + len(extra_tools) <= MAX_BOUND_TOOLS
        preloaded = [tool.name for tool in pack] if fits else []
    hidden = {tool.name for tool in pack} - set(preloaded)
    searches = bool(hidden) or len(pack) + len(extra_tools) > MAX_BOUND_TOOLS
    search = [search_tool(pack, "The tools it returns become callable.")] if searches else []
    own_tools = [*search, *extra_tools]
    system = SystemMessage(prompts.joined(prompts.SOLVER, prompts.SEARCHING if searches else "", guidance))
    toolbox = Toolbox(pack, preloaded=preloaded)

    @lru_cache(maxsize=1)
    def equipped(names: tuple[str, ...]) -> Runnable[LanguageModelInput, AIMessage]:
        tools = [*own_tools, *toolbox.tools(names)]
        return model.bind_tools(tools) if tools else model

    async def think(state: _State) -> Command[str]:
        names = toolbox.bound(state["messages"], room=MAX_BOUND_TOOLS - len(own_tools))
        reply = await equipped(names).ainvoke([system, *state["messages"]])
        if not reply.tool_calls:
            return Command(update={"messages": [reply]}, goto=END)
        unreadable = [  # providers refuse a history in which a call has no answer
            ToolMessage("Error: the arguments were not valid JSON.", tool_call_id=call["id"], status="error")
            for call in reply.invalid_tool_calls
        ]
        return Command(update={"messages": [reply, *unreadable]}, goto="tools")

    graph = StateGraph(_State)
    graph.add_node("model", think)
    graph.add_node("tools", ToolNode(own_tools, awrap_tool_call=toolbox.call))
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.compile(name=name).with_config(metadata={"lc_agent_name": name})
