"""Carries a decision out: launches the worker, or answers in its place. Every host calls `carry_out`."""

import asyncio
import random
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command

from handoff_gate import _wording
from handoff_gate._attempt import Attempt, Outcome, Work, event_for, memory_key, reply
from handoff_gate._durable.claims import Claim, RunMemory, waits
from handoff_gate._durable.jobs import JobClaims, note_for, value_for
from handoff_gate._durable.journal import Journal
from handoff_gate._events import emit, is_traced, log
from handoff_gate._hosts.handoffs import bookmark
from handoff_gate._hosts.outputs import (
    Output,
    answer_in,
    handoff_in,
    other_updates,
    targets,
    with_answer,
    with_note,
    with_update,
)
from handoff_gate._outcome import reports_failure
from handoff_gate._record import Content, Entry, Reason, State, Stored, kind_of
from handoff_gate._rules import Decision, Hold, Launch, Refuse, Return, Rules, Spawn, Twin, decide
from handoff_gate._same_job import consulted
from handoff_gate._worker import UsedTools, Watcher, judge

_WAITS_FOR_A_START = 8
"""A twin gives the first call about a second to reach the gate. Other middleware may have answered it."""


@dataclass(frozen=True)
class Plan:
    """The gated calls of one message, and the decision on each, by their place among all its calls."""

    spawns: Mapping[int, Spawn]
    decisions: Mapping[int, Decision]
    errors: Mapping[int, Exception]
    """What `job=` raised."""


def plan_for(attempt: Attempt) -> Plan:
    spawns, errors = {}, {}
    for place, call in enumerate(attempt.calls):
        if call["name"] in attempt.options.tools:
            try:
                spawns[place] = attempt.spawn(place)
            except Exception as error:
                errors[place] = error
    decisions: Sequence[Decision] = [Launch()] * len(spawns)
    if rules := attempt.options.rules:
        decisions = decide(attempt.past, list(spawns.values()), rules, attempt.request)
    return Plan(spawns, dict(zip(spawns, decisions, strict=True)), errors)


async def carry_out(attempt: Attempt, plan: Plan, work: Work) -> Outcome:
    """Gives the attempt's outcome, and reports it in one event, also if the worker raises."""
    launches = {place for place, decision in plan.decisions.items() if isinstance(decision, Launch)}
    attempt.passage.blocked_keys = {
        attempt.keys[n] for n in (*plan.decisions, *plan.errors) if n not in launches
    }
    return await reported(attempt, plan, _act(attempt, plan, work))


async def reported(attempt: Attempt, plan: Plan, acting: Coroutine[Any, Any, Outcome]) -> Outcome:
    try:
        # A thread cannot be cancelled. Its claim is held until it ends, so that a retry waits for it.
        outcome = await (attempt.mode.uncancellable(acting) if attempt.runs_in_thread else acting)
    except GraphBubbleUp:  # This is a pause, and the attempt goes on after the resume.
        raise
    except BaseException as error:
        ending: Reason = "raised" if isinstance(error, Exception) else "cancelled"
        await report(
            attempt,
            attempt.place,
            _entry(attempt, plan, attempt.place, ending if attempt.passage.has_started else "gate_error"),
        )
        raise
    if outcome.entry.reason != "twin":
        told = outcome.entry._replace(reason=outcome.observed) if outcome.observed else outcome.entry
        await report(attempt, attempt.place, told)
    return outcome


async def report(attempt: Attempt, place: int, entry: Entry) -> None:
    if kind_of(entry.reason) == "launch" and not (attempt.passage.listeners or is_traced(attempt.config)):
        return
    event = event_for(entry, attempt.calls[place]["id"], attempt.record, attempt.config)
    dropped = attempt.passage.dropped if place == attempt.place else ()
    if dropped or attempt.options.observes:
        event = replace(event, dropped=dropped, observed=attempt.options.observes)
    await emit(event, attempt.passage.listeners, attempt.config, attempt.mode)


async def _act(attempt: Attempt, plan: Plan, work: Work) -> Outcome:
    options, place = attempt.options, attempt.place
    with options.memory.using(memory_key(attempt.record.id)) as memory:
        if options.observes or options.rules is None:
            return await _run_unblocked(attempt, plan, work, memory)
        if place in plan.errors:
            log.warning("job= failed on a call of %s", attempt.call["name"], exc_info=plan.errors[place])
        elif isinstance(decision := plan.decisions[place], Launch | Hold):
            return await _claim(attempt, plan.spawns[place], decision, work, memory)
        return blocked(attempt, plan, place)


