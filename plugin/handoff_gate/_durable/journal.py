"""What a gate gives to the code inside its worker: `WriteOnce` and `idempotency_key()`."""

import json
import threading
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from handoff_gate._durable.claims import Claims
from handoff_gate._errors import GateError
from handoff_gate._record import digest


@dataclass
class Journal:
    """One launch's view of the run's writes.

    Equal writes are numbered within each worker, so a worker's second stands for an earlier worker's second.
    """

    claims: Claims
    done: dict[str, dict[str, Any]]
    """The run's completed writes, by slot."""
    known: Callable[[], Collection[str]]
    """Gives the ids of the planner's messages."""
    depth: int
    job: str
    """Names the job, in the same way for each of its retries."""
    covered: set[str] = field(default_factory=set)
    """The tools that a `WriteOnce` has made safe to call again."""
    _taken: dict[str, str] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __enter__(self) -> None:
        self._token = _journal.set(self)

    def __exit__(self, *_: object) -> None:
        _journal.reset(self._token)

    def take_slot(self, write: str, call: str, made: Collection[str], siblings: Collection[str]) -> str:
        """The slot for a write. Calls are named by their `attempt_key`.

        Args:
            write: What is written.
            call: The call that writes it.
            made: The calls with which the worker's history shows that it has written the same.
            siblings: The other calls in the same message, which may have been done before a pause.
        """
        with self._lock:
            before_pause = len(set(made) - set(self._taken.values()))
            slots = (f"{write}#{number}" for number in count(before_pause))
            slot = next(
                slot
                for slot in slots
                if slot not in self._taken and self.done.get(slot, {}).get("call") not in siblings
            )
            self._taken[slot] = call
            return slot

    def give_back(self, slot: str) -> None:
        with self._lock:
            del self._taken[slot]


_journal: ContextVar[Journal | None] = ContextVar("handoff_gate_journal", default=None)


def current_journal() -> Journal | None:
    return _journal.get()


def idempotency_key(*parts: object) -> str:
    """A key for the job that the calling tool works on, to pass to an API that takes one.

    It is the same across the job's retries, resumes and processes. A job that makes several writes tells
    them apart with `parts`, such as the payee.
    """
    if (journal := current_journal()) is None:
        raise GateError("idempotency_key() works only inside a worker that a HandoffGate launched.")
    return digest(json.dumps([journal.claims.scope.name, journal.job, *map(str, parts)]), 32)
