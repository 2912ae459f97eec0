"""Runs a coroutine from plain code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def finish(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, also in a notebook, whose thread has a running loop already."""
    if not _in_loop():
        return asyncio.run(work)

    started: Future[Any] = Future()

    async def cancellable() -> T:
        started.set_result(asyncio.current_task())
        return await work

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, cancellable()).result()
        except KeyboardInterrupt:
            started.result().get_loop().call_soon_threadsafe(started.result().cancel)
            raise


def _in_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
