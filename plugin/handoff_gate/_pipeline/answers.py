"""What a call gets when its worker is not started."""

from dataclasses import dataclass, replace

from langchain_core.messages import BaseMessage
from langgraph.types import Command

from handoff_gate._base import wording
from handoff_gate._base.outputs import Output, other_updates, reply, targets, with_update
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate_rules.attempts import Attempt, Content, State
from handoff_gate_rules.launches import Hold, Refuse, Return, Twin


@dataclass(frozen=True)
class Outcome:
    attempt: Attempt
    output: Output
    """The worker's output, or the gate's answer in its place."""
    reported_as: State
    source: Attempt | None = None
    """The earlier attempt whose result is returned."""


async def answer_instead(call: GatedCall, decision: Return | Hold | Refuse | Twin) -> Outcome:
    if call.place in call.step.errors:
        return await record_block(call, "invalid_call", wording.no_key("job", call.step.errors[call.place]))
    if isinstance(decision, Twin):
        return await record_block(call, "twin", wording.TWIN_PENDING)
    text = wording.explain(
        decision, call.asked, call.options.rules.follow_ups if call.options.rules else None
    )
    if isinstance(decision, Return):
        return await _return(call, decision.result, text)
    has_run = decision.reason == "too_many_failures" and any(map(call.asked.is_same_job, decision.causes))
    return await record_block(call, decision.reason, text, is_lost=not has_run)


async def record_block(call: GatedCall, reason: State, text: Content, *, is_lost: bool = False) -> Outcome:
    log = call.log
    with log.lock:
        # A twin's own task and the call that it waits for may both come here, in either order.
        attempt = log.last_try(call.asked.key) if reason == "twin" else None
        if attempt is None:
            attempt = log.next_try(call.asked)
            attempt.reason, attempt.is_lost, attempt.is_twin = reason, is_lost, reason == "twin"
            attempt.notes = {"place": call.place} if is_lost else {}
            log.add(attempt)
    await log.save(attempt)
    return Outcome(attempt, reply(call.tool_call, reason, text), reason)


async def _return(call: GatedCall, result: Attempt, text: Content) -> Outcome:
    """A result that never reached this state is *recovered*: another process has it, or a crash lost it."""
    asked, output = call.asked, result.output
    is_same_call = result.call_key == asked.key
    with call.log.lock:
        is_recovered, result.is_undelivered = is_same_call or result.is_undelivered, False
    if is_recovered:  # The journal may not have it yet.
        await call.log.save(result)
    if result.stopped and result.content is None:  # The answer that told of them was lost.
        text = f"{text}\n\n{wording.writes_stopped(result, call.log.history)}"
    if is_same_call and output is not None:
        return Outcome(result, output, "recovered", result)
    # Under `follow_ups=0` any goal gets the first one's result, and is then work that was never done.
    is_lost = call.options.is_once and not asked.is_same_job(result)
    outcome = await record_block(call, "duplicate", text, is_lost=is_lost)
    # Within one step, the task that did the work applies its update.
    if is_recovered and result.step != asked.step and not isinstance(output, BaseMessage | None):
        update = Command(update=other_updates(output), goto=targets(output))
        outcome = replace(outcome, output=with_update(update, {}, [outcome.output]))
    return replace(outcome, source=result, reported_as="recovered" if is_recovered else "duplicate")
