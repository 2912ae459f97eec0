"""Reports what became of each spawn attempt: to `on_event=`, to the log and to tracing callbacks."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
)

from handoff_gate._base.compat import task_config
from handoff_gate._base.mode import is_sync
from handoff_gate_rules.attempts import Kind, Reason

logger = logging.getLogger("handoff_gate")


@dataclass(frozen=True, slots=True, kw_only=True)
class GateEvent:
    """The end of one spawn attempt, or a write or a run that the gate stopped.

    A worker that pauses for a human has its event after the resume.

    Example:
        ```python
        gate = HandoffGate("task", on_event=lambda event: print(event.kind, event.reason))
        ```
    """

    kind: Kind
    """`launch`: a worker ran. `return`: an earlier result was handed back. `refusal`: neither.

    `stop` is no attempt: the gate has stopped a repeated write, or has ended the run.
    """
    reason: Reason
    tool: str
    """The tool that launches the worker, or the one whose write was stopped."""
    tool_call_id: str
    job: str | None = None
    dropped: tuple[str, ...] = ()
    """The optional tool names that `SoftDrop` took out."""
    thread: str | None = None
    turn: str | None = None
    worker: str | None = None
    """The tool, and the agent if an argument picks one, as in "task/researcher"."""
    goal: str | None = None
    """The call's arguments, as JSON."""
    observed: bool = False
    """True under `observe=True`, where the worker ran whatever `kind` says."""


Listener = Callable[[GateEvent], object]


def is_traced() -> bool:
    callbacks = task_config().get("callbacks")
    return bool(getattr(callbacks, "inheritable_handlers", callbacks))


async def emit(event: GateEvent, listeners: Iterable[Listener]) -> None:
    if event.kind != "launch":
        what = f"{'Observed ' * event.observed}{event.kind} ({event.reason})"
        logger.info("%s of %r, call %r, thread %r", what, event.worker, event.tool_call_id, event.thread)
    for listener in listeners:
        try:
            listener(event)
        except Exception:  # An error here would lose the record of work that is done.
            logger.exception("A listener failed on the event of call %r", event.tool_call_id)

    if not is_traced():
        return
    name, config = f"handoff_gate.{event.kind}", task_config()
    told = {each.name: getattr(event, each.name) for each in fields(event)} | {"dropped": list(event.dropped)}
    metadata = {**config.get("metadata", {}), **told, "lc_tool_call_id": event.tool_call_id}
    span: RunnableConfig = {**config, "metadata": metadata}
    if is_sync():
        get_callback_manager_for_config(span).on_chain_start(None, {}, name=name).on_chain_end(told)
    else:
        run = await get_async_callback_manager_for_config(span).on_chain_start(None, {}, name=name)
        await run.on_chain_end(told)
