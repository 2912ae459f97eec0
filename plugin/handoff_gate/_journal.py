"""What a gate gives the `WriteOnce` inside its worker."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from handoff_gate._claims import Claims


@dataclass
class Journal:
    """One launch's view of the run's writes.

    Equal writes are numbered within each worker, so a worker's second stands for an earlier worker's second.
    """

    claims: Claims
    done: dict[str, dict[str, Any]]
    """The run's completed writes, by slot."""
    known: Collection[str]
    """The ids of the planner's messages."""
    depth: int
    _taken: dict[str, str] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def open(self) -> Iterator[None]:
        token = _journal.set(self)
        try:
            yield
        finally:
            _journal.reset(token)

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
