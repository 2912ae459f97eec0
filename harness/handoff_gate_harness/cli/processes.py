"""Worker processes for a command's heavy reading."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class Processes(Executor):
    """Starts none until it is given work. None outlives the `with` block, or a command that is killed."""

    def __init__(self, most: int = 1) -> None:
        self._most = most
        self._pool: ProcessPoolExecutor | None = None
        self._others = set(multiprocessing.active_children())

    def submit(self, work: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        spawn = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(
            self._most, mp_context=spawn, initializer=_follow_parent
        )
        return self._pool.submit(work, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool:
            for process in set(multiprocessing.active_children()) - self._others:
                process.kill()  # after an error or Ctrl-C, nobody wants its result
            self._pool.shutdown(wait, cancel_futures=True)


def _follow_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    gc.set_threshold(200_000)  # As in the command itself, there are millions of objects and few cycles.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command to handle
    threading.Thread(target=watch, daemon=True).start()