async def _run_unblocked(attempt: Attempt, plan: Plan, work: Work, memory: RunMemory) -> Outcome:
    """Runs the worker for a companion with no gate, or for a gate that only observes."""
    place = attempt.place
    spawn = plan.spawns.get(place) or Spawn(attempt.keys[place], attempt.call["name"], "", "")
    decision = plan.decisions.get(place)
    if isinstance(decision, Hold):
        decision = await consulted(attempt, spawn, decision)
        plan = replace(plan, decisions={place: decision})
    observed: State | None = None
    if not isinstance(decision, Launch):
        observed = "duplicate" if isinstance(decision, Twin) else blocked(attempt, plan, place).entry.reason
    claims = JobClaims(attempt, spawn, memory)
    outcome = await run_worker(attempt, spawn, Launch(), work, claims.journal(Launch()), Claim({}))
    return replace(outcome, observed=observed)


async def _claim(
    attempt: Attempt, spawn: Spawn, planned: Launch | Hold, work: Work, memory: RunMemory
) -> Outcome:
    """Launches under a claim, once the claims of other tasks and processes leave the decision standing."""
    rules, claims = attempt.options.rules, JobClaims(attempt, spawn, memory)
    assert rules
    for wait in waits():
        elsewhere = await claims.elsewhere()
        decision: Decision = planned
        if elsewhere:
            (revised,) = decide([*attempt.past, *elsewhere], [spawn], rules, attempt.request)
            decision = planned if isinstance(revised, Launch) and isinstance(planned, Hold) else revised
        if isinstance(decision, Hold):
            decision = await consulted(attempt, spawn, decision)
        if isinstance(decision, Hold) and decision.reason == "may_have_acted":
            decision = replace(decision, doubts=await claims.with_arguments(decision.doubts))
        if isinstance(decision, Return) and decision.result.key in claims.values:
            return _recovered(attempt, spawn, decision, claims.values[decision.result.key])
        if isinstance(decision, Return | Hold | Refuse):
            return replace(
                _answered(attempt, attempt.place, spawn, decision), learned=claims.worth_keeping(elsewhere)
            )
        if isinstance(decision, Launch):
            async with claims.hold(decision, elsewhere) as claim:
                if claim.status == "done":
                    result = spawn.entry("succeeded")._replace(content=claims.content_of(claim.value))
                    return _recovered(attempt, spawn, Return(result), claim.value)
                if claim.status == "mine" and not await claims.has_rival(elsewhere):
                    return await run_worker(attempt, spawn, decision, work, claims.journal(decision), claim)
        # Two processes that have each given way to the other must not come back at the same moment.
        await attempt.mode.sleep(wait * random.uniform(0.5, 1.5))
    raise AssertionError("The waits never end.")


async def run_worker(
    attempt: Attempt,
    spawn: Spawn,
    launch: Launch,
    work: Work,
    journal: Journal,
    claim: Claim,
    watcher: Watcher | None = None,
) -> Outcome:
    """Runs the worker, and says in `claim` whether the job is now done, not done or unknown."""
    accept, watcher = attempt.options.accept, watcher or Watcher(attempt.call, attempt.known)
    habit = "" if launch.is_follow_up else spawn.follow_up
    entry = spawn.entry("running", is_follow_up=launch.is_follow_up, origin=launch.origin, habit=habit)

    def actions() -> tuple[str, ...]:
        return watcher.actions(journal.covered | (accept.ignored if isinstance(accept, UsedTools) else set()))

    attempt.passage.has_started = True
    try:
        with journal, watcher:
            output = await work(attempt.call)
    except ParentCommand as leaving:  # A subgraph has finished, with a command for this graph.
        output = replace(leaving.args[0], graph=None)
    except GraphBubbleUp:
        raise
    except BaseException as error:
        is_cut_off = not isinstance(error, Exception)
        may_go_on = attempt.runs_in_thread and isinstance(error, asyncio.CancelledError)
        if actions() or (is_cut_off and (may_go_on or not watcher.is_agent)):
            claim.status = "unknown"
            entry = entry._replace(reason="cancelled" if is_cut_off else "raised", acted=actions())
            claim.note = note_for(entry)
            if not is_cut_off:  # If other middleware answers the call, the record must still get this entry.
                with attempt.options.memory.using(memory_key(attempt.record.id)) as memory:
                    memory.unsaved[entry.key] = entry
        raise

    entry = _judged(attempt, entry, output, watcher)
    if entry.failed:
        entry = entry._replace(acted=actions())
    if entry.reason == "succeeded":
        claim.status, claim.value = "done", value_for(entry, attempt.call["id"], output)
    elif entry.acted:
        claim.status = "unknown"
    claim.note = note_for(entry)
    options = attempt.options
    if not options.observes and (entry.reason == "rejected" or options.after_success == "withdraw"):
        output = with_answer(output, attempt.call, partial(_as_planner_sees_it, attempt, entry))
    return Outcome(entry=entry, output=output, writes=dict(journal.done))


