"""Tells where one run ends and the next begins. A run is one user turn: new input from outside the graph.

The history cannot tell that alone, because graphs also write `HumanMessage`s of their own. Two more facts
settle it. No new input arrives during one `invoke`, and the checkpoints show which `invoke` was a resume.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, takewhile
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, HumanMessage, SystemMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import START
from langgraph.runtime import ExecutionInfo, get_runtime

from handoff_gate._durable.claims import waits
from handoff_gate._errors import GateError
from handoff_gate._hosts import compat
from handoff_gate._hosts.history import History, contents_of, history, ids_in, stamps, steps_in
from handoff_gate._hosts.state import read_record
from handoff_gate._mode import Mode
from handoff_gate._record import Record, digest, merge, step_key, upgraded

Turn = Callable[[Any, RunnableConfig], object]
"""Names the turn, given the graph's state and config."""

_WAITS_FOR_A_SAVE = 9
"""That is about two seconds."""
_APPROVAL = re.compile(r"(?i)y|yes|n|no|ok|okay|go|done|continue|retry|approved?|accept(ed)?|reject(ed)?")
"""A critique can hold these answers by chance."""


async def begin_run(state: Any, config: RunnableConfig, mode: Mode, turn: Turn | None) -> Record:
    """The record with which an agent starts: empty, unless it has worked on this turn before."""
    record, is_live = read_record(state, config)
    if record and is_live and (record.is_named or not turn):  # Another guard has begun it.
        return record
    messages = history(state)
    last = _with_stamps(record, messages)
    if turn:
        return _named_run(last, str(turn(state, config)), state, config)
    place = opening(messages, is_start=True)
    if last and messages and compat.is_marked_as_internal(messages[-1]):
        return _carried_on(last)
    if last and await _was_woken(last, messages[place:], config, mode):
        return _next_run(last, state, config, None)
    if last and place is not None and _began_with(last, messages, place):
        return _carried_on(last)
    if last and is_nested() and await _has_had_no_input(last, messages, config, mode):
        return _carried_on(last)
    return _next_run(last, state, config, place)


def agent_run(state: Any, config: RunnableConfig, turn: Turn | None) -> Record:
    """The current run of an agent, whose start `begin_run` has usually marked."""
    record, is_live = read_record(state, config)
    if record and is_live:
        return record
    # This is a resume, or a turn entered with `Command(goto=...)`, which passes no start hook.
    messages = history(state)
    place = opening(messages)
    is_unanswered = place and not any(isinstance(message, AIMessage) for message in messages[place:])
    is_new = place and is_unanswered and _is_final(messages[place - 1])
    if record and not (place and is_new and messages[place].id != record.turn):
        return _carried_on(record)
    if turn:
        return _named_run(record, str(turn(state, config)), state, config)
    return _next_run(record, state, config, place)


async def graph_run(
    state: Any, config: RunnableConfig, mode: Mode, turn: Turn | None, workers: Collection[str] = ()
) -> Record:
    """The current run of a graph with no start hook. `workers` may sign their reports as humans."""
    record, is_live = read_record(state, config)
    if record and is_live:
        return record
    if turn:
        return _named_run(record, str(turn(state, config)), state, config)
    messages = history(state)
    place = opening(messages, workers=workers)
    if record and await _was_woken(record, messages[place:], config, mode):
        return _next_run(record, {"messages": messages}, config, None)
    if record and place is not None:
        # A message that stands before the run's own work is a summary, or else the user's, edited.
        precedes_work = not steps_in(messages[place:]).isdisjoint(e.step for e in record.attempts.values())
        is_summary = precedes_work and messages[place].id != record.turn
        if is_summary or _began_with(record, messages, place):
            return _carried_on(record)
    if record and await _has_had_no_input(record, messages, config, mode):
        return _carried_on(record)
    # With no user's message and no checkpoints to go by, a resume looks like new input.
    if record and place is None and compat.saver_of(config) is None:
        return _carried_on(record)
    return _next_run(record, {"messages": messages}, config, place)


def opening(messages: History, *, workers: Collection[str] = (), is_start: bool = False) -> int | None:
    """The place of the newest message that may have come from outside: a user's, or a wake-up."""
    for place in reversed(range(len(messages))):
        message = messages[place]
        if message.type in ("ai", "tool") or compat.is_marked_as_internal(message) or message.name in workers:
            continue
        if isinstance(message, HumanMessage):
            return place
        if place and isinstance(message, SystemMessage | ChatMessage):
            is_input = is_start and place == len(messages) - 1 and messages[place - 1].type == "tool"
            if is_input or _is_final(messages[place - 1]):
                return place
    return None


def execution() -> ExecutionInfo:
    if (info := get_runtime().execution_info) is None:
        raise GateError("The gate works only inside a running graph.")
    return info


