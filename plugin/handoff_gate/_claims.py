"""Claims: whoever holds one does the work, and everyone else waits for its result."""

import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, TypeVar
from uuid import uuid4

from handoff_gate._mode import Mode
from handoff_gate._record import Record

T = TypeVar("T")
Status = Literal["mine", "busy", "done", "unknown"]

REMEMBERED_RUNS = 128
_FIRST_WAIT, _LONGEST_WAIT = 0.01, 0.5


class Store(Protocol):
    def claim(self, key: str, owner: str, take_over: bool) -> tuple[Status, Any]:
        """Takes a free key, or with `take_over` an unknown one. A key that is done comes with its value."""

    def complete(self, key: str, owner: str, value: Any) -> None: ...

    def release(self, key: str, owner: str) -> None:
        """Frees the key, if `owner` holds it: the work did not happen."""

    def abandon(self, key: str, owner: str) -> None:
        """Leaves the key's outcome unknown."""


@dataclass
class Claim:
    status: Status = "busy"
    value: Any = None
    """The result of a key that is done. The holder sets this and `status` to say how the work ended."""


@dataclass(frozen=True)
class Claims:
    """One run's keys in a store."""

    store: Store
    scope: str

    @asynccontextmanager
    async def hold(self, key: str, mode: Mode, *, take_over: bool = False) -> AsyncIterator[Claim]:
        """Waits while another holds the key. A claim that is still "mine" at the end is released."""
        key, owner, claim, wait = f"{self.scope}\n{key}", uuid4().hex, Claim(), _FIRST_WAIT
        is_mine = False

        def take() -> None:
            nonlocal is_mine
            claim.status, claim.value = self.store.claim(key, owner, take_over)
            is_mine = claim.status == "mine"

        try:
            await self._call(take, mode)
            while claim.status == "busy":
                await mode.sleep(wait)
                wait = min(2 * wait, _LONGEST_WAIT)
                await self._call(take, mode)
            yield claim
        finally:
            if is_mine and claim.status == "done":
                await self._call(partial(self.store.complete, key, owner, claim.value), mode)
            elif is_mine:
                end = self.store.abandon if claim.status == "unknown" else self.store.release
                await self._call(partial(end, key, owner), mode)

    async def _call(self, function: Callable[[], T], mode: Mode) -> T:
        return function() if isinstance(self.store, RunMemory) else await mode.blocking(function)


@dataclass
class RunMemory:
    """What this process knows of a run and no checkpoint may hold yet. The store when there is no ledger."""

    writes: dict[str, dict[str, Any]] = field(default_factory=dict)
    jobs_done: set[str] = field(default_factory=set)
    """Those that may be done too."""
    users: int = 0
    _keys: dict[str, tuple[Status, Any]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def claim(self, key: str, owner: str, take_over: bool) -> tuple[Status, Any]:
        with self._lock:
            if key in self._keys:
                return self._keys[key]
            self._keys[key] = "busy", None
            return "mine", None

    def complete(self, key: str, owner: str, value: Any) -> None:
        self._keys[key] = "done", value

    def release(self, key: str, owner: str) -> None:
        del self._keys[key]

    def abandon(self, key: str, owner: str) -> None:
        self._keys[key] = "unknown", None

    @property
    def is_empty(self) -> bool:
        return not (self._keys or self.writes or self.jobs_done)


class Memory:
    """The runs in progress, and the last few whose record is not known to be saved."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, RunMemory] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Memory"], tuple[()]]:
        """A copied or pickled gate starts with none."""
        return Memory, ()

    @contextmanager
    def using(self, run_id: str) -> Iterator[RunMemory]:
        with self._lock:
            run = self._runs.setdefault(run_id, RunMemory())
            self._runs.move_to_end(run_id)
            run.users += 1
        try:
            yield run
        finally:
            with self._lock:
                run.users -= 1
                if not run.users and run.is_empty:
                    del self._runs[run_id]
                for old in [key for key, each in self._runs.items() if not each.users][:-REMEMBERED_RUNS]:
                    del self._runs[old]

    def writes(self, run_id: str) -> dict[str, dict[str, Any]]:
        run = self._runs.get(run_id)
        return dict(run.writes) if run else {}

    def forget(self, record: Record) -> None:
        """Drops the run if its record says as much. A worker that outlived a timeout is known only here."""
        with self._lock:
            if (run := self._runs.get(record.id)) is None or run.users:
                return
            recorded = {entry.job for entry in record.attempts.values() if entry.succeeded}
            if run.jobs_done <= recorded and run.writes.keys() <= record.writes.keys():
                del self._runs[record.id]
