"""Reads from a thread's checkpoints when the outermost graph last had input from outside.

The history cannot tell that alone, because graphs also write `HumanMessage`s of their own.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import START

from handoff_gate._base import compat
from handoff_gate._base.messages import Messages, contents_of, ids_in, messages_of, opening
from handoff_gate._base.mode import either, is_sync, sleep, waits
from handoff_gate._base.outputs import parts
from handoff_gate._turns.invocation import thread_id

_LONGEST_SAVE = timedelta(seconds=2)
_APPROVAL = re.compile(r"(?i)y|yes|n|no|ok|okay|go|done|continue|retry|approved?|accept(ed)?|reject(ed)?")
"""A critique can hold these answers by chance."""


async def follows_a_cut_off_run(turn_id: str) -> bool:
    """Whether the run before the newest input, in the turn `turn_id`, raised, was cancelled or died."""
    if compat.saves_each_step() or not compat.checkpointer():
        last = await unfinished_before(await newest_input())
    else:  # This run has saved nothing yet, so the newest checkpoint is where the last one ended.
        if (last := await _saved(None)) is None or last.checkpoint["id"] < turn_id:
            return True
        last = await _if_unfinished(last)
    return last is not None and not compat.ended_in_a_pause(last)


async def unfinished_before(start: str | None) -> CheckpointTuple | None:
    """The last checkpoint of the run before the input `start`, if that run was cut off or paused."""
    saved = await _saved(start) if start else None
    if saved is None or (source := saved.metadata.get("source")) not in ("input", "update"):
        return None
    if source == "input":
        return await _if_unfinished(await _parent(saved))
    # An edit forks from the middle of a run, which says nothing of how that run ended.
    last = await _last_step_before(saved)
    # A chat that waits at `interrupt_before` for each update is unfinished too, and shows neither of these.
    return last if last and (compat.failed_tasks(last) or compat.paused_tasks(last)) else None


async def has_raised(graph: str) -> bool:
    """Whether this run of a subgraph has failed."""
    saved = await _saved(None, graph)
    return saved is not None and bool(compat.failed_tasks(saved))


async def was_updated(since: str) -> bool:
    """Whether the newest input came after the checkpoint `since`, and through `update_state`."""
    saved = await _saved(start) if (start := await newest_input(since=since)) else None
    return saved is not None and saved.metadata.get("source") == "update"


async def input_of(saved: CheckpointTuple) -> str | None:
    return await _input_leading_to(saved, "", [])


async def _if_unfinished(last: CheckpointTuple | None) -> CheckpointTuple | None:
    while last and last.metadata.get("source") == "update":  # The app may have added an apology.
        last = await _parent(last)
    return last if last and compat.is_unfinished(last) else None


async def descends_from(checkpoint: str) -> bool:
    """Whether the outermost graph has come here by way of that checkpoint, and not on a fork before it."""
    saved = await _current()
    while saved and saved.checkpoint["id"] > checkpoint:
        saved = await _parent(saved)
    return saved is not None and saved.checkpoint["id"] == checkpoint


async def is_woken_as_assistant(since: str) -> bool:
    """Whether input has come that is written as the assistant's, such as a timer's tool call."""
    given, _ = await _input_at(await newest_input(since=since))
    return _is_assistants(given)


async def start_of_input(messages: Messages) -> int | None:
    """The place of the user's message or wake-up that the newest input added to the history.

    It is None if the checkpoints do not tell, or if the input was something else, such as a tool's answer.
    """
    said = "" if (place := opening(messages)) is None else messages[place].text
    given, before = await _input_at(await newest_input(newest_message=said))
    place = 0 if _is_assistants(given) else opening(given)
    if place is None or (first := given[place]).id in ids_in(before):
        return None

    def is_first(message: BaseMessage) -> bool:
        # A message that was given as a tuple or a dict got its id only later.
        return message.id == first.id if first.id else message.model_copy(update={"id": None}) == first

    return next((place for place in reversed(range(len(messages))) if is_first(messages[place])), None)


async def _input_at(checkpoint: str | None) -> tuple[Messages, Messages]:
    """The messages that the outermost graph was given at this checkpoint, and those that it had by then."""
    saved = await _saved(checkpoint) if checkpoint else None
    values = saved.checkpoint["channel_values"] if saved else {}
    return messages_of(values.get(START)), messages_of(values)


def _is_assistants(given: Messages) -> bool:
    """Whether an input is a wake-up that is written as the assistant's."""
    is_marked = any(map(compat.is_marked_as_internal, given))
    return bool(given) and given[0].type == "ai" and opening(given) is None and not is_marked


async def newest_input(since: str = "", newest_message: str = "") -> str | None:
    """The checkpoint at which the outermost graph last had input from outside.

    It is "" if there has been none since the checkpoint `since`, and None if the checkpoints do not tell.
    """
    saved, said = await _current(), [newest_message] if newest_message else []
    # The step in which the run began may still be going on, as in an entrypoint.
    if saved and saved.checkpoint["id"] <= since:
        return saved.checkpoint["id"] if _carries_an_answer(saved, said) else ""
    return await _input_leading_to(saved, since, said)


async def _current() -> CheckpointTuple | None:
    """The checkpoint at which the outermost graph stands, if it saves each step."""
    if not (compat.saves_each_step() and (wanted := compat.checkpoint_ids().get("")) and thread_id()):
        return None
    saved = await _once_saved(wanted, _has_callers_command)
    if saved is None or not compat.paused_tasks(saved):
        return saved
    answers = compat.CALLERS_TASK, compat.RESUME_CHANNEL, compat.answers_at_hand()
    return saved._replace(pending_writes=[*(saved.pending_writes or ()), answers])


