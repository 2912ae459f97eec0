"""One model call, and what a step on its way looks like. `steps.py` lists the steps."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult

from handoff_gate_cohorts.settings import Retry
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.prices import Bill, Tariff

Send = Callable[[], Awaitable[ChatResult]]


@dataclass
class ModelCall:
    """A request that the meter has admitted."""

    name: str
    model: BaseChatModel
    """The provider's own model, with its settings."""
    messages: list[BaseMessage]
    stop: list[str] | None
    options: dict[str, Any]
    """What was bound to the model or passed with the call, such as `tools`."""
    meter: Meter
    identity: str
    """Differs between two models that might answer one request differently."""
    tariff: Tariff
    retry: Retry
    user_created: bool = False
    """Whether a graph made the model for itself."""
    can_wait: bool = True
    """False when the caller is blocking the episodes' event loop, so that no other episode can move on."""
    reused: bool = False
    """Whether it was answered with a reply that was paid for elsewhere."""
    was_crowded_out: bool = False
    """Whether the server refused its latest try because of our other calls."""
    has_switched: bool = False
    """Whether it has been sent to another endpoint of its provider."""
    _bill: Bill | None = None

    def bill(self, result: ChatResult) -> Bill:
        """The tokens and dollars of this call's `result`."""
        self._bill = self._bill or self.tariff.bill(cast(AIMessage, result.generations[0].message))
        return self._bill


Step = Callable[[ModelCall, Send], Awaitable[ChatResult]]
"""Answers a call itself, or passes it on by awaiting `Send`.

A synchronous call runs on an event loop of its own, so a step must work from any thread and any loop. It
waits inside `call.meter.clock.paused()`, and only where `call.can_wait`.
"""
