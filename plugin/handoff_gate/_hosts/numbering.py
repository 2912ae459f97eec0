"""Keeps a gated function's interrupts, subgraphs and tasks its own when its node runs again.

LangGraph numbers these in the order in which a node reaches them, and finds what it has saved by that
number. On a resume the gate returns a finished call without running it. The next call would then draw the
numbers of that one, and so get another job's approval or another worker's checkpoint. So each attempt notes
its numbers, and they are kept for its job.
"""

from collections.abc import Callable, Sequence

from langgraph.types import interrupt

from handoff_gate._base.compat import INTERRUPT_COUNTER, node_counters, replace_node_counter
from handoff_gate._turns.invocation import execution
from handoff_gate._worker import current_worker, workers_from
from handoff_gate_rules.attempts import Attempt


class _Counter:
    """Stands in for one of LangGraph's counters during one run of a node."""

    def __init__(self, name: str, count: Callable[[], int]) -> None:
        self._note, self._count = f"{name}/{execution().task_id}", count
        self._jobs: set[str] = set()
        self._kept_for: dict[int, str | None] = {}
        """The numbers from earlier runs, each with its job until it has been drawn again."""

    def keep(self, job: str, tries: Sequence[Attempt]) -> None:
        if job not in self._jobs:
            self._jobs.add(job)
            self._kept_for |= dict.fromkeys(self._numbers_of(tries), job)

    def use_up(self, tries: Sequence[Attempt]) -> list[int]:
        numbers = [number for number in self._numbers_of(tries) if self._kept_for.get(number)]
        self._kept_for |= dict.fromkeys(numbers)
        return numbers

    def __call__(self) -> int:
        around = workers_from(current_worker())
        running = [worker.attempt for worker in around if worker.attempt.job_or_goal in self._jobs]
        own = [number for number, job in self._kept_for.items() if running and job == running[0].job_or_goal]
        number = min(own) if own else next(n for n in iter(self._count, None) if n not in self._kept_for)
        if own:
            self._kept_for[number] = None
        for attempt in running:
            attempt.notes[self._note] = sorted({*self._numbers_of([attempt]), number})
        return number

    def _numbers_of(self, tries: Sequence[Attempt]) -> list[int]:
        return sorted({number for attempt in tries for number in attempt.notes.get(self._note, ())})


def keep_numbers(asked: Attempt, tries: Sequence[Attempt]) -> None:
    """Sets aside the numbers that the job's tries drew in earlier runs of the node."""
    for counter in _counters().values():
        counter.keep(asked.job_or_goal, tries)


def skip_numbers(asked: Attempt, tries: Sequence[Attempt]) -> None:
    """The call was answered without running, so no later call may draw the numbers of its ended tries."""
    for name, counter in _counters().items():
        numbers = counter.use_up([attempt for attempt in tries if attempt.reason != "paused"])
        # It is `interrupt` that saves a person's answer, and the last run may have died before that held.
        for number in numbers if name == INTERRUPT_COUNTER else ():
            replace_node_counter(name, iter([number]).__next__)
            try:
                interrupt(asked.goal)
            finally:
                replace_node_counter(name, counter)


def _counters() -> dict[str, _Counter]:
    counters = {}
    for name, counter in node_counters().items():
        counters[name] = counter if isinstance(counter, _Counter) else _Counter(name, counter)
        replace_node_counter(name, counters[name])
    return counters
