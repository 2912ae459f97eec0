"""Tells where one run ends and the next begins. A run is one user turn."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.runtime import ExecutionInfo, get_runtime

from handoff_gate._errors import GateError
from handoff_gate._record import KEY, Record, check_version, merge
from handoff_gate._state import read_record

History = Sequence[BaseMessage]


def history(state: Any) -> History:
    messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
    if not isinstance(messages, list | tuple):
        return []
    return [m for each in messages for m in ((each,) if isinstance(each, BaseMessage) else _converted(each))]


def _converted(item: Any) -> History:
    """A reducer other than `add_messages` leaves tuples and dicts as they came."""
    try:
        return convert_to_messages([item])
    except (ValueError, TypeError, KeyError, NotImplementedError):
        return []


def execution() -> ExecutionInfo:
    if (info := get_runtime().execution_info) is None:
        raise GateError("The gate works only inside a running graph.")
    return info


def begin_run(state: Any) -> Record:
    """The record with which an agent starts: empty, unless it has worked on this user message before."""
    record, live = read_record(state, {})
    if record and live:  # a companion has begun it
        return record
    messages = history(state)
    fresh = _next_run(record, messages, opening(messages))
    if fresh.turn is None:
        return fresh
    if record and record.turn == fresh.turn:
        return replace(record, number=fresh.number, gated=[])
    # An agent inside a swarm or a larger graph loses its state when it is left. The history keeps a copy.
    stored: dict[str, Any] = {}
    for message in messages:
        if stamp := _stamp_on(message, fresh.turn):
            stored = merge(stored, {**stamp, "number": fresh.number, "gated": []})
    return Record.load(stored) if stored else fresh


def agent_run(state: Any) -> Record:
    """The current run of an agent, where `begin_run` has usually marked the start."""
    record, live = read_record(state, {})
    if record and live:
        return record
    # A turn entered with `Command(goto=...)` passes no start hook.
    messages = history(state)
    place = opening(messages)
    if record and not (place and messages[place].id != record.turn and _is_final(messages[place - 1])):
        return record
    return _next_run(record, messages, place)


def graph_run(state: Any, messages: History, config: RunnableConfig, workers: Collection[str] = ()) -> Record:
    """The current run of a graph with no start hook, given the history that led to this attempt."""
    record, live = read_record(state, config)
    if record and live:
        return record
    attempts = record.attempts.values() if record else ()
    place = opening(messages, {*workers, *(entry.tool for entry in attempts)})
    if place is None:
        return record or _next_run(None, messages, None)
    # A reducer that only appends gives a message no id, and never moves it.
    name, nameless = messages[place].id, f"#{place}"
    if record:
        if record.turn and (record.turn == name or (not name and record.turn.endswith(nameless))):
            return record
        steps = {entry.step for entry in attempts}
        if any(message.id in steps for message in messages[place:]):  # a summary, put before the run's work
            return record
    fresh = _next_run(record, messages, place)
    return replace(fresh, turn=name or fresh.id + nameless)


def stamped(message: ToolMessage, record: Record, only: str | None = None) -> ToolMessage:
    """`message` with a copy of the record, or of the one attempt that it answers, for `begin_run`."""
    if only is not None:
        record = replace(record, attempts={only: record.attempts[only]})
    stamp = record.dump()
    for entry in stamp["attempts"].values():
        if entry["content"] == message.content:
            del entry["content"]
    return message.model_copy(update={"response_metadata": {**message.response_metadata, KEY: stamp}})


def _stamp_on(message: BaseMessage, turn: str) -> dict[str, Any] | None:
    if not (stamp := message.response_metadata.get(KEY)) or stamp.get("turn") != turn:
        return None
    check_version(stamp)
    attempts = {key: {"content": message.content, **entry} for key, entry in stamp["attempts"].items()}
    return {**stamp, "attempts": attempts}


def _next_run(last: Record | None, messages: History, place: int | None) -> Record:
    return Record(
        number=last.number + 1 if last else 1,
        id=execution().checkpoint_id,
        turn=None if place is None else messages[place].id,
    )


def opening(messages: History, workers: Collection[str] = ()) -> int | None:
    """The place of the user's newest message. LangChain marks those that it writes with `lc_source`."""
    for place in reversed(range(len(messages))):
        message = messages[place]
        is_users = "lc_source" not in message.additional_kwargs and message.name not in workers
        if isinstance(message, HumanMessage) and is_users:
            return place
    return None


def _is_final(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not message.tool_calls
