"""A limit on a run's workers that, unlike a limit on calls, a failure does not use up."""

from langchain_core.messages import ToolCall

from handoff_gate import _wording
from handoff_gate._attempt import Attempt, Proceed
from handoff_gate._errors import require_at_least
from handoff_gate._events import Listener
from handoff_gate._guard import RecordingGuard
from handoff_gate._handoffs import settle_handoffs
from handoff_gate._outputs import Output


class WorkerCap(RecordingGuard):
    """Refuses a spawn once `limit` workers of the run are running or have succeeded.

    A failed worker frees its place. Beside a gate, in either order, it sees only what the gate lets through.

    Args:
        tools: The names of the tools that launch a worker. They share the limit.
        limit: The most workers in one run.
        on_event: Called with a `GateEvent` at the end of each attempt.
    """

    def __init__(self, *tools: str, limit: int = 1, on_event: Listener | None = None) -> None:
        super().__init__(*tools, on_event=on_event)
        require_at_least(1, limit=limit)
        self._limit = limit

    async def _admit(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
        if not attempt.gate:
            settle_handoffs(attempt.record, self._names, attempt.messages, accept=None)
        succeeded = sum(entry.succeeded for entry in attempt.record.entries(self._names))
        # Places go by order in the message, so that every task of the step agrees, also after a resume.
        running = sum(c["name"] in self._names and c["id"] not in attempt.held for c in attempt.ahead)
        if succeeded + running >= self._limit:
            return attempt.answer("worker_cap", _wording.cap_reached(self._limit))
        return await proceed(call)
