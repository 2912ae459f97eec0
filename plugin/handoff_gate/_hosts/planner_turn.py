"""An agent's hook on the model: it brings the record up to date, and may end the run."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langgraph.config import get_config
from langgraph.types import Command

from handoff_gate._attempt import Options, event_for, memory_key
from handoff_gate._durable.claims import RunMemory
from handoff_gate._endings import last_message, reason_to_stop, with_leftovers
from handoff_gate._events import Listener, emit
from handoff_gate._hosts.handoffs import settled
from handoff_gate._hosts.history import (
    History,
    exchanges,
    last_request,
    spawned_nothing,
    stamped,
    stamps,
    steps_in,
    with_texts,
)
from handoff_gate._hosts.state import LIVE, as_agent_update, as_update, part_of
from handoff_gate._hosts.turns import agent_run, is_nested
from handoff_gate._mode import Mode
from handoff_gate._record import KEY, Entry, Record, Stored, attempt_key, step_key
from handoff_gate._rules import left_undone
from handoff_gate._spawn import twin_of
from handoff_gate._worker import judge

ModelHandler = Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
ModelOutput = ModelResponse[Any] | ExtendedModelResponse[Any]


def is_idle(options: Options, state: Any) -> bool:
    """Whether nothing has been spawned in this run. Most model calls stop at this check, at little cost."""
    stored = state[KEY]
    if not stored[LIVE] or "attempts" in stored:
        return False
    is_quiet = spawned_nothing(state["messages"], options.tools)
    return memory_key(stored["id"]) not in options.memory if is_quiet is None else is_quiet


async def planner_turn(
    options: Options,
    listeners: Sequence[Listener],
    request: ModelRequest[Any],
    handler: ModelHandler,
    mode: Mode,
) -> ModelOutput:
    """Brings the record up to date, and then calls the model or ends the run in its place."""
    state: Any = request.state
    config, messages = get_config(), state["messages"]
    stored = agent_run(state, config, options.turn)
    with options.memory.using(memory_key(stored.id)) as memory:
        record = settled(
            _caught_up(options, stored, messages, memory), options.tools, messages, options.accept
        )
        waiting = record
        record, twins = _with_twins_answered(options, waiting, messages)
        record = _with_lost_texts(record, stored, messages, memory, is_resumed=not state[KEY][LIVE])

        def as_shown() -> list[Entry]:
            return with_texts(with_texts(record, messages), request.messages).entries(options.tools)

        events = [event_for(entry, answer.tool_call_id, record, config) for entry, answer in twins]
        if reason := reason_to_stop(options, record.entries(options.tools)):
            planner = next((m for m in reversed(messages) if isinstance(m, AIMessage)), AIMessage(""))
            response = ModelResponse([last_message(reason, as_shown(), planner.name)])
            stop = Entry(attempt_key(planner.id or "", "stop"), options.tools[0], reason)
            record = record._replace(attempts={**record.attempts, stop.key: stop})
            events.append(event_for(stop, None, record, config))
        else:
            if twins:  # Middleware further out may have redacted the prompt and not the state.
                _, in_prompt = _with_twins_answered(options, waiting, request.messages)
                answers: dict[str | None, Any] = {answer.id: answer for _, answer in in_prompt if answer.id}
                request = request.override(messages=[answers.get(m.id, m) for m in request.messages])
            response = await handler(request)
            may_have_leftovers = is_final(response) and not options.observes
            if may_have_leftovers and any(entry.blocked for entry in record.attempts.values()):
                response = _amended(response, lambda last: with_leftovers(last, left_undone(as_shown())))
        _forget_what_is_saved(memory, record, is_over=is_final(response))

    for event in events:
        await emit(event, listeners, config, mode)
    if is_final(response) and record.attempts and is_nested() and not options.observes:
        # The graph around the agent may keep only this message.
        stamp = record._replace(
            attempts={key: e.without_texts() for key, e in record.attempts.items()}, writes={}
        )
        response = _amended(response, lambda last: stamped(last, stamp))
    if twins:
        response = replace(response, result=[*(answer for _, answer in twins), *response.result])
    changed = [entry for key, entry in record.attempts.items() if stored.attempts.get(key) is not entry]
    part = part_of(stored, changed, record.writes)
    if not state[KEY][LIVE]:
        update = as_update(part._replace(gated=options.tools if options.rules else ()))
    elif part.attempts or part.writes:
        update = as_agent_update(changed, part.writes, state)
    else:
        return response
    return ExtendedModelResponse(response, Command(update=update))


def _caught_up(options: Options, record: Record, messages: History, memory: RunMemory) -> Record:
    """Adds the last step's attempts: from their stamps, from this process, or else from their answers.

    Other middleware may have dropped a stamp, or have answered a call itself, as when a human declines it.
    """
    asked, _ = last_request(messages)
    step = messages[max(len(asked) - 1, 0) :]
    found = {key: entry.without_texts() for key, entry in memory.unsaved.items()}
    writes = dict(memory.writes)
    for stamp in map(Record.load, stamps(step[1:])):
        if stamp.id == record.id:
            found |= stamp.attempts
            writes |= stamp.writes
    is_earlier_run = bool(step) and step_key(step[0].id or "") == record.starts_after
    for key, call, answer in exchanges(() if is_earlier_run else step):
        if answer and call["name"] in options.tools and key not in found and key not in record.attempts:
            found[key] = _answered_elsewhere(options, key, call, answer)
    # Parallel workers end in any order, and the record keeps the order in which they were asked for.
    places = {key: place for place, (key, _, _) in enumerate(exchanges(step))} if len(found) > 1 else {}
    in_order = sorted(found, key=lambda key: places.get(key, -1))
    new = {key: found[key] for key in in_order if key not in record.attempts}
    return record._replace(attempts={**record.attempts, **new}, writes={**writes, **record.writes})


def _answered_elsewhere(options: Options, key: str, call: ToolCall, answer: ToolMessage) -> Entry:
    try:
        return options.spawn(call, key).entry(judge(answer, call)).without_texts()
    except Exception:  # `job=` has raised.
        return Entry(key, call["name"], "invalid_call", job="invalid")


def _with_twins_answered(
    options: Options, record: Record, messages: History
) -> tuple[Record, list[tuple[Entry, ToolMessage]]]:
    """Gives each waiting twin the result of the call that ran, as the planner is shown it."""
    if not any(entry.reason == "twin" for entry in record.entries(options.tools)):
        return record, []
    entries = with_texts(record, messages).entries(options.tools)
    twins, attempts = [], dict(record.attempts)
    places = {key: (call, answer) for key, call, answer in exchanges(messages)}
    for twin in (entry for entry in entries if entry.reason == "twin"):
        beside = [e for e in entries if (e.step, e.job) == (twin.step, twin.job) and e.reason != "twin"]
        ran = [entry for entry in beside if entry.fingerprint == twin.fingerprint] or beside
        first = max(ran, key=lambda e: (e.succeeded, e.blocked), default=twin._replace(reason="failed"))
        call, pending = places.get(twin.key, (ToolCall(name=twin.tool, args={}, id=""), None))
        entry, answer = twin_of(first, twin, call)
        attempts[twin.key] = entry.without_texts()
        if pending and isinstance(answer, ToolMessage):
            twins.append((entry, answer.model_copy(update={"id": pending.id})))
    return record._replace(attempts=attempts), twins


def _with_lost_texts(
    record: Record, stored: Record, messages: History, memory: RunMemory, *, is_resumed: bool
) -> Record:
    """Copies into the record the goals and results that a summary or a trim has taken from the history."""
    fresh = {
        key: entry._replace(goal=memory.unsaved.get(key, entry).goal)
        for key, entry in record.attempts.items()
        if (is_resumed or key not in stored.attempts) and not entry.goal
    }
    with_goals = with_texts(record._replace(attempts=fresh), messages).attempts
    memory.shown |= {key: entry for key, entry in with_goals.items() if entry.goal}
    # Summaries and trims cut from the start, so while the oldest attempt is there, all of them are.
    oldest = next(iter(memory.shown.values()), None)
    if oldest is None or any(step_key(message.id or "") == oldest.step for message in messages):
        return record
    present = steps_in(messages)
    lost = [memory.shown.pop(key) for key, entry in list(memory.shown.items()) if entry.step not in present]
    texts = {e.key: e._replace(content=None) if e.blocked else e for e in lost if e.key in record.attempts}
    return record._replace(attempts={**record.attempts, **texts})


def _forget_what_is_saved(memory: RunMemory, record: Record, *, is_over: bool) -> None:
    """Frees what the record now holds. A claim whose note has no "key" is a write of `WriteOnce`."""
    memory.unsaved = {key: entry for key, entry in memory.unsaved.items() if key not in record.attempts}
    if is_over:
        memory.shown.clear()
    if memory.users == 1:  # Otherwise a second dispatch of the step is still waiting for the result.
        memory.forget_results(lambda note: "key" not in note or _has_succeeded(record, note))
        memory.writes.clear()


def _has_succeeded(record: Record, note: Stored) -> bool:
    job = note["job"], note["fingerprint"]
    return any(
        e.succeeded and (e.job, e.fingerprint) == job for e in reversed(list(record.attempts.values()))
    )


def is_final(response: ModelResponse[Any]) -> bool:
    last = response.result[-1] if response.result else None
    return response.structured_response is not None or (isinstance(last, AIMessage) and not last.tool_calls)


def _amended(response: ModelResponse[Any], change: Callable[[AIMessage], AIMessage]) -> ModelResponse[Any]:
    result: list[BaseMessage] = [change(m) if isinstance(m, AIMessage) else m for m in response.result]
    return replace(response, result=result)
