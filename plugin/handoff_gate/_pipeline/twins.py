"""A twin is a call for the same job as an earlier call in its message. It gets that call's answer.

It does not wait on a lock, for the reason that `Twin` gives. Whoever next has the answer in hand settles it:
the first call's own task, or in an agent the next model call.
"""

from collections.abc import Sequence
from itertools import islice

from langchain_core.messages import BaseMessage, ToolCall

from handoff_gate._base import wording
from handoff_gate._base.mode import sleep, waits
from handoff_gate._base.outputs import Output, answer_in, handoff_in, messages_in, reply
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.answers import Outcome, record_block
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate_rules.attempts import Attempt, Content

_WAITS_FOR_A_START = 7
"""A twin gives the first call about a second to reach the gate. Other middleware may have answered it."""


def settle_twin(
    twin: Attempt, call: ToolCall, first: Attempt, said: Content, options: Options
) -> BaseMessage:
    """Ends a twin as the first call has ended, and gives its answer. `said` is the first call's answer."""
    if first.succeeded:
        twin.reason, twin.is_lost = "duplicate", not twin.is_same_job(first)
        said = wording.already_ran(first, said, can_rerun=not (options.is_once or twin.is_payload))
    elif first.blocked:
        twin.reason, twin.is_lost = first.reason, first.is_lost or not twin.is_same_job(first)
    else:
        twin.reason, said = "twin_failed", wording.TWIN_FAILED
    return reply(call, twin.reason, said)


def first_of(twin: Attempt, log: TurnLog, options: Options) -> Attempt | None:
    """The try that counts of the call that a twin waits for."""
    with log.lock:
        same = log.history.of_job(twin.job) if options.is_once else log.history.of_goal(twin)
        beside = [a for a in same if (a.step, a.job) == (twin.step, twin.job) and a.tool in options.tools]
    tries = [each for each in reversed(beside) if each.reason != "twin" and not each.is_twin]
    return max(tries, key=lambda each: (each.succeeded, each.reason == "running", each.blocked), default=None)


async def answer_twins(call: GatedCall, outcome: Outcome) -> list[Outcome]:
    """Answers the calls that have waited for this one, where no hook on the model follows."""
    first, answered = outcome.attempt, []
    with call.log.lock:
        places = [] if call.options.observes else call.step.twins.get(call.asked.key, [])
    for other in map(call.beside, places):
        if other.tool_call != call.tool_call:  # With the same id too, it runs as the first itself.
            twin = (await record_block(other, "twin", "")).attempt
            said = first.content if first.succeeded else answer_in(outcome.output, call.tool_call).content
            answered.append(await _settle(other, twin, first, wording.NO_RESULT if said is None else said))
    return answered


def answers_beside(call: GatedCall, output: Output, others: Sequence[Outcome]) -> list[BaseMessage]:
    """The answers to other calls that go with this one's output. A handoff may leave those calls behind."""
    handoff = handoff_in(output)
    if handoff and all(message.id != call.step.name for message in messages_in(handoff)):
        return []
    return [other.output for other in others]


async def wait_as_twin(call: GatedCall, twin: Attempt) -> BaseMessage | None:
    """With `return_direct` no model call follows to answer a twin, so it waits for the call that runs."""
    looks = islice(waits(), _WAITS_FOR_A_START)
    while (first := first_of(twin, call.log, call.options)) is None or first.reason == "running":
        if (wait := 0.05 if first else next(looks, None)) is None:
            return None
        await sleep(wait)
    if first.output is None:
        return None
    result = answer_in(first.output, call.tool_call).content
    answer: BaseMessage = (await _settle(call, twin, first, result)).output
    # The result keeps its form, so that middleware further out redacts it as it does the first.
    return answer.model_copy(update={"content": result}) if first.succeeded else answer


async def _settle(call: GatedCall, twin: Attempt, first: Attempt, said: Content) -> Outcome:
    answer = settle_twin(twin, call.tool_call, first, said, call.options)
    await call.log.save(twin)
    await call.report(twin, twin.reason)
    return Outcome(twin, answer, twin.reason)
