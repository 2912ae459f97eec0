"""How a run ends when the gate stops it, or when a blocked job is left over."""

from collections.abc import Mapping, Sequence
from logging import INFO, WARNING
from typing import Any, TypedDict

from langchain_core.messages import AIMessage

from handoff_gate import _wording
from handoff_gate._attempt import Options
from handoff_gate._events import log
from handoff_gate._hosts.history import History, exchanges, goal_of, history, stamps, steps_in, with_metadata
from handoff_gate._hosts.state import unmarked
from handoff_gate._hosts.turns import opening
from handoff_gate._record import KEY, Content, Entry, Reason, Record, capped
from handoff_gate._rules import is_stuck, left_undone, worker_of


class NotRun(TypedDict):
    worker: str
    goal: str
    reason: str


def not_run(result: Mapping[str, Any]) -> list[NotRun]:
    """The jobs of the last turn that were blocked and never ran, given what `invoke` returned."""
    messages = history(result)
    turn = messages[opening(messages) :]
    if "version" in (stored := result.get(KEY) or {}):
        record = Record.load(unmarked(stored))
        steps = {entry.step for entry in record.attempts.values()}
        is_current = not turn or record.is_named or record.turn == turn[0].id or steps & steps_in(turn)
        return described(left_undone(list(record.attempts.values()))) if is_current else []
    marks = [message.response_metadata.get(KEY, {}) for message in turn if message.type == "ai"]
    if marks and "not_run" in marks[-1]:
        return list(marks[-1]["not_run"])
    # Other middleware may have ended the run, or have rewritten its last message.
    return described(left_undone([entry for entry in _attempts_in(turn) if entry.reason != "duplicate"]))


def _attempts_in(turn: History) -> list[Entry]:
    """The attempts as an agent's history shows them. Only a plain success has no stamp."""
    stamped = {key: e for stamp in stamps(turn) for key, e in Record.load(stamp).attempts.items()}
    options = Options(tools=tuple({entry.tool for entry in stamped.values()}))
    entries = []
    for key, call, answer in exchanges(turn):
        if key in stamped:
            entries.append(stamped[key]._replace(goal=goal_of(call)))
        elif call["name"] in options.tools and answer and answer.status != "error":
            entries.append(options.spawn(call, key).entry("succeeded"))
    return entries[::-1]


def reason_to_stop(options: Options, entries: Sequence[Entry]) -> Reason | None:
    if options.observes or options.rules is None:
        return None
    if options.after_success == "finish" and any(entry.succeeded for entry in entries):
        return "finished"
    limit = options.max_replays
    return "too_many_replays" if limit is not None and is_stuck(entries, options.rules, limit) else None


def last_message(reason: Reason, entries: Sequence[Entry], name: str | None) -> AIMessage:
    """Says what ran and what did not. If only exact repeats were blocked, it is just their job's result."""
    undone = left_undone(entries)
    done = [entry for entry in entries if entry.succeeded]
    gave_up = any(entry.reason == "too_many_failures" for entry in undone)
    failed = [entry for entry in entries if entry.failed and gave_up]
    content = _wording.stopped(done, failed[-1:], undone) if undone else _last_result(entries)
    return with_leftovers(with_metadata(AIMessage(content, name=name), stopped=reason), undone)


def with_leftovers(message: AIMessage, undone: Sequence[Entry]) -> AIMessage:
    """Marks a run's last message with the jobs that never ran, and warns of them."""
    if not undone:
        return message
    jobs = "; ".join(f"{worker_of(entry)} {capped(entry.goal, 200)!r} ({entry.reason})" for entry in undone)
    # Under `follow_ups=0` a planner that goes on from a returned result is doing what the app has asked for.
    is_expected = (
        all(entry.reason == "duplicate" for entry in undone) and KEY not in message.response_metadata
    )
    log.log(INFO if is_expected else WARNING, "The run ended with blocked work that never ran: %s", jobs)
    return with_metadata(message, not_run=described(undone))


def described(undone: Sequence[Entry]) -> list[NotRun]:
    return [NotRun(worker=worker_of(e), goal=capped(e.goal), reason=e.reason) for e in undone]


def _last_result(entries: Sequence[Entry]) -> Content:
    """The result of the job that was last asked for, or its last failure."""
    asked = next((entry for entry in reversed(entries) if entry.blocked), entries[-1])
    ended = [entry for entry in entries if entry.failed or entry.succeeded]

    def closeness(entry: Entry) -> tuple[bool, bool, bool]:
        is_wanted = entry.succeeded != (asked.reason == "too_many_failures")
        return is_wanted, entry.job == asked.job, entry.fingerprint == asked.fingerprint

    return _wording.result_of(max(reversed(ended), key=closeness)) if ended else _wording.ENDED_UNKNOWN
