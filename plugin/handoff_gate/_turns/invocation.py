"""What the gate keeps in memory for as long as one `invoke` of the outermost graph goes on."""

import asyncio
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, TypeVar, cast
from uuid import uuid4
from weakref import WeakValueDictionary

from langgraph.runtime import ExecutionInfo, get_runtime

from handoff_gate._base import compat
from handoff_gate._base.errors import GateError
from handoff_gate._base.formats import KEY, Stored, Turn
from handoff_gate._base.mode import awaiting_loop, is_sync, require_not_blocking
from handoff_gate._claims.journal import Journal
from handoff_gate._log import TurnLog
from handoff_gate._worker import current_worker

T = TypeVar("T")

_inner_task: ContextVar[tuple[str | None, str]] = ContextVar("handoff_gate_inner_task", default=(None, ""))


def execution() -> ExecutionInfo:
    if (info := get_runtime().execution_info) is None:
        raise GateError("The gate works only inside a running graph.")
    return info


def own_graph() -> str:
    """Names this run of the graph that the caller is a node of. It is "" for the outermost graph."""
    task, graph = _inner_task.get()
    return graph if task == execution().checkpoint_ns else execution().checkpoint_ns.rpartition("|")[0]


@contextmanager
def as_node_of(graph: str) -> Iterator[None]:
    """Marks a task that a node of `graph` has started for one of its calls. It is no graph of its own."""
    token = _inner_task.set((execution().checkpoint_ns, graph))
    try:
        yield
    finally:
        _inner_task.reset(token)


def thread_id() -> str | None:
    thread = compat.setting("thread_id")
    return None if thread is None else str(thread)


@dataclass
class Invocation:
    name: str = field(default_factory=lambda: f"{time.time_ns():x}{uuid4().hex[:6]}")
    logs: dict[Hashable, TurnLog] = field(default_factory=dict)
    """The turns that have been worked on during it."""
    lanes: dict[Hashable, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """Where in the outer graphs each planner last ran. See `_turns/lanes.py`."""
    siblings: dict[Hashable, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """Numbers the planners that start side by side with the same input."""
    node_runs: dict[Hashable, Any] = field(default_factory=dict)
    """What each run of a node has asked of gated functions."""
    openings: set[str] = field(default_factory=set)
    """The ids of the messages that `WriteOnce` has taken for the start of the turn."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    _results: dict[Hashable, tuple[Future[Any], asyncio.AbstractEventLoop | None]] = field(
        default_factory=dict
    )

    async def once(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Does `work` for the first task that asks. The others get its result, or try if it has failed."""
        own = Future[tuple[T, ...]]()
        while True:
            first, its_loop = self._results.setdefault(key, (own, awaiting_loop()))
            if first is own:
                break
            if not first.done():
                require_not_blocking(its_loop)
            is_ready = is_sync() or first.done()
            outcome = first.result() if is_ready else await asyncio.shield(asyncio.wrap_future(first))
            if outcome:
                return cast(T, outcome[0])
        try:
            result = await work()
        except BaseException:
            del self._results[key]
            own.set_result(())
            raise
        own.set_result((result,))
        return result


class _Invocations:
    """LangGraph hands one `RunControl` down to everything that runs during an `invoke`, so that names it.

    No hook tells when the outermost `invoke` ends, and a `RunControl` takes no weak reference. So an entry
    is dropped once this table alone refers to its control. Nothing is dropped for its age, or under load.
    """

    def __init__(self) -> None:
        self._table: dict[object, Invocation] = {}
        self._sweep_at = 0
        self._lock = threading.Lock()

    def get(self, control: object) -> Invocation:
        with self._lock:
            if control not in self._table:
                if len(self._table) >= self._sweep_at:
                    self.sweep()
                self._table[control] = Invocation()
            return self._table[control]

    def sweep(self) -> None:
        self._table[object()] = Invocation()  # Nobody else refers to this key, so it has the lowest count.
        counts = [sys.getrefcount(control) for control in self._table]
        in_use = [count > counts[-1] for count in counts]
        self._table = dict(compress(self._table.items(), in_use))
        self._sweep_at = 2 * len(self._table)


_invocations = _Invocations()
_open_logs: WeakValueDictionary[Hashable, TurnLog] = WeakValueDictionary()
_open_logs_lock = threading.Lock()


def invocation() -> Invocation:
    return _invocations.get(get_runtime().control or object())


def journal_of(turn_id: str | None, *, is_inner: bool) -> Journal | None:
    """Only the turns of planners outside any worker follow one another, so the rest are kept apart."""
    saver, thread = compat.checkpointer(), thread_id()
    if saver is None or thread is None:
        return None
    return Journal(saver, thread, f"{KEY}_inner" if is_inner else KEY, turn_id)


async def newest_heading() -> Stored:
    """The first entry in the journal of the thread's newest turn. Inside a worker there is none."""
    journal = None if current_worker() else journal_of(None, is_inner=False)
    return next((entry for entry in await journal.read() if "record" in entry), {}) if journal else {}


def log_for(turn: Turn, depth: int, journal: Journal | None) -> TurnLog:
    """The turn's log. Two calls of `invoke` that are at work on one saved turn share it."""
    log = TurnLog(turn, thread_id(), depth, journal)
    if journal is None:
        return log
    with _open_logs_lock:
        return _open_logs.setdefault((id(journal.saver), log.thread, journal.turn_id, depth), log)
