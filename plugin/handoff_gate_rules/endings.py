"""Whether a planner is stuck on blocked calls, and which of its jobs never ran."""

from collections.abc import Iterable

from handoff_gate_rules.attempts import Attempt, kind_of_event
from handoff_gate_rules.history import History
from handoff_gate_rules.launches import Rules

PATIENCE = 3
"""No turn goes on past this many times `max_replays` wasted messages."""


def wasted_messages(history: History, rules: Rules) -> int:
    """The planner's messages in which a call was blocked. The count starts again whenever a worker runs.

    A planner that goes down a list of finished jobs may yet reach a new one. So the messages in which each
    of those jobs is first asked for again count as one.
    """
    blocked = _blocked_in_a_row(history, rules)
    first_repeats = {
        (attempt.job, "" if rules.is_once else attempt.fingerprint): attempt.step
        for attempt in blocked
        if attempt.reason == "duplicate" or any(each.succeeded for each in history.of_goal(attempt))
    }
    return len({attempt.step for attempt in blocked}) - max(len(set(first_repeats.values())) - 1, 0)


def is_stuck(history: History, rules: Rules, max_replays: int) -> bool:
    """Whether to give up on the planner. It gets longer where ending the run is likely to lose work.

    That is so if it has a hold to answer that it has not had before. It is also so if it repeats only jobs
    that read, since it has most likely not yet done what it read them for.
    """
    if (wasted := wasted_messages(history, rules)) < max_replays:
        return False
    blocked = _blocked_in_a_row(history, rules)
    last = blocked[0].step
    held_before = {attempt.fingerprint for attempt in blocked if attempt.held and attempt.step != last}
    has_new_hold = any(a.held and a.step == last and a.fingerprint not in held_before for a in blocked)
    has_only_read = all(any(job.succeeded and job.only_read for job in history.of_goal(a)) for a in blocked)
    return wasted >= PATIENCE * max_replays or not (has_new_hold or has_only_read)


def _blocked_in_a_row(history: History, rules: Rules) -> list[Attempt]:
    """The blocked calls since the last message in which a worker ran, newest first."""
    blocked: list[Attempt] = []
    for attempt in history.newest_first():
        if attempt.tool not in rules.tools or attempt.is_inherited:
            continue
        if attempt.launched or attempt.succeeded or kind_of_event(attempt.reason) == "stop":
            return [each for each in blocked if each.step != attempt.step]
        if attempt.blocked:
            blocked.append(attempt)
    return blocked


def left_undone(attempts: Iterable[Attempt]) -> list[Attempt]:
    """The blocked calls and stopped writes that no later launch has made good, each goal once."""
    undone: dict[str, Attempt] = {}
    for attempt in attempts:
        name = attempt.job_or_goal
        if attempt.launched or attempt.succeeded or attempt.reason == "own_call":
            undone.pop(name, None)
            undone.pop(attempt.answers, None)
        if attempt.is_lost and not attempt.is_inherited:
            undone[name] = attempt
    # A message's calls reach the gate in any order, and are listed as the planner wrote them.
    steps = {attempt.step: number for number, attempt in enumerate(undone.values())}
    return sorted(undone.values(), key=lambda attempt: (steps[attempt.step], attempt.notes.get("place", 0)))