def is_nested() -> bool:
    return "|" in execution().checkpoint_ns


def _with_stamps(record: Record | None, messages: History) -> Record | None:
    """The last run, from the state if it was kept, and from the stamps that the history has."""
    found = list(stamps(messages))
    if record is None and not found:
        return None
    stored = record.dump() if record else dict(upgraded(found[-1]))
    for stamp in found:
        if stamp["id"] == stored["id"]:
            stored = merge(stored, {**stamp, "number": stored["number"]})
    return Record.load(stored) if record else Record.load(stored)._replace(gated=())


def _began_with(record: Record, messages: History, place: int) -> bool:
    """A reducer that only appends gives a message no id, and never moves it, so its place names it."""
    name = messages[place].id
    is_named_alike = record.turn == name if name else (record.turn or "").endswith(f"#{place}")
    return is_named_alike and record.request in ("", digest(contents_of(messages[place])))


def _carried_on(record: Record) -> Record:
    return record._replace(invocation=invocation().name) if is_nested() else record


def _named_run(last: Record | None, name: str, state: Any, config: RunnableConfig) -> Record:
    if last and last.is_named and last.turn == name:
        return _carried_on(last)
    return _next_run(last, state, config, None)._replace(turn=name, is_named=True)


def _next_run(last: Record | None, state: Any, config: RunnableConfig, place: int | None) -> Record:
    run = Record(number=last.number + 1 if last else 1, id=execution().checkpoint_id, turn=None)
    messages = history(state)
    asked = next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)
    if asked and asked.tool_calls:
        run = run._replace(starts_after=step_key(asked.id or ""))
    if place is not None:
        message = messages[place]
        run = run._replace(turn=message.id or f"{run.id}#{place}", request=digest(contents_of(message)))
    return _carried_on(run._replace(branch=_branch(state, config))) if is_nested() else run


def _branch(state: Any, config: RunnableConfig) -> str:
    """Names a planner inside a larger graph by its input, and by its place among siblings with that input."""
    given = [contents_of(message) for message in history(state) if message.type in ("system", "human")]
    values = state.items() if isinstance(state, Mapping) else ()
    scalars = sorted((k, v) for k, v in values if isinstance(v, str | int | float) and k != "remaining_steps")
    inputs = digest(repr([given, scalars]))
    own_graph = execution().checkpoint_ns.rpartition("|")[0]
    around = [checkpoint for name, checkpoint in compat.checkpoint_ids(config).items() if name != own_graph]
    with _lock:
        siblings = invocation().planners[inputs, *around]
        return f"{inputs}#{siblings.setdefault(own_graph, len(siblings))}"


