"""Claims: whoever holds one does the work, and everyone else waits for its result.

The claims are kept in a ledger if there is one, and otherwise in this process.
"""

import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Any, Literal, Protocol, TypeVar

from handoff_gate._mode import Mode
from handoff_gate._record import Entry, Stored

T = TypeVar("T")
Status = Literal["mine", "running", "done", "unknown"]

REMEMBERED_RUNS = 128
_FIRST_WAIT, _LONGEST_WAIT = 0.01, 0.5


@dataclass(frozen=True)
class Scope:
    """The run that a claim belongs to."""

    name: str
    thread: str | None = None
    turn: str | None = None
    name_in_version_1: str | None = None


@dataclass(frozen=True)
class Row:
    """A claim as a store lists it."""

    id: str
    status: Status
    note: Stored
    """What its holder said that the work is. It is empty for a claim that version 1 stored."""


class Store(Protocol):
    def claim(self, scope: Scope, key: str, owner: str, note: Stored, take_over: bool) -> tuple[Status, Any]:
        """Takes a free key, or with `take_over` an unknown one. A key that is done comes with its value."""

    def close(self, scope: Scope, key: str, owner: str, claim: "Claim") -> None:
        """Ends a claim that `owner` holds. One that is still "mine" is freed: the work did not happen."""

    def rows(self, scope: Scope, old_keys: Sequence[str]) -> list[Row]:
        """The run's claims, and any that version 1 stored under `old_keys`."""

    def value(self, row: Row) -> Any:
        """The value of a claim that is done."""


@dataclass
class Claim:
    """The holder sets these to say how the work ended."""

    note: Stored
    status: Status = "running"
    value: Any = None


@dataclass(frozen=True)
class Claims:
    """One run's keys in a store."""

    store: Store
    scope: Scope

    @asynccontextmanager
    async def hold(
        self, key: str, note: Stored, mode: Mode, *, take_over: bool = False
    ) -> AsyncIterator[Claim]:
        """Waits while another holds the key."""
        owner, claim = token_hex(16), Claim(note)
        # Whoever comes second, the thread that takes the claim or a caller that was cancelled, closes it.
        arrived = threading.Lock()

        def close() -> None:
            self.store.close(self.scope, key, owner, claim)

        def take() -> None:
            claim.status, claim.value = self.store.claim(self.scope, key, owner, note, take_over)
            if claim.status == "mine" and not arrived.acquire(blocking=False):
                close()

        try:
            for wait in waits():
                await self._call(take, mode)
                if claim.status != "running":
                    break
                await mode.sleep(wait)
            yield claim
        finally:
            if not arrived.acquire(blocking=False):
                await self._call(close, mode)

    async def rows(self, old_keys: Sequence[str], mode: Mode) -> list[Row]:
        return await self._call(partial(self.store.rows, self.scope, old_keys), mode)

    async def value(self, row: Row, mode: Mode) -> Any:
        return await self._call(partial(self.store.value, row), mode)

    async def _call(self, function: Callable[[], T], mode: Mode) -> T:
        return function() if isinstance(self.store, RunMemory) else await mode.blocking(function)


def waits() -> Iterator[float]:
    wait = _FIRST_WAIT
    while True:
        yield wait
        wait = min(2 * wait, _LONGEST_WAIT)


@dataclass
class RunMemory:
    """What this process knows of a run and no checkpoint may hold yet. The store when there is no ledger."""

    unsaved: dict[str, Entry] = field(default_factory=dict)
    """The attempts that are not yet in the graph's state."""
    shown: dict[str, Entry] = field(default_factory=dict)
    """Attempts with their goals and results as the planner saw them, in case the history is trimmed."""
    results: dict[str, Any] = field(default_factory=dict)
    """What each attempt at a gated function returned."""
    writes: dict[str, Stored] = field(default_factory=dict)
    streak: Any = None
    """While there is one, it knows the run in place of the fields above. See `_hosts/streak.py`."""
    users: int = 0
    _claims: dict[str, Claim] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def claim(self, scope: Scope, key: str, owner: str, note: Stored, take_over: bool) -> tuple[Status, Any]:
        with self._lock:
            taken = self._claims.get(key)
            if taken and not (take_over and taken.status == "unknown"):
                return taken.status, taken.value
            self._claims[key] = Claim(note)
            return "mine", None

    def close(self, scope: Scope, key: str, owner: str, claim: Claim) -> None:
        with self._lock:
            if claim.status == "mine":
                del self._claims[key]
            else:
                self._claims[key] = claim

    def rows(self, scope: Scope, old_keys: Sequence[str]) -> list[Row]:
        return [Row(key, claim.status, claim.note) for key, claim in self._claims.copy().items()]

    def value(self, row: Row) -> Any:
        return self._claims.get(row.id, Claim({})).value

    def forget_results(self, is_saved: Callable[[Stored], bool]) -> None:
        """Drops the finished claims whose note `is_saved` accepts."""
        with self._lock:
            self._claims = {
                k: c for k, c in self._claims.items() if c.status != "done" or not is_saved(c.note)
            }

    @property
    def is_empty(self) -> bool:
        return not (self._claims or self.writes or self.unsaved or self.shown)


class Memory:
    """The runs in progress, and the last few whose end has not been seen."""

    def __init__(self, most_idle: int = REMEMBERED_RUNS) -> None:
        self._most_idle = most_idle
        self._runs: OrderedDict[str, RunMemory] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Memory"], tuple[int]]:
        """A copied or pickled gate starts with none."""
        return Memory, (self._most_idle,)

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._runs

    @contextmanager
    def using(self, run_id: str) -> Iterator[RunMemory]:
        """The run's memory, with all that a streak knew written into it."""
        run = self.enter(run_id)
        try:
            if streak := run.streak:
                streak.end()
            yield run
        finally:
            self.leave(run_id)

    def enter(self, run_id: str, new: RunMemory | None = None) -> RunMemory:
        """The run's memory, or `new` if it has none. It is kept at least until `leave` is called."""
        with self._lock:
            run = self._runs.get(run_id) or self._runs.setdefault(run_id, new or RunMemory())
            self._runs.move_to_end(run_id)
            run.users += 1
        return run

    def leave(self, run_id: str) -> None:
        with self._lock:
            run = self._runs[run_id]
            run.users -= 1
            if not (run.users or run.streak) and run.is_empty:
                del self._runs[run_id]
            if len(self._runs) > self._most_idle:
                idle = [key for key, each in self._runs.items() if not each.users]
                for old in idle[: -self._most_idle]:
                    del self._runs[old]
