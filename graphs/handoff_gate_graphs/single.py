"""The agent that does the work: alone in single mode, or as a planner's worker."""

from collections.abc import Sequence
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from handoff_gate_graphs import prompts
from handoff_gate_graphs.toolbox import MAX_BOUND_TOOLS, Toolbox, search_tool

Graph = Runnable[Any, Any]
"""Takes and returns a state with `messages`. Ours are async only."""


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
    return create_agent(
        model,
        [*search, *extra_tools],
        system_prompt=prompts.joined(prompts.SOLVER, prompts.SEARCHING if searches else "", guidance),
        middleware=[Toolbox(pack, preloaded=preloaded)],
        name=name,
    )
