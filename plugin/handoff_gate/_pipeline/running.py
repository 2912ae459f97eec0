"""Runs a worker, judges what it returns, and adds to that what the planner must know."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from langchain_core.messages import BaseMessage
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command

from handoff_gate._base import wording
from handoff_gate._base.formats import text_of
from handoff_gate._base.judging import ending_in, judge
from handoff_gate._base.outputs import (
    Output,
    answer_in,
    bookmark,
    handoff_in,
    other_updates,
    reply,
    targets,
    with_answer,
    with_note,
)
from handoff_gate._callbacks import watching
from handoff_gate._pipeline.answers import Outcome
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._worker import Worker, WriteStopped
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.launches import Launch
from handoff_gate_rules.results import Ending, ending_of_fields, is_failure, mentions_a_timeout
from handoff_gate_rules.writes import is_known_to_be_done

Work = Callable[[], Awaitable[Output]]


async def run_worker(call: GatedCall, attempt: Attempt, launch: Launch, work: Work) -> Outcome:
    """The attempt is saved before the worker starts, and again however it ends."""
    was_paused = "conduct" in attempt.notes
    worker = Worker(call.log, call.options, attempt, launch, call.tool_call, call.planners_messages)
    try:
        await call.log.save(attempt)
        output = await _run(call, worker, work)
        output = _note_result(call, worker, output)
    finally:
        if attempt.reason == "running":  # It was cancelled while it was being saved, and never started.
            attempt.reason = "paused" if was_paused else "withdrawn"
        await _record(call, worker)
    return Outcome(attempt, output, attempt.reason)


async def _run(call: GatedCall, worker: Worker, work: Work) -> Output:
    call.has_started = True
    try:
        with watching(worker):
            return await work()
    except ParentCommand as leaving:  # A subgraph has finished, with a command for this graph.
        return replace(leaving.args[0], graph=None)
    except WriteStopped as stop:  # Nothing in the worker has made an answer of this.
        return reply(call.tool_call, "failed", stop.message)
    except GraphBubbleUp:
        worker.attempt.reason = "paused"
        raise
    except BaseException as error:
        _note_exception(call, worker, error)
        raise


def _note_exception(call: GatedCall, worker: Worker, error: BaseException) -> None:
    attempt = worker.attempt
    with call.log.lock:
        attempt.reason = "raised" if isinstance(error, Exception) else "cancelled"
        call.log.is_planning = False
        worker.sum_up(is_cut_short=mentions_a_timeout(type(error).__name__))
        may_go_on = call.runs_in_thread and isinstance(error, asyncio.CancelledError)
        # A further try goes on from the worker's own checkpoint, so it may not have asked its model yet.
        tries = call.log.tries(attempt.call_key)
        is_agent = worker.conduct.model_calls or any("is_agent" in each.notes for each in tries)
        if attempt.cut_off and is_agent and not (attempt.acted or may_go_on):
            # An agent that has done nothing unsafe may simply start again.
            attempt.reason, attempt.notes["is_agent"] = "withdrawn", True


def _note_result(call: GatedCall, worker: Worker, output: Output) -> Output:
    """Notes in the worker's attempt how it has ended, and gives its output as the planner is to see it."""
    attempt = worker.attempt
    # `accept=` may be slow, so a copy is judged outside the lock, and other tasks then see all of it at once.
    ended = attempt.as_try(attempt.key)
    ending = _judge(call, ended, worker, output)
    if ended.succeeded and call.on_success:
        call.on_success(ended, output)
    with call.log.lock:
        attempt.reason, attempt.content, attempt.is_pending = ended.reason, ended.content, ended.is_pending
        attempt.notes |= ended.notes
        worker.sum_up(is_cut_short=ending == "cut_short")
        attempt.output = output if call.options.observes else _as_planner_sees_it(call, attempt, output)
    return attempt.output


