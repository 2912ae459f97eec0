"""Keeps a thread that outlives its episode from calling a model or a tool.

A thread cannot be cancelled. Once the run has ended, nothing meters its models or stands in for its tools,
but LangChain still tells the callbacks in the thread's context of each call before it is made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook


class _Brake(BaseCallbackHandler):
    raise_error = run_inline = True
    is_on = False

    def _check(self, *_: Any, **__: Any) -> None:
        if self.is_on:
            raise RuntimeError("The episode has ended, so this call was not made.")

    on_chat_model_start = on_llm_start = on_tool_start = _check


_BRAKE: ContextVar[_Brake | None] = ContextVar("brake", default=None)
register_configure_hook(_BRAKE, inheritable=True)


@contextmanager
def refusing_late_calls() -> Iterator[None]:
    """After the block, a model or a tool raises in any thread or task that has the block's context."""
    token = _BRAKE.set(brake := _Brake())
    try:
        yield
    finally:
        brake.is_on = True
        _BRAKE.reset(token)
