"""The gate's decision on one spawn attempt."""

from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.graph import END
from langgraph.types import Command

from handoff_gate import _wording
from handoff_gate._attempt import Attempt, Proceed, reply
from handoff_gate._errors import GateError
from handoff_gate._events import log
from handoff_gate._handoffs import settle_handoffs
from handoff_gate._jobs import Assignment, Jobs
from handoff_gate._launch import Launcher
from handoff_gate._outputs import Output, messages_in
from handoff_gate._record import Entry, Record
from handoff_gate._runs import history


async def admit(launcher: Launcher, attempt: Attempt, proceed: Proceed, call: ToolCall) -> Output:
    """Of the calls in one step for one job, the first is decided, and it answers its twins.

    A lock would not do: each waiting twin would ask a human again, and run again after a crash.
    """
    record, jobs = attempt.record, launcher.jobs
    if attempt.gate and attempt.gate != jobs.tools:
        raise GateError(f"Two gates name the tool {call['name']!r}. Name each tool in one gate only.")
    # Middleware between a companion and the gate may send the same attempt through again.
    attempt.gate, attempt.started, attempt.entry, attempt.twins = jobs.tools, False, None, []
    settle_handoffs(record, jobs.tools, attempt.messages, launcher.accept)

    # Jobs come from what the model wrote, unless middleware further out sent another call to this tool.
    calls, place = list(attempt.calls), attempt.place(attempt.call)
    if calls[place]["name"] not in jobs.tools:
        calls[place] = call
    assigned = jobs.assign(record, calls)
    own = next(each for each in assigned if each.call is calls[place])
    first, *twins = (each.call for each in assigned if each.job == own.job)
    if first["id"] != call["id"]:
        attempt.is_twin = True
        return Command(update={"messages": []})

    attempt.held = _held(jobs, record, assigned)
    output = await _decide(launcher, attempt, proceed, call, own)
    assert attempt.entry
    for twin in twins:
        if twin["id"] != call["id"]:  # one with the same id is decided as a first call too
            entry, content = jobs.twin(record, attempt.entry, twin)
            attempt.twins.append((twin, entry, reply(twin, entry.reason, content)))
    for other in (each for each in assigned if attempt.is_only_task and each.job != own.job):
        entry = Entry(tool=call["name"], step=attempt.step, job=other.job, reason="worker_cap")
        attempt.twins.append((other.call, entry, reply(other.call, entry.reason, _wording.ONE_AT_A_TIME)))

    is_wasted = all(each.call["id"] in attempt.held for each in assigned)
    if attempt.host == "supervisor" and is_wasted and own is assigned[0]:
        return _stop_supervisor(jobs, attempt, output) or output
    return output


async def _decide(
    launcher: Launcher, attempt: Attempt, proceed: Proceed, call: ToolCall, own: Assignment
) -> Output:
    if own.error:
        log.warning("job= failed on a call of %s", call["name"], exc_info=own.error)
        return attempt.answer("invalid_call", _wording.no_key("job", own.error))
    attempt.job, attempt.follow_up = own.job, own.follow_up
    jobs = launcher.jobs
    if not (block := jobs.block(attempt.record, own.job)):
        return await launcher.launch(attempt, proceed, jobs.stripped(call))
    # A node that routes by `Command` has no edge out, so its stand-in must route as it did.
    earlier = attempt.record.entries(jobs.tools, own.job)
    goto = next((entry.goto for entry in reversed(earlier) if entry.succeeded or entry.failed), ())
    return Command(update={"messages": [attempt.answer(*block)]}, goto=goto)


def _held(jobs: Jobs, record: Record, assigned: Sequence[Assignment]) -> set[str | None]:
    firsts = {each.job: each for each in reversed(assigned)}.values()
    going = {each.call["id"] for each in firsts if not each.error and not jobs.block(record, each.job)}
    return {each.call["id"] for each in assigned} - going


def _stop_supervisor(jobs: Jobs, attempt: Attempt, output: Output) -> Output | None:
    """With no hook on the model, a supervisor is stopped by leaving its graph for the parent's end."""
    assert attempt.entry
    attempts = {**attempt.record.attempts, attempt.key(attempt.call): attempt.entry}
    if (ending := jobs.ending(replace(attempt.record, attempts=attempts))) is None:
        return None
    answers = [*messages_in(output), *(answer for _, _, answer in attempt.twins)]
    answered = {answer.tool_call_id for answer in answers if isinstance(answer, ToolMessage)}
    answers += [reply(c, "gate_error", _wording.RUN_ENDED) for c in attempt.calls if c["id"] not in answered]
    attempt.twins_answered = True
    messages = [*history(attempt.state), *answers, AIMessage(ending, name=attempt.messages[-1].name)]
    return Command(graph=Command.PARENT, goto=END, update={"messages": messages})
