"""How a run ends when the gate stops it, or when a blocked job is left over."""

from collections.abc import Mapping, Sequence
from logging import INFO, WARNING
from typing import Any, TypedDict
from uuid import uuid4

from langchain_core.messages import AIMessage

from handoff_gate._base import wording
from handoff_gate._base.events import emit, logger
from handoff_gate._base.formats import KEY, Turn, attempts_in, capped, fields_from
from handoff_gate._base.messages import (
    exchanges,
    messages_of,
    opening,
    steps_in,
    with_metadata,
    without_follow_up,
)
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._pipeline.calls import event_of
from handoff_gate._state import stamps
from handoff_gate_rules.attempts import Attempt, Content, StopReason
from handoff_gate_rules.endings import is_stuck, left_undone
from handoff_gate_rules.values import as_json


class NotRun(TypedDict):
    worker: str
    goal: str
    reason: str


def not_run(result: Mapping[str, Any]) -> list[NotRun]:
    """The work of the last turn that the gate kept back, and that never ran.

    Args:
        result: What the gated graph's `invoke` returned.

    Returns:
        The `worker`, `goal` and `reason` of each job that was blocked, or that had a write stopped.

    Example:
        ```python
        for job in not_run(agent.invoke(request)):
            print("Not done:", job["goal"])
        ```
    """
    messages = messages_of(result)
    turn = messages[opening(messages) :]
    marks = [message.response_metadata.get(KEY, {}) for message in turn if message.type == "ai"]
    if "version" not in (record := result.get(KEY) or {}) and marks and "not_run" in marks[-1]:
        return list(marks[-1]["not_run"])
    # In an agent, other middleware may have ended the run, or have rewritten its last message.
    records = [record] if "version" in record else stamps(turn)
    goals = {  # Version 2 left them out of its stamps.
        key: as_json(without_follow_up(call)["args"]) for key, call, _ in exchanges(turn)
    }
    rows = {key: row for each in records for key, row in attempts_in(each).items()}
    attempts = [
        Attempt(key=key, **{"goal": goals.get(key, ""), **fields_from(row)}) for key, row in rows.items()
    ]
    if "version" in record and turn:  # The state names the last turn in which the gate was called.
        named = Turn.of(record)
        if not (named.is_named or named.turn == turn[0].id or steps_in(turn) & {a.step for a in attempts}):
            return []
    return _described(left_undone(attempts))


def reason_to_stop(log: TurnLog, options: Options) -> StopReason | None:
    if options.observes or options.rules is None:
        return None
    with log.lock:
        if options.after_success == "finish" and any(each.succeeded for each in _attempts(log, options)):
            return "finished"
        is_over_limit = options.max_replays is not None and is_stuck(
            log.history, options.rules, options.max_replays
        )
    return "too_many_replays" if is_over_limit else None


async def note_stop(log: TurnLog, options: Options, reason: StopReason) -> None:
    """Reports the stop, and notes it so that a turn that goes on later has its patience back."""
    log.add(stop := Attempt(key=f"{uuid4().hex[:8]}/stop", tool=options.tools[0], reason=reason))
    await log.save(stop)
    await emit(event_of(log, options, stop, reason, None), options.listeners)


def last_message(log: TurnLog, options: Options, reason: StopReason, name: str | None) -> AIMessage:
    """Says what ran and what did not. If only exact repeats were blocked, it is just their job's result."""
    attempts = _attempts(log, options)
    undone = left_undone(attempts)
    done = [attempt for attempt in attempts if attempt.succeeded]
    gave_up = any(attempt.reason == "too_many_failures" for attempt in undone)
    failed = [attempt for attempt in attempts if attempt.failed and gave_up]
    content = wording.run_stopped(done, failed[-1:], undone) if undone else _last_result(attempts)
    return with_leftovers(with_metadata(AIMessage(content, name=name), stopped=reason), log)


def with_leftovers(message: AIMessage, log: TurnLog) -> AIMessage:
    """Marks a run's last message with the jobs that never ran, and warns of them."""
    marks = message.response_metadata.get(KEY, {})
    with log.lock:
        undone = left_undone(log.history.attempts.values()) if log.has_lost_work else []
    if not undone or "not_run" in marks:
        return message
    jobs = "; ".join(f"{job.worker} {capped(job.goal, 200)!r} ({_reason(job)})" for job in undone)
    # Under `follow_ups=0` a planner that goes on from a returned result is doing what the app has asked for.
    is_expected = all(job.reason == "duplicate" for job in undone) and "stopped" not in marks
    logger.log(INFO if is_expected else WARNING, "The run ended with blocked work that never ran: %s", jobs)
    return with_metadata(message, not_run=_described(undone))


def _attempts(log: TurnLog, options: Options) -> list[Attempt]:
    with log.lock:
        return [
            each
            for each in log.history.attempts.values()
            if each.tool in options.tools and not each.is_inherited
        ]


def _reason(job: Attempt) -> str:
    return "repeated_write" if job.stopped else job.reason


def _described(undone: Sequence[Attempt]) -> list[NotRun]:
    return [NotRun(worker=job.worker, goal=capped(job.goal), reason=_reason(job)) for job in undone]


def _last_result(attempts: Sequence[Attempt]) -> Content:
    """The result of the job that was last asked for, or its last failure."""
    asked = next((attempt for attempt in reversed(attempts) if attempt.blocked), attempts[-1])
    ended = [attempt for attempt in attempts if attempt.failed or attempt.succeeded]

    def closeness(attempt: Attempt) -> tuple[bool, bool, bool]:
        is_wanted = attempt.succeeded != (asked.reason == "too_many_failures")
        return is_wanted, attempt.job == asked.job, attempt.fingerprint == asked.fingerprint

    return wording.result_of(max(reversed(ended), key=closeness)) if ended else wording.ENDED_UNKNOWN
