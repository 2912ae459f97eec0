"""Keeps a gated function's interrupts, subgraphs and tasks its own when its node runs again.

LangGraph numbers these in the order in which a node reaches them, and finds what it has saved by that
number. On a resume the gate returns a finished call without running it. The next call would then draw the
numbers of that one, and so get another job's approval or another worker's checkpoint. So each attempt notes
its numbers, and they are kept for it.
"""

from collections.abc import Callable, Sequence

from handoff_gate._base.compat import node_counters, replace_node_counter
from handoff_gate._worker import workers
from handoff_gate_rules.attempts import Attempt


class _Counter:
    """Stands in for one of LangGraph's counters during one run of a node."""

    def __init__(self, name: str, count: Callable[[], int]) -> None:
        self._name, self._count = name, count
        self._jobs: set[tuple[str, str]] = set()
        self._kept_for: dict[int, tuple[str, str] | None] = {}

    def keep(self, asked: Attempt, tries: Sequence[Attempt]) -> None:
        if (job := _job(asked)) not in self._jobs:
            self._jobs.add(job)
            self._kept_for |= {number: job for each in tries for number in each.notes.get(self._name, ())}

    def __call__(self) -> int:
        running = [worker.attempt for worker in workers() if _job(worker.attempt) in self._jobs]
        own = [number for number, job in self._kept_for.items() if running and job == _job(running[0])]
        number = min(own) if own else next(n for n in iter(self._count, None) if n not in self._kept_for)
        if own:
            self._kept_for[number] = None
        for attempt in running:
            attempt.notes[self._name] = sorted({*attempt.notes.get(self._name, ()), number})
        return number


def keep_numbers(asked: Attempt, earlier: Sequence[Attempt]) -> None:
    """Sets aside the numbers that this call drew in an earlier run of the node."""
    for name, counter in node_counters().items():
        if not isinstance(counter, _Counter):
            replace_node_counter(name, counter := _Counter(name, counter))
        counter.keep(asked, [each for each in earlier if each.step == asked.step])


def _job(attempt: Attempt) -> tuple[str, str]:
    return attempt.step, attempt.fingerprint
