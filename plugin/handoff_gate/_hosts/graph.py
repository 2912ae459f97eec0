"""What the hosts in a hand-built graph share. With no hook on the model, each attempt saves itself."""

from collections.abc import Sequence

from langchain_core.messages import BaseMessage

from handoff_gate._attempt import Attempt, Outcome, event_for
from handoff_gate._errors import GateError
from handoff_gate._events import emit, log
from handoff_gate._hosts.outputs import Output, handoff_in, messages_in, with_update
from handoff_gate._hosts.state import as_update, part_of
from handoff_gate._record import Entry, Reason
from handoff_gate._rules import PATIENCE, Launch, wasted_turns, worker_of
from handoff_gate._spawn import Plan


def saved(attempt: Attempt, outcome: Outcome, others: Sequence[tuple[Entry, BaseMessage]]) -> Output:
    """The outcome's output, with the answers to the other calls and with the record's new entries."""
    record, output = attempt.record, outcome.output
    entries = [*outcome.learned, outcome.entry, *(entry for entry, _ in others)]
    answers = [answer for _, answer in others]
    if handoff := handoff_in(output):  # The parent graph has not seen what this one recorded.
        entries = [*record.attempts.values(), *entries]
        if all(message.id != attempt.step for message in messages_in(handoff)):
            answers = []  # The handoff leaves the other calls behind.
    else:
        entries = [*(entry for entry in record.attempts.values() if entry.handoff), *entries]
    entries = [entry._replace(content=None) if entry.blocked else entry for entry in entries]
    return with_update(output, as_update(part_of(record, entries, outcome.writes)), answers)


def is_wasted(attempt: Attempt, plan: Plan, outcome: Outcome) -> bool:
    """Whether nothing runs in this step. Only the step's first attempt says so."""
    is_first = attempt.place == min([*plan.decisions, *plan.errors])
    has_launch = any(isinstance(d, Launch) for place, d in plan.decisions.items() if place != attempt.place)
    return is_first and outcome.entry.blocked and not has_launch


async def speak_up(attempt: Attempt, plan: Plan, outcome: Outcome) -> None:
    """Warns of a hold, since the run's end is out of sight, and raises rather than let a graph loop."""
    entry, rules, limit = outcome.entry, attempt.options.rules, attempt.options.max_replays
    if entry.held:
        log.warning(
            "A call of %r is held (%s). It runs only if the planner follows up.",
            worker_of(entry),
            entry.reason,
        )
    if rules is None or limit is None or not is_wasted(attempt, plan, outcome):
        return
    if (turns := wasted_turns([*attempt.past, entry], rules)) >= PATIENCE * limit:
        await report_stop(attempt, "too_many_replays")
        raise GateError(
            f"{entry.tool!r} was blocked {turns} times in a row ({entry.reason}), and this host cannot "
            "end the run. If the calls are different jobs, tell them apart with job=. If the graph runs "
            "tool calls itself or keeps its history under another key, use gate.function()."
        )


async def report_stop(attempt: Attempt, reason: Reason) -> None:
    event = event_for(Entry("", attempt.call["name"], reason), None, attempt.record, attempt.config)
    await emit(event, attempt.passage.listeners, attempt.config, attempt.mode)
