"""What the hosts in a hand-built graph share. They have no hook on the model."""

from collections.abc import Sequence
from typing import Any

from handoff_gate._base.errors import GateError
from handoff_gate._base.events import logger
from handoff_gate._base.outputs import Output, handoff_in, with_update
from handoff_gate._log import TurnLog
from handoff_gate._pipeline.answers import Outcome
from handoff_gate._pipeline.calls import GatedCall
from handoff_gate._pipeline.last_words import note_stop
from handoff_gate._pipeline.twins import answers_beside
from handoff_gate._state import as_update
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.endings import PATIENCE, wasted_messages


def with_record(call: GatedCall, outcome: Outcome, others: Sequence[Outcome]) -> Output:
    """The outcome's output, with the answers to the message's other calls, and with the turn's record."""
    log, output = call.log, outcome.output
    # After a handoff, the parent graph has not seen what this one recorded.
    attempts = log.attempts() if handoff_in(output) else [each.attempt for each in (outcome, *others)]
    return with_update(output, update_for(log, attempts), answers_beside(call, output, others))


def update_for(log: TurnLog, attempts: Sequence[Attempt]) -> dict[str, Any]:
    return as_update(log.record(attempts, with_results=not log.is_durable))


def is_wasted(call: GatedCall, outcome: Outcome) -> bool:
    """Whether nothing runs in this step. Only the step's first call says so."""
    if call.place != min(call.step.asked) or not outcome.attempt.blocked:
        return False
    with call.log.lock:
        return not any(call.step.launches(place) for place in call.step.asked if place != call.place)


async def warn_or_raise_if_stuck(call: GatedCall, outcome: Outcome) -> None:
    """Warns of a hold, since the run's end is out of sight, and raises rather than let a graph loop."""
    attempt, rules, limit = outcome.attempt, call.options.rules, call.options.max_replays
    if attempt.held:
        warning = "A call of %r is held (%s). It runs only if the planner follows up."
        logger.warning(warning, attempt.worker, attempt.reason)
    if rules is None or limit is None or not is_wasted(call, outcome):
        return
    with call.log.lock:
        wasted = wasted_messages(call.log.history, rules)
    if wasted >= PATIENCE * limit:
        await note_stop(call.log, call.options, "too_many_replays")
        raise GateError(
            f"{attempt.tool!r} was blocked {wasted} times in a row ({attempt.reason}), and this host cannot "
            "end the run. If the calls are different jobs, tell them apart with job=. If the graph runs "
            "tool calls itself or keeps its history under another key, use gate.function()."
        )
