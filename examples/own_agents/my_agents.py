"""Two graphs to compare. Each is built from the model and the tools that the harness hands it."""

from collections.abc import Sequence
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool, tool

from handoff_gate import HandoffGate


def alone(model: BaseChatModel, tools: Sequence[BaseTool]) -> Any:
    return create_agent(model, tools)


def team(model: BaseChatModel, tools: Sequence[BaseTool]) -> Any:
    clerk = create_agent(model, tools, name="clerk")

    @tool
    async def ask_clerk(question: str) -> str:
        """Ask the clerk, who can look in the stockroom."""
        state = await clerk.ainvoke({"messages": [{"role": "user", "content": question}]})
        return str(state["messages"][-1].text)

    return create_agent(model, [ask_clerk], middleware=[HandoffGate("ask_clerk")])