def _judged(attempt: Attempt, entry: Entry, output: Output, watcher: Watcher) -> Entry:
    call = attempt.call
    answer = output if isinstance(output, BaseMessage) else answer_in(output, call, attempt.known)
    if attempt.passage.refusal:
        return entry._replace(reason=attempt.passage.refusal, content=answer.content)
    has_failed = watcher.was_only_declined
    if answer is not output:  # It is a `Command`, which may also route and write to the state.
        if (handoff := handoff_in(output)) and (not answer.text or judge(answer, call) == "succeeded"):
            mark = bookmark(handoff, attempt.messages)
            return entry._replace(reason="handed_off", content=answer.content, handoff=mark)
        updates = other_updates(output)
        if updates and not answer.text.strip():  # The result is in the state, so this is no failure.
            answer = answer_in(Command(update=updates), call)
        if attempt.is_node:
            entry = entry._replace(goto=tuple(name for name in targets(output) if isinstance(name, str)))
            has_failed |= reports_failure(updates)
    reason = "failed" if has_failed else judge(answer, call, attempt.options.accept, watcher.tools_used)
    return entry._replace(reason=reason, content=answer.content)


def _as_planner_sees_it(attempt: Attempt, entry: Entry, answer: ToolMessage) -> ToolMessage:
    options = attempt.options
    if entry.reason == "rejected":
        return answer.model_copy(update={"content": _wording.rejected(answer.content), "status": "error"})
    if options.after_success == "withdraw" and options.rules and entry.reason == "succeeded":
        earlier = sum(e.succeeded for e in attempt.past) + attempt.launched_ahead(options.tools)
        if earlier >= (options.rules.follow_ups or 0):
            return with_note(answer, _wording.CLOSED, note=_wording.CLOSED)
    return answer


def blocked(attempt: Attempt, plan: Plan, place: int) -> Outcome:
    """The answer to a call that the plan does not launch."""
    call = attempt.calls[place]
    if place in plan.errors:
        text = _wording.no_key("job", plan.errors[place])
        return Outcome(
            entry=_entry(attempt, plan, place, "invalid_call"), output=reply(call, "invalid_call", text)
        )
    decision = plan.decisions[place]
    if isinstance(decision, Return | Hold | Refuse):
        return _answered(attempt, place, plan.spawns[place], decision)
    return Outcome(entry=plan.spawns[place].entry("twin"), output=reply(call, "twin", _wording.TWIN_PENDING))


def _answered(attempt: Attempt, place: int, spawn: Spawn, decision: Return | Hold | Refuse) -> Outcome:
    rules = attempt.options.rules
    assert rules
    reason: Reason = "duplicate" if isinstance(decision, Return) else decision.reason
    entry, source = spawn.entry(reason), decision.result if isinstance(decision, Return) else None
    if source and rules.follow_ups != 0:  # It counts as that job, also where `same_job=` has said so.
        entry = entry._replace(fingerprint=source.fingerprint or spawn.fingerprint)
    answer = reply(attempt.calls[place], reason, _explained(decision, spawn, rules))
    return Outcome(entry=entry, output=answer, source=source)


def _explained(decision: Return | Hold | Refuse, spawn: Spawn, rules: Rules) -> Content:
    match decision:
        case Return(result, can_rerun):
            return _wording.replay(result, can_rerun=can_rerun)
        case Hold("possible_duplicate", doubts):
            return _wording.possible_duplicate(doubts)
        case Hold(_, doubts):
            return _wording.may_have_acted(doubts, can_be_asked=spawn.can_be_asked)
        case Refuse("too_many_failures", failures):
            is_another_job = any(failure.fingerprint != spawn.fingerprint for failure in failures)
            return _wording.too_many_failures(failures, can_be_asked=is_another_job and rules.follow_ups != 0)
        case Refuse("too_many_jobs"):
            return _wording.too_many_jobs(rules.follow_ups or 0)
    return _wording.OUTCOME_UNKNOWN