def _judge(call: GatedCall, attempt: Attempt, worker: Worker, output: Output) -> Ending:
    tool_call = call.tool_call
    answer = (
        output if isinstance(output, BaseMessage) else answer_in(output, tool_call, call.planners_messages)
    )
    attempt.content = answer.content
    if call.refusal:
        attempt.reason = call.refusal
        return "invalid_call"
    ending: Ending = "failed" if worker.conduct.was_declined and not worker.conduct.actions else "succeeded"
    if answer is not output:  # It is a `Command`, which may also route and write to the state.
        if (handoff := handoff_in(output)) and not (answer.text and is_failure(ending_in(answer))):
            attempt.reason, attempt.notes["handoff"] = "handed_off", bookmark(handoff, call.step.messages)
            return "succeeded"
        updates = other_updates(output)
        if updates and not answer.text.strip():  # The result is in the state, so this is no failure.
            answer = answer_in(Command(update=updates), tool_call)
        if call.host == "node":
            attempt.notes["goto"] = [name for name in targets(output) if isinstance(name, str)]
            ending = ending if is_failure(ending) else ending_of_fields(updates)
    if is_failure(ending):
        attempt.reason = "failed"
        return ending
    judged = judge(attempt, answer, tool_call, call.options.accept, worker.tools_used)
    attempt.is_pending |= ending == "pending"
    return judged


def _as_planner_sees_it(call: GatedCall, attempt: Attempt, output: Output) -> Output:
    """Tells of a rejected result, of stopped writes, and of a tool that is now closed."""
    options, tool_call = call.options, call.tool_call
    if attempt.reason == "rejected":
        output = with_answer(output, tool_call, _as_rejected)
    if attempt.stopped and attempt.content in (wording.WRITE_REPEATED, wording.WRITE_UNKNOWN):
        # What was meant for the worker has come out of it as an error, since it runs its tools by hand.
        ended = {"content": wording.WORKER_ENDED}
        output = with_answer(output, tool_call, lambda answer: answer.model_copy(update=ended))
        attempt.content = wording.WORKER_ENDED
    if attempt.stopped:
        note = wording.writes_stopped(attempt, call.log.history)
        attempt.content = f"{text_of(attempt.content)}\n\n{note}"
        output = with_answer(
            output,
            tool_call,
            lambda answer: with_note(answer, note, stopped_writes=note),
            call.planners_messages,
        )
    may_close = options.after_success == "withdraw" and attempt.reason == "succeeded"
    if may_close and options.rules and call.jobs_ahead(options.tools) >= (options.rules.follow_ups or 0):
        output = with_answer(
            output, tool_call, lambda answer: with_note(answer, wording.CLOSED, note=wording.CLOSED)
        )
    return output


def _as_rejected(answer: BaseMessage) -> BaseMessage:
    return answer.model_copy(update={"content": wording.rejected(answer.content), "status": "error"})


async def _record(call: GatedCall, worker: Worker) -> None:
    """Saves how the attempt has ended, closes its claims, and reports the writes that were stopped."""
    attempt, log = worker.attempt, call.log
    if attempt.reason == "paused":
        worker.note_pause()
    elif attempt.stopped and not call.options.observes:
        attempt.is_lost = not (attempt.succeeded and is_known_to_be_done(attempt.stopped, log.history))
    attempt.is_lost |= attempt.blocked
    await worker.end_open_writes()
    await log.claims(call.options.ledger).close(attempt)
    if call.host in ("node", "function") and attempt.succeeded:  # Text alone would not restore its result.
        await log.save(attempt, also=("content", "output"))
    elif call.host != "agent" or "handoff" in attempt.notes:
        await log.save(attempt, also=["content"])
    else:  # Other middleware may yet redact the result, so an agent saves it as the history has it.
        await log.save(attempt)
    for stop in attempt.stopped if attempt.reason != "paused" else ():
        if stop not in worker.recalled:
            await call.report(attempt, "repeated_write", stop.tool)
