"""Starts a job's worker under a claim, or takes the result of whoever held the claim first."""

from asyncio import CancelledError
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.types import Command

from handoff_gate import _wording
from handoff_gate._attempt import Attempt, Proceed, reply
from handoff_gate._claims import Claims, Memory, RunMemory, Store
from handoff_gate._errors import GateError
from handoff_gate._jobs import Jobs
from handoff_gate._journal import Journal, current_journal
from handoff_gate._outputs import Output, as_json, parts, targets, with_answer, with_update, without_messages
from handoff_gate._record import Entry
from handoff_gate._results import Accept
from handoff_gate._runs import execution
from handoff_gate._used_tools import ToolWatcher


@dataclass(frozen=True, kw_only=True)
class Launcher:
    jobs: Jobs
    accept: Accept | None
    ledger: Store | None
    relaunches_unknown: bool
    memory: Memory = field(default_factory=Memory)

    async def launch(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
        work = self._under_claim(attempt, proceed, call)
        # A thread cannot be cancelled. Its claim is held until it ends, so that a retry waits for it.
        return await (attempt.mode.uncancellable(work) if attempt.runs_in_thread else work)

    async def _under_claim(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
        with self.memory.using(attempt.record.id) as memory:
            journal = self._journal(attempt, memory)
            key = as_json(["job", sorted(self.jobs.tools), attempt.job])
            async with journal.claims.hold(key, attempt.mode, take_over=self.relaunches_unknown) as claim:
                if claim.status == "unknown":
                    return attempt.answer("outcome_unknown", _wording.OUTCOME_UNKNOWN)
                if claim.status == "done":
                    return self._recover(attempt, claim.value)
                try:
                    with journal.open():
                        output, entry = await self._work(attempt, proceed, call)
                except CancelledError:
                    if attempt.runs_in_thread:  # the event loop is closing, and the thread works on unseen
                        memory.jobs_done.add(attempt.job)
                        claim.status = "unknown"
                    raise
                attempt.record.writes.update(memory.writes)
                if entry.reason == "succeeded":
                    memory.jobs_done.add(attempt.job)
                    claim.status = "done"
                    claim.value = {"call_id": call["id"], "entry": dict(vars(entry)), "output": output}
                return output

    def _journal(self, attempt: Attempt, memory: RunMemory) -> Journal:
        record, outer = attempt.record, current_journal()
        depth = outer.depth + 1 if outer else 0  # a planner inside a worker must not wait for that worker
        claims = Claims(memory, str(depth))
        if self.ledger:
            claims = Claims(self.ledger, as_json([required_thread(), record.turn or record.id, depth]))
        memory.writes.update(record.writes)
        return Journal(claims, memory.writes, attempt.known, depth)

    async def _work(self, attempt: Attempt, proceed: Proceed, call: ToolCall) -> tuple[Output, Entry]:
        watcher = ToolWatcher(call, attempt.known)
        for companion in reversed(attempt.deferred):
            proceed = partial(companion, attempt, proceed)
        with watcher.watching() if self.accept else nullcontext():
            output = await proceed(call)
        if attempt.entry:  # a companion refused it
            return output, attempt.entry

        entry = attempt.conclude(output, call, self.accept, watcher.names)
        if entry.reason == "rejected":
            entry = attempt.entry = replace(entry, content=_wording.rejected(entry.content))
            output = with_answer(output, call, partial(_as_error, entry=entry))
        if attempt.host == "node" and entry.reason != "handed_off":
            goto = [name for part in parts(output) for name in _targets(part) if isinstance(name, str)]
            entry = attempt.entry = replace(entry, goto=goto)
        return output, entry

    def _recover(self, attempt: Attempt, saved: dict[str, Any]) -> Output:
        """The work is done and this state does not know it: another process did it, or a crash lost it."""
        first, output = Entry(**saved["entry"]), saved["output"]
        attempt.decide("recovered", goal=first.goal, content=first.content, goto=first.goto)
        is_same_step = first.step == attempt.step
        if output is not None and is_same_step and saved["call_id"] == attempt.call["id"]:
            return output
        answer = reply(attempt.call, "recovered", self.jobs.replay(attempt.record, first))
        if output is None or is_same_step:  # in one step, the task that did the work applies its update
            return Command(update={"messages": [answer]}, goto=first.goto)
        update = {key: value for part in parts(output) for key, value in without_messages(part).items()}
        goto = [target for part in parts(output) for target in _targets(part)]
        return with_update(Command(update=update, goto=goto), {}, [answer])


def required_thread() -> str:
    if (thread := execution().thread_id) is None:
        raise GateError('ledger= tells requests apart by thread. Pass {"configurable": {"thread_id": ...}}.')
    return str(thread)


def _targets(part: Any) -> list[Any]:
    return targets(part) if isinstance(part, Command) else []


def _as_error(answer: ToolMessage, entry: Entry) -> ToolMessage:
    return answer.model_copy(update={"content": entry.content, "status": "error"})
