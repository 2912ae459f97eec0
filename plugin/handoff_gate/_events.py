"""What became of each spawn attempt, for `on_event=`, the custom stream and tracing callbacks."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
)
from langgraph.config import get_stream_writer

from handoff_gate._mode import Mode

log = logging.getLogger("handoff_gate")

Kind = Literal["launch", "return", "refusal"]
Reason = Literal[
    "succeeded",
    "handed_off",
    "failed",
    "rejected",
    "raised",
    "cancelled",
    "duplicate",
    "recovered",
    "twin_failed",
    "too_many_failures",
    "outcome_unknown",
    "worker_cap",
    "tools_unavailable",
    "invalid_call",
    "declined",
    "gate_error",
]
_LAUNCHES = frozenset({"succeeded", "handed_off", "failed", "rejected", "raised", "cancelled"})
_RETURNS = frozenset({"duplicate", "recovered"})


@dataclass(frozen=True, slots=True, kw_only=True)
class GateEvent:
    """The end of one spawn attempt. A worker that pauses for a human has its event after the resume."""

    kind: Kind
    """`launch`: a worker ran. `return`: an earlier result was handed back. `refusal`: neither."""
    reason: Reason
    tool: str
    tool_call_id: str
    job: str | None = None
    dropped: tuple[str, ...] = ()
    """The optional tool names that `SoftDrop` took out."""


Listener = Callable[[GateEvent], object]


def kind_of(reason: Reason) -> Kind:
    return "launch" if reason in _LAUNCHES else "return" if reason in _RETURNS else "refusal"


async def emit(event: GateEvent, listeners: Iterable[Listener], config: RunnableConfig, mode: Mode) -> None:
    for listener in (*listeners, get_stream_writer()):
        try:
            listener(event)
        except Exception:  # it would lose the record of work that is done
            log.exception("A listener failed on %s", event)

    name = f"handoff_gate.{event.kind}"
    fields = {**asdict(event), "dropped": list(event.dropped)}
    metadata = {**config.get("metadata", {}), **fields, "lc_tool_call_id": event.tool_call_id}
    span: RunnableConfig = {**config, "metadata": metadata}
    if mode is Mode.SYNC:
        get_callback_manager_for_config(span).on_chain_start(None, {}, name=name).on_chain_end(fields)
    else:
        run = await get_async_callback_manager_for_config(span).on_chain_start(None, {}, name=name)
        await run.on_chain_end(fields)
