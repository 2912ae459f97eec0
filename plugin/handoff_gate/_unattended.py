"""For runs with nobody to ask."""

from typing import Any

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage

from handoff_gate import _wording
from handoff_gate._attempt import Host
from handoff_gate._guard import Guard, ModelHandler, ModelOutput, ToolHandler, without
from handoff_gate._mode import Mode
from handoff_gate._outputs import Output


class Unattended(Guard):
    """Hides the tools that ask a human, and tells a model that calls one anyway to decide for itself.

    It never approves anything: interrupts from other tools and middleware still pause the run.

    Args:
        tools: The names of the tools that ask a human.
    """

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        return await handler(request.override(tools=without(request.tools, self._names)))

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: Host
    ) -> Output:
        call = request.tool_call
        if call["name"] not in self._names:
            return await handler(request)
        return ToolMessage(_wording.NOBODY_HERE, name=call["name"], tool_call_id=call["id"])
