"""Lets one body of code serve both `invoke` and `ainvoke`.

Every decision is written once, as a coroutine. Under `invoke` nothing that it awaits ever suspends,
so `run_sync` takes it to its end on the calling thread, with no event loop.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, cast

from handoff_gate._base.errors import GateError

P = ParamSpec("P")
T = TypeVar("T")

_GRACE = 0.5
_FIRST_WAIT, _LONGEST_WAIT = 0.01, 0.5
_outliving: set[asyncio.Task[Any]] = set()  # The event loop holds its tasks only weakly.
_blocked_task: ContextVar[asyncio.Task[Any] | None] = ContextVar("handoff_gate_blocked_task", default=None)
"""The task that has called `invoke` from async code, and so cannot await anything until that returns."""


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    token = _blocked_task.set(_current_task())
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    finally:
        _blocked_task.reset(token)
    coroutine.close()
    raise RuntimeError("The gate waited on an event loop in a synchronous run.")


def is_sync() -> bool:
    """Whether the caller runs under `run_sync`. A worker that starts an event loop of its own does not."""
    return _current_task() in (None, _blocked_task.get())


def awaiting_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that must turn for the caller to go on, or None under `run_sync`."""
    return None if is_sync() else running_loop()


def require_not_blocking(loop: asyncio.AbstractEventLoop | None) -> None:
    """Raises if the caller would wait for ever, by blocking the loop of the work that it waits for."""
    if loop and loop is running_loop() and is_sync():
        raise GateError(
            "A plain gated call must wait for an async one, and would block that one's event loop. "
            "Gate an `async def` here, or make the call with `asyncio.to_thread`."
        )


def _current_task() -> asyncio.Task[Any] | None:
    return asyncio.current_task() if running_loop() else None


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def as_async(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return call


def either(function: Callable[P, T], coroutine: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """Of a pair such as `invoke` and `ainvoke`, the one that suits the caller."""
    return as_async(function) if is_sync() else coroutine


async def sleep(seconds: float) -> None:
    if is_sync():
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


def waits() -> Iterator[float]:
    """The seconds to sleep between two looks at something that another task or process is doing."""
    wait = _FIRST_WAIT
    while True:
        yield wait
        wait = min(2 * wait, _LONGEST_WAIT)


async def blocking(function: Callable[[], T], *, on_own_thread: bool = False) -> T:
    """Calls off the event loop. The call always runs, and a cancellation waits only briefly for it."""
    if is_sync():
        return function()
    own_thread = ThreadPoolExecutor(1) if on_own_thread else None
    running = asyncio.get_running_loop().run_in_executor(own_thread, function)
    if own_thread:
        own_thread.shutdown(wait=False)  # The thread ends once it has made the call.
    running.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may be waiting.
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running], timeout=_GRACE)
        raise


async def uncancellable(work: Coroutine[Any, Any, T]) -> T:
    """A cancellation reaches the caller at once, and `work` runs on to its end."""
    if is_sync():
        return await work
    task = asyncio.create_task(work)
    _outliving.add(task)
    task.add_done_callback(_outliving.discard)
    return await asyncio.shield(task)
