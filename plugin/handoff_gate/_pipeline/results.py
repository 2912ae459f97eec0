"""Reads what a worker returned, and adds to it what the planner must know."""

from langchain_core.messages import BaseMessage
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
    targets,
    with_answer,
    with_note,
)
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._worker import Worker
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.results import Ending, ending_of_fields, is_failure


def note_result(call: GatedCall, worker: Worker, output: Output) -> Output:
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
