"""Brings a worker's LangChain callbacks to its `Worker`.

LangChain adds these handlers to every run that starts inside `watching`, at any depth, so the worker's own
code needs no change. They run inline. One that waited for the checkpointer in a pool thread could take the
very thread that the checkpointer needs.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.callbacks.manager import ahandle_event, handle_event
from langchain_core.messages import BaseMessage
from langchain_core.runnables import ensure_config
from langchain_core.tracers.context import register_configure_hook

from handoff_gate._base.mode import run_sync, running_loop
from handoff_gate._worker import ToolStart, Worker, WriteStopped, current_worker, workers_from


@contextmanager
def watching(worker: Worker) -> Iterator[None]:
    handler = GateCallbacks(worker)
    async_token, token = _async_handler.set(AsyncGateCallbacks(handler)), _handler.set(handler)
    try:
        with worker:
            yield
    finally:
        _handler.reset(token)
        _async_handler.reset(async_token)


class GateCallbacks(BaseCallbackHandler):
    """Sees every call. Under `ainvoke`, `AsyncGateCallbacks` has dealt with a tool's events just before."""

    raise_error = run_inline = True
    ignore_chain = ignore_llm = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._started: set[UUID] = set()

    def _workers(self) -> Iterator[Worker]:
        """This worker and those around it. Under nested gates only the innermost handler acts, for all."""
        inner = current_worker()
        is_innermost = inner is None or inner.depth <= self._worker.depth
        return workers_from(self._worker if is_innermost else None)

    def on_chat_model_start(self, serialized: Any, messages: list[list[BaseMessage]], **details: Any) -> None:
        try:
            for worker in self._workers():
                worker.read_prompt(messages[0] if messages else [])
        except WriteStopped as error:
            told = [each for each in _handlers_before(self) if each.run_inline or not running_loop()]
            handle_event(told, "on_llm_error", "ignore_llm", error, **_ids(details))
            raise

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        try:
            run_sync(self.start(serialized, input_str, details))
        except Exception as error:  # LangChain reports no end for a run whose start raised.
            handle_event(_handlers_before(self), "on_tool_error", "ignore_agent", error, **_ids(details))
            raise

    def on_tool_end(self, output: Any, **details: Any) -> None:
        run_sync(self.end(details["run_id"], output))

    def on_tool_error(self, error: BaseException, **details: Any) -> None:
        run_sync(self.end(details["run_id"], error))

    async def start(self, serialized: Mapping[str, Any], text: str, details: Mapping[str, Any]) -> None:
        run_id, inputs = details["run_id"], details.get("inputs")
        if run_id in self._started:
            return
        self._started.add(run_id)
        start = ToolStart(
            run_id=run_id,
            parent_id=details["parent_run_id"],
            name=serialized["name"],
            arguments=inputs if isinstance(inputs, Mapping) else {"input": text},
            call_id=details.get("tool_call_id"),
            metadata=details.get("metadata") or {},
        )
        if self._worker.is_started_by(start):
            return
        try:
            for worker in self._workers():
                await worker.start_tool(start)
        except Exception:
            for worker in self._workers():
                await worker.withdraw_tool(run_id)
            raise

    async def end(self, run_id: UUID, outcome: object) -> None:
        for worker in self._workers():
            await worker.end_tool(run_id, outcome)


class AsyncGateCallbacks(AsyncCallbackHandler):
    """Awaits the saving of a write, which `GateCallbacks` cannot do on the event loop's own thread."""

    raise_error = run_inline = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = True
    ignore_retry = ignore_custom_event = True

    def __init__(self, handler: GateCallbacks) -> None:
        self._handler = handler

    @property
    def ignore_agent(self) -> bool:
        """Under `invoke`, LangChain would start an event loop for each event."""
        return running_loop() is None

    async def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        try:
            await self._handler.start(serialized, input_str, details)
        except Exception as error:  # Tracers show the call all the same, also those whose turn had not come.
            later = [each for each in _handlers_before(None) if not each.run_inline]
            told = [each for each in _handlers_before(self) if each.run_inline] + later
            await ahandle_event(later, "on_tool_start", "ignore_agent", serialized, input_str, **details)
            await ahandle_event(told, "on_tool_error", "ignore_agent", error, **_ids(details))
            raise

    async def on_tool_end(self, output: Any, **details: Any) -> None:
        await self._handler.end(details["run_id"], output)

    async def on_tool_error(self, error: BaseException, **details: Any) -> None:
        await self._handler.end(details["run_id"], error)


def _handlers_before(handler: BaseCallbackHandler | None) -> list[BaseCallbackHandler]:
    """The app's own handlers that LangChain calls ahead of this one, or with None all of them."""
    handlers = getattr(ensure_config().get("callbacks"), "handlers", [])
    ahead = takewhile(lambda each: each is not handler, handlers)
    return [each for each in ahead if not isinstance(each, GateCallbacks | AsyncGateCallbacks)]


def _ids(details: Mapping[str, Any]) -> dict[str, Any]:
    return {name: details.get(name) for name in ("run_id", "parent_run_id", "tags", "tool_call_id")}


def _is_no_stop(record: logging.LogRecord) -> bool:
    """LangChain logs whatever a callback raises as a fault. A stop is none, and the gate logs it itself."""
    return f" callback: {WriteStopped.__name__}(" not in record.getMessage()


_async_handler: ContextVar[AsyncGateCallbacks | None] = ContextVar("handoff_gate_async_handler", default=None)
_handler: ContextVar[GateCallbacks | None] = ContextVar("handoff_gate_handler", default=None)
register_configure_hook(_async_handler, inheritable=True)  # LangChain calls them in this order.
register_configure_hook(_handler, inheritable=True)
logging.getLogger(handle_event.__module__).addFilter(_is_no_stop)
