"""The one way that every call goes, in every host: decide, claim, run, record, report. Start at `handle`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from langgraph.errors import GraphBubbleUp, ParentCommand

from handoff_gate._base.errors import LedgerError
from handoff_gate._base.formats import dump_output
from handoff_gate._base.mode import sleep, uncancellable, waits
from handoff_gate._base.outputs import Output, reply
from handoff_gate._callbacks import watching
from handoff_gate._claims.shared import Look
from handoff_gate._pipeline.answers import Outcome, answer_instead
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._pipeline.results import note_result
from handoff_gate._pipeline.same_job import ask_same_job
from handoff_gate._worker import Worker, WriteStopped
from handoff_gate_rules.attempts import Attempt, State
from handoff_gate_rules.launches import Decision, Hold, Launch, Refuse, Return, Wait, decide
from handoff_gate_rules.results import mentions_a_timeout
from handoff_gate_rules.writes import is_known_to_be_done

Work = Callable[[], Awaitable[Output]]


async def handle(call: GatedCall, work: Work) -> Outcome:
    """Runs the worker or answers in its place, and reports that in one event, also if the worker raises."""
    try:
        # A thread cannot be cancelled. Its attempt stays open until it ends, so that a retry waits for it.
        acting = _observe(call, work) if call.options.observes else _decide_and_act(call, work)
        outcome = await (uncancellable(acting) if call.runs_in_thread else acting)
    except GraphBubbleUp:  # This is a pause, and the attempt goes on after the resume.
        raise
    except BaseException as error:
        if attempt := call.log.last_try(call.asked.key):  # Its worker may succeed all the same.
            attempt.is_undelivered = call.has_started and not isinstance(error, Exception)
        ending: State = "raised" if isinstance(error, Exception) else "cancelled"
        await call.report(call.asked, ending if call.has_started else "gate_error")
        raise
    if outcome.reported_as != "twin":  # A twin is reported when the call that runs has ended.
        await call.report(outcome.attempt, outcome.reported_as)
    return outcome


async def _decide_and_act(call: GatedCall, work: Work) -> Outcome:
    """Decides again for as long as another task or process is busy with what may be the same job."""
    pauses, is_cleared = waits(), False
    while True:
        look = await _look_at_ledger(call)
        # Deciding and marking the attempt as running is one step, so no two tasks both find the job free.
        with call.log.lock:
            decision = _decide(call, look)
            if isinstance(decision, Hold) and decision.otherwise and is_cleared:
                decision = decision.otherwise
            attempt = _begin(call, decision) if isinstance(decision, Launch) else None
        decision = await ask_same_job(call, decision)
        if not isinstance(decision, Launch | Wait):
            return await answer_instead(call, decision)
        if isinstance(decision, Launch):
            if attempt is None:  # `same_job=` has cleared the hold, and the turn may have moved on since.
                is_cleared = True
                continue
            if outcome := await _claim_and_run(call, attempt, decision, look, work):
                return outcome
        await sleep(next(pauses))


async def _observe(call: GatedCall, work: Work) -> Outcome:
    """Runs the worker whatever the decision, and reports the decision."""
    with call.log.lock:
        decision = call.step.plan.get(call.place)
    decision = await ask_same_job(call, decision)
    launch = decision if isinstance(decision, Launch) else Launch()
    with call.log.lock:
        attempt = _begin(call, launch)
    outcome = await _claim_and_run(call, attempt, launch, Look(), work)
    assert outcome, "An observing gate has no ledger."
    if isinstance(decision, Hold | Refuse):
        return replace(outcome, reported_as=decision.reason)
    if decision is not launch:
        return replace(outcome, reported_as="duplicate" if decision else "invalid_call")
    return outcome


async def _look_at_ledger(call: GatedCall) -> Look:
    options, log = call.options, call.log
    if options.ledger is None:
        return Look()
    try:
        return await log.claims(options.ledger).look(options.claim_key(call.asked.job), call.asked)
    except LedgerError:  # No worker can start, but a result that is at hand can still be returned.
        with log.lock:
            if options.rules and isinstance(decide(log.history, call.asked, options.rules), Return):
                return Look(is_blind=True)
        raise


def _decide(call: GatedCall, look: Look) -> Decision | None:
    """None means that `job=` could not tell which job the call is."""
    step, rules = call.step, call.options.rules
    call.log.claims(call.options.ledger).absorb(look)
    planned = step.plan.get(call.place) if len(step.asked) > 1 or step.errors or rules is None else Wait()
    if rules is None or not isinstance(planned, Launch | Wait):
        return planned
    # The plan weighs a message's calls against one another. It ignores any earlier try of this one.
    current = decide(call.log.history, call.asked, rules)
    return planned if isinstance(planned, Launch) and isinstance(current, Launch) else current


def _begin(call: GatedCall, launch: Launch) -> Attempt:
    """The running attempt. A worker that resumes after a pause goes on under its earlier one."""
    asked, log = call.asked, call.log
    for attempt in log.history.of_goal(asked):
        if attempt.reason == "paused" and (attempt.step, attempt.job) == (asked.step, asked.job):
            attempt.reason = "running"
            return attempt
    attempt = log.next_try(asked)
    attempt.reason, attempt.origin = "running", launch.origin
    attempt.answers = launch.answers.fingerprint if launch.answers else ""
    log.add(attempt)
    return attempt


async def _claim_and_run(
    call: GatedCall, attempt: Attempt, launch: Launch, look: Look, work: Work
) -> Outcome | None:
    """Gives None if another process has claimed something since `look`, so that the call is decided again."""
    options, log, worker = call.options, call.log, None
    was_paused = "conduct" in attempt.notes
    try:
        key = options.claim_key(attempt.job, attempt.fingerprint, launch.rerun)
        if not await log.claims(options.ledger).claim(key, attempt, attempt, look):
            return None
        worker = Worker(log, options, attempt, launch, call.tool_call, call.planners_messages)
        await log.save(attempt)
        return Outcome(attempt, await _run(call, worker, work), attempt.reason)
    finally:
        if attempt.reason == "running":  # The worker never started.
            attempt.reason = "paused" if was_paused else "withdrawn"
        if worker:
            await _record(call, worker)


async def _record(call: GatedCall, worker: Worker) -> None:
    """Saves how the attempt has ended, closes its claims, and reports the writes that were stopped."""
    attempt, log = worker.attempt, call.log
    if attempt.reason == "paused":
        worker.note_pause()
    elif attempt.stopped and not call.options.observes:
        attempt.is_lost = not (attempt.succeeded and is_known_to_be_done(attempt.stopped, log.history))
    attempt.is_lost |= attempt.blocked
    await worker.end_open_writes()
    value = {"content": attempt.content, "output": dump_output(attempt.output)}
    await log.claims(call.options.ledger).close(attempt, attempt, value)
    if call.host in ("node", "function") and attempt.succeeded:  # Text alone would not restore its result.
        await log.save(attempt, also=("content", "output"))
    elif call.host != "agent" or "handoff" in attempt.notes:
        await log.save(attempt, also=["content"])
    else:  # Other middleware may yet redact the result, so an agent saves it as the history has it.
        await log.save(attempt)
    for stop in attempt.stopped if attempt.reason != "paused" else ():
        await call.report(attempt, "repeated_write", stop.tool)


async def _run(call: GatedCall, worker: Worker, work: Work) -> Output:
    """Runs the worker, and notes in its attempt how it ended and what it did."""
    attempt = worker.attempt
    call.has_started = True
    try:
        with watching(worker):
            output = await work()
    except ParentCommand as leaving:  # A subgraph has finished, with a command for this graph.
        output = replace(leaving.args[0], graph=None)
    except (
        WriteStopped
    ) as stop:  # Nothing in the worker made an answer of this, or it kept sending the write.
        output = reply(call.tool_call, "failed", stop.message)
    except GraphBubbleUp:
        attempt.reason = "paused"
        raise
    except BaseException as error:
        _note_exception(call, worker, error)
        raise

    return note_result(call, worker, output)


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