def _is_final(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not message.tool_calls


@dataclass
class Invocation:
    """One `invoke` of the outermost graph. Names sort by time."""

    name: str = field(default_factory=lambda: f"{time.time_ns():x}{uuid4().hex[:6]}")
    planners: dict[tuple[str, ...], dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    input_id: str | None = None
    """The checkpoint of the newest input, once a gated function has looked it up."""
    openings: set[str] = field(default_factory=set)
    """The ids of the messages that `WriteOnce` has taken for the start of the turn."""


_lock = threading.RLock()


def invocation() -> Invocation:
    """LangGraph hands one `RunControl` down to everything that runs during an `invoke`."""
    with _lock:
        return _invocation_of(get_runtime().control or object())


@lru_cache(maxsize=1024)
def _invocation_of(control: object) -> Invocation:
    return Invocation()


async def _was_woken(record: Record, turn: History, config: RunnableConfig, mode: Mode) -> bool:
    """Whether input has come that is written as the assistant's, such as a timer's tool call and its result.

    In the history it looks like the run going on, so only the checkpoint of that input tells.
    """
    if not any(map(_is_final, turn[:-1])) or (is_nested() and record.invocation == invocation().name):
        return False
    given, _ = await _input_at(await newest_input(config, mode, since=record.id), config, mode)
    return _is_assistants(given)


async def start_of_input(messages: History, config: RunnableConfig, mode: Mode) -> int | None:
    """The place of the user's message or wake-up that the newest input added to the history.

    It is None if the checkpoints do not tell, or if the input was something else, such as a tool's answer.
    """
    said = "" if (place := opening(messages)) is None else messages[place].text
    given, before = await _input_at(await newest_input(config, mode, newest_message=said), config, mode)
    place = 0 if _is_assistants(given) else opening(given)
    if place is None or (first := given[place]).id in ids_in(before):
        return None

    def is_first(message: BaseMessage) -> bool:
        # A message that was given as a tuple or a dict got its id only later.
        return message.id == first.id if first.id else message.model_copy(update={"id": None}) == first

    return next((place for place in reversed(range(len(messages))) if is_first(messages[place])), None)


async def _input_at(checkpoint: str | None, config: RunnableConfig, mode: Mode) -> tuple[History, History]:
    """The messages that the outermost graph was given at this checkpoint, and those that it had by then."""
    saver = compat.saver_of(config)
    saved = await _saved(saver, checkpoint, mode) if saver and checkpoint else None
    values = saved.checkpoint["channel_values"] if saved else {}
    return history(values.get(START)), history(values)


def _is_assistants(given: History) -> bool:
    """Whether an input is a wake-up that is written as the assistant's."""
    is_marked = any(map(compat.is_marked_as_internal, given))
    return bool(given) and given[0].type == "ai" and opening(given) is None and not is_marked


async def _has_had_no_input(record: Record, messages: History, config: RunnableConfig, mode: Mode) -> bool:
    if is_nested() and record.invocation == invocation().name:
        return True
    place = opening(messages)
    said = "" if place is None else messages[place].text
    return await newest_input(config, mode, since=record.id, newest_message=said) == ""


async def newest_input(
    config: RunnableConfig, mode: Mode, since: str = "", newest_message: str = ""
) -> str | None:
    """The checkpoint at which the outermost graph last had input from outside.

    It is "" if there has been none since the checkpoint `since`, and None if the checkpoints do not tell.
    """
    saver, wanted = compat.saver_of(config), compat.checkpoint_ids(config).get("")
    if saver is None or not wanted or execution().thread_id is None:
        return None
    saved = await _saved(saver, wanted, mode)
    for wait in islice(waits(), 0 if saved else _WAITS_FOR_A_SAVE):  # LangGraph saves in the background.
        await mode.sleep(wait)
        if saved := await _saved(saver, wanted, mode):
            break
    said = [newest_message] if newest_message else []
    if saved and wanted <= since:  # The step in which the run began is still going on, as in an entrypoint.
        return wanted if _carries_an_answer(saved, said) else ""
    while saved and saved.checkpoint["id"] > since:
        if _is_input(saved, said):
            return saved.checkpoint["id"]
        earlier = (saved.parent_config or {}).get("configurable", {}).get("checkpoint_id")
        parent = await _saved(saver, earlier, mode) if earlier else None
        is_next_step = parent and parent.metadata.get("step", 0) + 1 == saved.metadata.get("step")
        saved = parent if parent and is_next_step else None
    return "" if saved else None


async def _saved(saver: BaseCheckpointSaver[Any], checkpoint: str, mode: Mode) -> CheckpointTuple | None:
    names = {"thread_id": execution().thread_id, "checkpoint_ns": "", "checkpoint_id": checkpoint}
    config: RunnableConfig = {"configurable": names}
    saved = saver.get_tuple(config) if mode is Mode.SYNC else await saver.aget_tuple(config)
    return saved if saved and saved.checkpoint["id"] == checkpoint else None


def _is_input(saved: CheckpointTuple, said: list[str]) -> bool:
    """Adds this step's `HumanMessage`s to `said`, since one may carry an answer given at an earlier step."""
    source = saved.metadata.get("source")
    if source == "update":  # `update_state` has added a user's message, or something else.
        newest_first = reversed(history(saved.checkpoint["channel_values"]))
        unanswered = takewhile(lambda message: message.type not in ("ai", "tool"), newest_first)
        return any(message.type == "human" for message in unanswered)
    in_this_step = []
    for task, channel, value in saved.pending_writes or ():
        written = (
            history({"messages": value if isinstance(value, list) else [value]})
            if channel.endswith("messages")
            else ()
        )
        if (place := opening(written)) is not None:
            if task == compat.CALLERS_TASK:
                return True
            in_this_step.append(str(written[place].text))
    said += in_this_step
    return source == "input" or _carries_an_answer(saved, said) or _fills_in_an_answer(saved, in_this_step)


def _carries_an_answer(saved: CheckpointTuple, said: list[str]) -> bool:
    """A short answer such as "yes" must be most of the message, or a critique could hold it by chance."""
    return any(
        answer in text and 2 * len(answer) >= min(len(text), 20)
        for answer in _answers_at(saved)
        for text in said
    )


def _fills_in_an_answer(saved: CheckpointTuple, written: list[str]) -> bool:
    """Whether the resumed step has put an answer, such as a name from a form, into a message of its own."""
    return any(
        answer and not _APPROVAL.fullmatch(answer) and re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text)
        for answer in _answers_at(saved)
        for text in written
    )


def _answers_at(saved: CheckpointTuple) -> Iterator[str]:
    """The texts with which a person resumed this step."""
    return _texts_in(
        [value for _, channel, value in saved.pending_writes or () if channel == compat.RESUME_CHANNEL]
    )


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str | BaseMessage):
        yield str(value if isinstance(value, str) else value.text).strip()
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(part)