async def _once_saved(checkpoint: str, is_whole: Callable[[CheckpointTuple], bool]) -> CheckpointTuple | None:
    """Reads a checkpoint until it `is_whole`, and gives it as it is if that takes too long.

    LangGraph saves checkpoints and their writes in the background, and in no fixed order.
    """
    pauses, waited = waits(), 0.0
    while True:
        saved = await _saved(checkpoint)
        if (saved and is_whole(saved)) or waited >= _LONGEST_SAVE.total_seconds():
            return saved
        await sleep(pause := next(pauses))
        waited += pause


def _has_callers_command(saved: CheckpointTuple) -> bool:
    """Only a `Command` takes a graph on from the end of a run, and it may bring the user's message."""
    return not compat.is_end_of_run(saved) or compat.CALLERS_TASK in compat.finished_tasks(saved)


def _has_its_results(passed: CheckpointTuple) -> bool:
    """Whether an earlier step's saved writes hold the caller's input and the results of its paused tasks."""
    awaited = compat.paused_tasks(passed)
    if awaited and not compat.answers_by_interrupt():
        awaited.add(compat.CALLERS_TASK)
    return _has_callers_command(passed) and awaited <= compat.finished_tasks(passed)


def _follows_a_fresh_step(saved: CheckpointTuple) -> bool:
    """Whether the step before this checkpoint ran so lately that its writes may still be on their way."""
    age = datetime.now(UTC) - datetime.fromisoformat(saved.checkpoint["ts"])
    return saved.metadata.get("source") == "loop" and age < _LONGEST_SAVE


async def _input_leading_to(saved: CheckpointTuple | None, since: str, said: list[str]) -> str | None:
    while saved and saved.checkpoint["id"] > since:
        is_update = saved.metadata.get("source") == "update"
        if not is_update and _is_input(saved, said):
            return saved.checkpoint["id"]
        parent = await _parent(saved)
        if is_update and _adds_a_request(saved, parent):
            return saved.checkpoint["id"]
        is_next_step = parent and parent.metadata.get("step", 0) + 1 == saved.metadata.get("step")
        if parent and is_next_step and _follows_a_fresh_step(saved) and not _has_its_results(parent):
            parent = await _once_saved(parent.checkpoint["id"], _has_its_results)
        saved = parent if is_next_step else None
    return "" if saved else None


async def _saved(checkpoint: str | None, graph: str = "") -> CheckpointTuple | None:
    """A checkpoint of a graph, by default the outermost, or with None its newest."""
    if (saver := compat.checkpointer()) is None:
        return None
    names = {"thread_id": thread_id(), "checkpoint_ns": graph, "checkpoint_id": checkpoint}
    saved = await either(saver.get_tuple, saver.aget_tuple)({"configurable": names})
    return saved if saved and checkpoint in (None, saved.checkpoint["id"]) else None


async def _parent(saved: CheckpointTuple) -> CheckpointTuple | None:
    earlier = (saved.parent_config or {}).get("configurable", {}).get("checkpoint_id")
    return await _saved(earlier) if earlier else None


async def _last_step_before(update: CheckpointTuple) -> CheckpointTuple | None:
    """The newest checkpoint before this update that a run has saved, on whichever fork."""
    saver = compat.checkpointer()
    assert saver, "It has saved this update."
    graph: RunnableConfig = {"configurable": {"thread_id": thread_id(), "checkpoint_ns": ""}}
    query: dict[str, Any] = {"filter": {"source": "loop"}, "before": update.config, "limit": 1}
    found: list[CheckpointTuple] = []
    with suppress(NotImplementedError):  # A graph runs on a checkpointer that cannot list.
        if is_sync():
            found = list(saver.list(graph, **query))
        else:
            found = [each async for each in saver.alist(graph, **query)]
    return next(iter(found), None)


def _adds_a_request(update: CheckpointTuple, parent: CheckpointTuple | None) -> bool:
    """Whether `update_state` has brought a user's message. After a run, any unanswered one counts."""
    now = messages_of(update.checkpoint["channel_values"])
    unanswered = takewhile(lambda message: message.type not in ("ai", "tool"), reversed(now))
    before: Messages = []
    if parent and not (compat.is_end_of_run(parent) or compat.is_ended_by_update(parent)):
        before = messages_of(parent.checkpoint["channel_values"])
    added = Counter(_requests_in(now)) - Counter(_requests_in(before))
    return any(request in added for request in _requests_in(unanswered))


def _requests_in(messages: Iterable[BaseMessage]) -> list[tuple[str | None, str]]:
    users = (each for each in messages if each.type == "human" and not compat.is_marked_as_internal(each))
    return [(message.id, contents_of(message)) for message in users]


def _is_input(saved: CheckpointTuple, said: list[str]) -> bool:
    """Adds this step's `HumanMessage`s to `said`, since one may carry an answer given at an earlier step."""
    in_this_step = []
    for task, channel, value in saved.pending_writes or ():
        if not channel.endswith("messages"):
            continue
        written = messages_of({"messages": parts(value)})
        if (place := opening(written)) is not None:
            if task == compat.CALLERS_TASK:
                return True
            in_this_step.append(str(written[place].text))
    said += in_this_step
    is_new_run = saved.metadata.get("source") == "input"
    return is_new_run or _carries_an_answer(saved, said) or _fills_in_an_answer(saved, in_this_step)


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
