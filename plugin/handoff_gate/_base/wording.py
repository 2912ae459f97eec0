"""All that the gate says to a model or a user. Each text says what is known, and what to do next.

No text holds an argument or a result of a worker's tool call, apart from the one that `WriteOnce` replays.
"""

from collections.abc import Sequence

from handoff_gate._base.formats import capped, text_of
from handoff_gate_rules.attempts import Attempt, Content
from handoff_gate_rules.history import History, Made
from handoff_gate_rules.launches import Hold, Refuse, Return

_MOST_LISTED = 5
"""A block quotes only the jobs that are most like the call, so that it stays short in a long turn."""

FOLLOW_UP = (
    "Leave this out unless the answer to a call asked for it. Then say here what is new in this job, "
    "or what the last worker left undone. Never use it to repeat or check finished work."
)
TWIN_PENDING = "Not started: an earlier call in the same message is for the same job. Read its answer."
TWIN_FAILED = (
    "Not started: an earlier call in the same message was for the same job, and it did not succeed. "
    "Read its answer before you try again."
)
ONE_AT_A_TIME = (
    "Not started: this worker takes one job at a time. Send this call again, in a message of its own."
)
ENDED_UNKNOWN = "A worker stopped without a result. The work may have been done: check before repeating it."
RUN_ENDED = "The run ended before this call was answered."
CLOSED = "This tool is now closed for the rest of this turn. Do not call it again."
NOBODY_HERE = (
    "Nobody is here to answer. Decide for yourself from what you have, and go on. "
    "This is not an approval: leave undone whatever needs a person's permission, and say so."
)
WRITE_REPEATED = (
    "Not sent: this seems to repeat a call that was made earlier, for another worker. Do not send it again. "
    "Go on with the rest of your job, and report that you left this step out."
)
WRITE_UNKNOWN = (
    "Not sent: an earlier attempt at this same write was cut off, so its outcome is unknown. "
    "Do not send it again. Check whether it took effect, and report what you find."
)
SENT_BEFORE_PAUSE = "Not sent again: this very call was completed before the pause. Go on with your job."
WORKER_ENDED = (
    "The worker was ended at a call that was stopped, so the rest of its job was not done. "
    "If anything is left, send a goal that asks only for that."
)
NO_RESULT = "(it was not saved)"


def explain(decision: Return | Hold | Refuse, call: Attempt, follow_ups: int | None) -> Content:
    """The answer that a call gets in its worker's place."""
    match decision:
        case Return(result, can_rerun, is_stale):
            return already_ran(result, result_of(result), can_rerun=can_rerun, is_stale=is_stale)
        case Hold("possible_duplicate", [result], can_release) if result.is_pending:
            return _still_pending(result, can_release=can_release)
        case Hold("possible_duplicate", [result]) if result.fingerprint == call.fingerprint:
            return _may_be_stale(result)
        case Hold("possible_duplicate", doubts):
            return _possible_duplicate(doubts)
        case Hold(reason, doubts, can_release):
            return _may_have_acted(doubts, is_unknown=reason == "outcome_unknown", can_release=can_release)
        case Refuse("too_many_failures", failures):
            is_another_job = any(failure.fingerprint != call.fingerprint for failure in failures)
            return _too_many_failures(failures, can_release=is_another_job and follow_ups != 0)
    return (
        f"Not started: this turn's limit of {_counted((follow_ups or 0) + 1, 'job')} is reached, so that was "
        f"not done. Do not try again. Tell the user what is left. These ran:\n{_listed(decision.causes)}"
    )


def already_ran(job: Attempt, result: Content, *, can_rerun: bool, is_stale: bool = False) -> Content:
    other_work = (
        "Only if it must be done once more, or the worker left something undone, send the call again with "
        "a new `follow_up` saying why."
        if can_rerun
        else "If you asked for something that its goal does not cover, that was not done: tell the user."
    )
    before = f"Not started: this job already ran in this turn.\nIts goal: {_goal(job)}\nIts result: "
    stale = "\nOther work has run since, so that may be out of date." * is_stale
    after = f"{stale}\nDo not launch this work again. Go on from this result. {other_work}"
    return _around(before, result, after)


def result_of(attempt: Attempt) -> Content:
    return NO_RESULT if attempt.content is None else attempt.content


def _still_pending(job: Attempt, *, can_release: bool) -> str:
    again = (
        " To run it again all the same, send the call again with a new `follow_up` saying why." * can_release
    )
    return (
        f"Not started: this may repeat a job whose work was still going on when it answered.\n"
        f"{_listed([job])}\nThat answer may be out of date. Check on the work in another way.{again}"
    )


def _may_be_stale(job: Attempt) -> Content:
    when = (
        "before the user's last message, in a turn that was cut off"
        if job.is_inherited
        else "before other work"
    )
    return _around(
        f"Not started: this job already ran {when}, so its result may be out of date.\n"
        f"Its goal: {_goal(job)}\nIts result: ",
        result_of(job),
        "\nIf that is enough, go on from it and do not call again. If the job must run again, send the call "
        "again with a new `follow_up` saying why.",
    )


def _possible_duplicate(doubts: Sequence[Attempt]) -> str:
    return (
        f"Not started: this may repeat work from earlier.\n{_listed(doubts)}\n"
        "If that covers what you want, go on from it and do not call again. If this is a different job, or "
        "something was left undone, send the call again with `follow_up` saying what."
    )


