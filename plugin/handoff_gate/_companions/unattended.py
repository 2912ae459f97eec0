"""For runs with nobody to ask."""

from typing import Any

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage

from handoff_gate._base import wording
from handoff_gate._base.outputs import Output
from handoff_gate._guard import Guard
from handoff_gate._hosts.agent import ModelHandler, ModelOutput
from handoff_gate._hosts.offering import tool_name
from handoff_gate._hosts.tool_calls import ToolHandler, ToolHost


class Unattended(Guard):
    """Hides the tools that ask a human, and tells a model that calls one anyway to decide for itself.

    It never approves anything: interrupts from other tools and middleware still pause the run.

    Args:
        tools: The names of the tools that ask a human.

    Example:
        ```python
        agent = create_agent(model, [search, ask_user], middleware=[Unattended("ask_user")])
        ```
    """

    async def _on_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        shown = [tool for tool in request.tools if tool_name(tool) not in self._options.tools]
        return await handler(request.override(tools=shown))

    async def _on_tool_call(self, request: ToolCallRequest, handler: ToolHandler, host: ToolHost) -> Output:
        call = request.tool_call
        if call["name"] not in self._options.tools:
            return await handler(request)
        return ToolMessage(wording.NOBODY_HERE, name=call["name"], tool_call_id=call["id"])
