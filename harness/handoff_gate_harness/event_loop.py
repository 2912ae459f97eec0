"""Runs coroutines so that no tool waits for a thread, and none that hangs keeps the process alive."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from inspect import isawaitable
from queue import SimpleQueue
from threading import Semaphore, Thread
from time import process_time
from typing import Any, TypeVar

T = TypeVar("T")
CLEAN_UP_SECONDS = 5
"""How long a cancelled task may take to end. One that takes longer is left behind."""
_MOMENT_SECONDS = 0.02
_RUNNING_JOBS: ContextVar[set[Future[Any]] | None] = ContextVar("running_jobs", default=None)


class DaemonThreads(ThreadPoolExecutor):
    """Gives each job an idle thread, or a new one. A usual pool would make tools queue, and wait at exit."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = Semaphore(0)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        if (jobs := _RUNNING_JOBS.get()) is not None:
            jobs.add(future)
            future.add_done_callback(jobs.discard)
        self._jobs.put(partial(_settle, future, partial(function, *args, **kwargs)))
        if not self._idle.acquire(blocking=False):
            Thread(target=self._serve, daemon=True).start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Each thread ends once it has no job. None is waited for."""
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # An idle thread must not keep the job's arguments and result alive.
            self._idle.release()
        self._jobs.put(None)  # This tells the next thread.


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except StopIteration as error:  # asyncio cannot pass this on, and would wait for ever
            wrapped = RuntimeError("a function raised StopIteration")
            wrapped.__cause__ = error
            future.set_exception(wrapped)
        except BaseException as error:
            future.set_exception(error)


@contextmanager
def running_jobs() -> Iterator[set[Future[Any]]]:
    """The jobs that this block has started in threads and that have not ended. Cancelling stops none."""
    jobs: set[Future[Any]] = set()
    token = _RUNNING_JOBS.set(jobs)
    try:
        yield jobs
    finally:
        _RUNNING_JOBS.reset(token)


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, also in a thread that has a running loop already, as a notebook's has."""
    if running_loop() is None:
        return _run(work)

    started: Future[Any] = Future()

    async def cancellable() -> T:
        started.set_result(asyncio.current_task())
        return await work

    with DaemonThreads() as threads:
        done: Future[T] = threads.submit(copy_context().run, _run, cancellable())
    try:
        return done.result()
    except KeyboardInterrupt:
        started.result().get_loop().call_soon_threadsafe(started.result().cancel)
        done.exception()  # waits for the work to clean up
        raise


async def call_in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's function, plain or async.

    A plain one gets a thread, where it holds up no other episode and can be given up on.
    """
    result = await asyncio.to_thread(function, *args, **kwargs)
    return await result if isawaitable(result) else result


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


async def until_idle() -> None:
    """Returns once this process has had next to nothing to do for a moment."""
    while True:
        before = process_time()
        await asyncio.sleep(_MOMENT_SECONDS)
        if process_time() - before < _MOMENT_SECONDS / 5:
            return


async def abandon(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels the tasks, and waits a short while for them to end."""
    # Cancelling a task a second time would break off its clean-up.
    waiting = [task for task in tasks if not task.done() and (task.cancelling() or task.cancel())]
    if waiting:
        ended, _ = await asyncio.wait(waiting, timeout=CLEAN_UP_SECONDS)
        for task in ended:
            if not task.cancelled():
                task.exception()  # or asyncio would log it as never retrieved


def _run(work: Coroutine[Any, Any, T]) -> T:
    # Closing the runner would wait for every task, even one that ignores being cancelled.
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    loop.set_default_executor(DaemonThreads())
    try:
        return runner.run(work)
    finally:
        loop.set_exception_handler(lambda *_: None)  # A task that was left behind is no news.
        try:
            if left := asyncio.all_tasks(loop):
                loop.run_until_complete(abandon(left))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