def _recovered(attempt: Attempt, spawn: Spawn, decision: Return, saved: Stored) -> Outcome:
    """The work is done and this state does not know it: another process did it, or a crash lost it."""
    first, output, call = decision.result, saved.get("output"), attempt.call
    entry = first._replace(key=spawn.key, tool=spawn.tool, reason="recovered", job=spawn.job)
    entry = entry._replace(fingerprint=first.fingerprint or spawn.fingerprint, goal=first.goal or spawn.goal)
    outcome = partial(Outcome, entry=entry, source=first, recovered=output)
    is_same_step = saved.get("step") == entry.step
    if output is not None and is_same_step and saved["call_id"] == call["id"]:
        return outcome(output=output)
    answer = reply(
        call, "recovered", _wording.replay(entry._replace(reason="succeeded"), can_rerun=decision.can_rerun)
    )
    # Within one step, the task that did the work applies its update.
    if output is None or is_same_step or isinstance(output, BaseMessage):
        return outcome(output=answer)
    return outcome(
        output=with_update(Command(update=other_updates(output), goto=targets(output)), {}, [answer])
    )


def twin_of(first: Entry, twin: Entry, call: ToolCall) -> tuple[Entry, BaseMessage]:
    """What a call gets when an earlier one in its message was for the same job, and ended as `first`."""
    reason: State = first.reason if first.blocked else "twin_failed"
    content = first.content if first.blocked and first.content else _wording.TWIN_FAILED
    if first.succeeded:
        reason, content = "duplicate", _wording.replay(first, can_rerun=False)
    return twin._replace(reason=reason), reply(call, reason, content)


async def answer_twins(attempt: Attempt, plan: Plan, outcome: Outcome) -> list[tuple[Entry, BaseMessage]]:
    """Answers and reports the calls that have waited for this one."""
    first, answers = outcome.entry, []
    if kind_of(first.reason) == "refusal" or first.reason == "duplicate":
        first = first._replace(content=answer_in(outcome.output, attempt.call).content)
    for place, decision in plan.decisions.items():
        # A call that equals this one, id and all, has taken itself for the first too.
        is_twin = isinstance(decision, Twin) and decision.first.key == first.key
        if is_twin and attempt.calls[place] != attempt.call and not attempt.options.observes:
            answers.append(twin_of(first, plan.spawns[place].entry("twin"), attempt.calls[place]))
            await report(attempt, place, answers[-1][0])
    return answers


async def awaited_twin(attempt: Attempt, plan: Plan) -> Outcome | None:
    """Answers a twin once the call that runs has ended, or gives None if that call has no result."""
    spawn, twin = plan.spawns[attempt.place], plan.decisions[attempt.place]
    assert isinstance(twin, Twin)
    with attempt.options.memory.using(memory_key(attempt.record.id)) as memory:
        claims, waits_left = JobClaims(attempt, spawn, memory), _WAITS_FOR_A_START
        for wait in waits():
            claimed = [e for e in await claims.elsewhere() if e.key == f"{twin.first.key}!"]
            first = claimed[0] if claimed else memory.unsaved.get(twin.first.key)
            if first and first.reason == "running":
                waits_left = 2
            elif first and not first.succeeded:
                entry, answer = twin_of(first, spawn.entry("twin"), attempt.call)
                break
            elif first and first.content is not None:
                # The result keeps its form, so that middleware further out redacts it as it does the first.
                entry, answer = spawn.entry("duplicate"), reply(attempt.call, "duplicate", first.content)
                break
            elif not (waits_left := waits_left - 1):
                return None
            await attempt.mode.sleep(wait)
    await report(attempt, attempt.place, entry)
    return Outcome(entry=entry, output=answer)


def _entry(attempt: Attempt, plan: Plan, place: int, reason: State) -> Entry:
    if place in plan.spawns:
        return plan.spawns[place].entry(reason)
    return Entry(attempt.keys[place], attempt.calls[place]["name"], reason, job="invalid")
