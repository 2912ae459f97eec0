"""The one way that every call goes, in every host: decide, claim, run, record, report. Start at `handle`."""

from dataclasses import replace

from langgraph.errors import GraphBubbleUp

from handoff_gate._base.errors import LedgerError
from handoff_gate._base.mode import awaiting_loop, require_not_blocking, sleep, uncancellable, waits
from handoff_gate._claims.shared import Look
from handoff_gate._pipeline.answers import Outcome, answer_instead
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._pipeline.running import Work, run_worker
from handoff_gate._pipeline.same_job import ask_same_job
from handoff_gate_rules.attempts import Attempt, State
from handoff_gate_rules.launches import Hold, Launch, Refuse, Return, Wait, decide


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
            call.log.claims(call.options.ledger).absorb(look)
            decision = call.step.decision_on(call.place)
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
            call.log.loops[attempt.key] = awaiting_loop()
            if call.options.ledger is None or await _claim(call, attempt, decision, look):
                return await run_worker(call, attempt, decision, work)
        else:
            require_not_blocking(call.log.loops.get(decision.running.key))
        await sleep(next(pauses))


async def _observe(call: GatedCall, work: Work) -> Outcome:
    """Runs the worker whatever the decision, and reports the decision."""
    with call.log.lock:
        decision = call.step.plan[call.place]
    decision = await ask_same_job(call, decision)
    launch = decision if isinstance(decision, Launch) else Launch()
    with call.log.lock:
        attempt = _begin(call, launch)
    outcome = await run_worker(call, attempt, launch, work)
    reason = decision.reason if isinstance(decision, Hold | Refuse) else "duplicate"
    return outcome if decision is launch else replace(outcome, reported_as=reason)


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


async def _claim(call: GatedCall, attempt: Attempt, launch: Launch, look: Look) -> bool:
    """Gives False if another process has claimed something since `look`. The call is then decided again."""
    options, is_claimed = call.options, False
    try:
        key = options.claim_key(attempt.job, attempt.fingerprint, launch.rerun)
        is_claimed = await call.log.claims(options.ledger).claim(key, look, attempt)
    finally:
        if not is_claimed:
            attempt.reason = "paused" if "conduct" in attempt.notes else "withdrawn"
    return is_claimed