def _may_have_acted(doubts: Sequence[Attempt], *, is_unknown: bool, can_release: bool) -> str:
    what = "stopped without a result, so its outcome is unknown" if is_unknown else "did not finish"
    lines = [f"Not started: an earlier worker for this job {what}, and it may have acted."]
    for doubt in doubts[-_MOST_LISTED:]:
        lines.append(f"- Goal: {_goal(doubt)}\n  Its tool calls: {'; '.join(doubt.acted) or 'unknown'}")
    go_on = (
        "Find out what was done. Then send the call again with `follow_up` saying what is left."
        if can_release
        else "Do not try again. Tell the user, who should check before repeating it."
    )
    return "\n".join([*lines, go_on])


def _too_many_failures(failures: Sequence[Attempt], *, can_release: bool) -> Content:
    count = _counted(len({failure.step for failure in failures}), "time")
    other_job = " For a different job, call again with `follow_up` saying what is new." * can_release
    return _around(
        f"Not started: this job has failed {count}.\nIts goal: {_goal(failures[-1])}\nThe last failure: ",
        result_of(failures[-1]),
        f"\nDo not try again. Report the failure to the user.{other_job}",
    )


def writes_stopped(job: Attempt, history: History) -> str:
    """Added to the answer of a worker whose writes were stopped."""
    earlier = _made([history.writes[stop.earlier] for stop in job.stopped])
    told = f"Some calls of this worker were not sent, as they seem to repeat these:\n{earlier}"
    release = "\nOnly if they must be sent as well, send this call again with a new `follow_up` saying why."
    return told if job.is_payload else told + release


def own_write_stopped(earlier: Made) -> str:
    return (
        f"Not sent: this seems to repeat what a worker has done.\n{_made([earlier])}\n"
        "Only if it must be done as well, send the same call again."
    )


def _made(writes: Sequence[Made]) -> str:
    states = {"done": "completed", "sending": "on its way", "unknown": "outcome unknown", "failed": "failed"}
    lines = [
        f"- {write.tool} ({states[write.status]}), "
        + ("which you called yourself" if job.reason == "own_call" else f"for the job {_goal(job)}")
        for job, write in writes
    ]
    return "\n".join(dict.fromkeys(lines))


def run_stopped(done: Sequence[Attempt], failed: Sequence[Attempt], undone: Sequence[Attempt]) -> str:
    """What the user reads when the gate ends a run in which more was asked for than was done."""
    lines = ["This run was stopped before everything that the planner asked for had run."]
    lines += ["Ran:", _listed(done, len(done))] if done else []
    lines += ["Failed:", _listed(failed)] if failed else []
    lines.append("Did not run:")
    for attempt in undone:
        may_be_done = attempt.reason in ("outcome_unknown", "may_have_acted")
        lines.append(f"- Goal: {_goal(attempt)}" + f"\n  {ENDED_UNKNOWN}" * may_be_done)
    return "\n".join(lines)


def same_job_question(goal: str, finished: Sequence[Attempt]) -> str:
    jobs = "\n".join(f"{n}. {_goal(e)} -> {capped(result_of(e), 300)}" for n, e in enumerate(finished, 1))
    return (
        f"These jobs are finished:\n{jobs}\n\nA planner now asks for: {capped(goal)}\n\n"
        "If that only repeats a finished job, reply with the job's number. If it is different work, or work "
        "that was left undone, reply NEW. If you cannot tell, reply UNSURE. Reply with that one word."
    )


def rejected(result: Content) -> Content:
    return _around(
        "The worker's result did not pass the check on it, so the work does not count as done. It said: ",
        result,
        "\nYou may launch a worker again, with a clearer goal.",
    )


def no_key(what: str, error: str) -> str:
    return (
        f"Not started: the arguments do not say which {what} this is ({error}). Correct them and try again."
    )


def cap_reached(limit: int) -> str:
    return (
        f"Not started: this turn's limit of {_counted(limit, 'worker')} is reached. "
        "Go on from the results that you have. You may try again only if a worker has failed."
    )


def tools_unavailable(nearest: dict[str, list[str]]) -> str:
    names = "; ".join(f"{name} (nearest: {', '.join(near) or 'none'})" for name, near in nearest.items())
    return f"Not started: these tools are unavailable: {names}. Call again with names that exist."


def dropped(names: Sequence[str]) -> str:
    return f"The worker ran without these optional tools, which do not exist here: {', '.join(names)}."


def already_written(result: Content) -> Content:
    return _around("Already done in this turn, and not repeated. The result was: ", result, "")


def _goal(attempt: Attempt) -> str:
    """A call with no arguments is shown by its tool."""
    return attempt.tool if attempt.goal in ("", "{}") else capped(attempt.goal, 1000)


def _listed(attempts: Sequence[Attempt], most: int = _MOST_LISTED) -> str:
    lines = []
    for attempt in attempts[-most:]:
        result = "(running now)" if attempt.reason == "asked" else capped(result_of(attempt), 1000)
        when = " (before the user's last message, in a turn that was cut off)" * attempt.is_inherited
        lines.append(f"- Goal: {_goal(attempt)}{when}\n  Result: {result}")
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _around(before: str, content: Content, after: str) -> Content:
    """Keeps images and other blocks that are not text."""
    text = f"{before}{text_of(content)}{after}"
    blocks = [] if isinstance(content, str) else [b for b in content if isinstance(b, dict)]
    media = [block for block in blocks if block.get("type") in ("image", "image_url", "file", "audio")]
    return [{"type": "text", "text": text}, *media] if media else text
