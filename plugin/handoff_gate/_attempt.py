"""One spawn attempt on its way through the guards. However many it passes, it ends in one event."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from handoff_gate._events import GateEvent, Listener, Reason, emit, kind_of
from handoff_gate._handoffs import bookmark
from handoff_gate._mode import Mode
from handoff_gate._outputs import (
    Output,
    answer_in,
    as_json,
    handoff_in,
    messages_in,
    parts,
    update_of,
    with_answer,
    with_update,
)
from handoff_gate._record import Content, Entry, Record, attempt_key
from handoff_gate._results import Accept, judge, reports_failure
from handoff_gate._runs import History, agent_run, graph_run, stamped
from handoff_gate._state import as_update

Host = Literal["agent", "tool_node", "supervisor", "node"]
Proceed = Callable[[ToolCall], Awaitable[Output]]
Stage = Callable[["Attempt", Proceed, ToolCall], Awaitable[Output]]

NODE_CALL = "node:"
"""Starts the id of an attempt that no tool call stands behind."""


@dataclass(kw_only=True)
class Attempt:
    host: Host
    mode: Mode
    config: RunnableConfig
    state: Any
    messages: History
    """The history up to the planner's request."""
    step: str
    call: ToolCall
    calls: Sequence[ToolCall]
    """The unanswered calls of this step in order, this one among them."""
    is_only_task: bool = False
    """No other task takes up the step's calls for other jobs."""
    runs_in_thread: bool = False
    goal: str = ""
    """What to show as the goal, where the call's arguments will not do."""

    # Filled in by the guards.
    listeners: list[Listener] = field(default_factory=list)
    deferred: list[Stage] = field(default_factory=list)
    """Companions listed before a gate, which it runs if it lets the call through."""
    held: set[str | None] = field(default_factory=set)
    """The calls of this step that a gate will not let through."""
    job: str = ""
    follow_up: str = ""
    dropped: tuple[str, ...] = ()
    gate: tuple[str, ...] = ()
    """The tools of the gate that it has reached, if any."""
    started: bool = False
    entry: Entry | None = None
    twins: list[tuple[ToolCall, Entry, BaseMessage]] = field(default_factory=list)
    """Calls of this step for the same job, which this attempt answers."""
    twins_answered: bool = False
    is_twin: bool = False

    @cached_property
    def record(self) -> Record:
        """The run's record. An attempt whose guards never read it does not write it either."""
        if self.host == "agent":
            return agent_run(self.state)
        workers = [self.call["name"]] if self.host == "node" else []
        return graph_run(self.state, self.messages, self.config, workers)

    @property
    def ahead(self) -> Sequence[ToolCall]:
        return self.calls[: self.place(self.call)]

    def place(self, call: ToolCall) -> int:
        """Some providers give all of a message's calls one id, and middleware may have edited this one."""
        alike = [place for place, each in enumerate(self.calls) if each["id"] == call["id"]]
        asked = call["name"], call["args"]
        return next((n for n in alike if (self.calls[n]["name"], self.calls[n]["args"]) == asked), alike[0])

    def key(self, call: ToolCall) -> str:
        """The call's key in the record."""
        namesakes = sum(each["id"] == call["id"] for each in self.calls[: self.place(call)])
        return attempt_key(self.step, call["id"]) + "'" * namesakes

    @property
    def known(self) -> set[str]:
        """The ids of the planner's messages. A worker may be given them, and they are not its work."""
        return {message.id for message in self.messages if message.id}

    def decide(self, reason: Reason, **details: Any) -> Entry:
        self.entry = self._entry(reason, **details)
        return self.entry

    def _entry(self, reason: Reason, **details: Any) -> Entry:
        return Entry(
            tool=self.call["name"],
            step=self.step,
            reason=reason,
            job=self.job,
            follow_up=self.follow_up,
            **details,
        )

    def answer(self, reason: Reason, content: Content) -> BaseMessage:
        """The gate's own answer, in place of a worker's."""
        self.decide(reason, content="" if reason == "duplicate" else content)
        return reply(self.call, reason, content)

    async def start(self, work: Awaitable[Output]) -> Output:
        self.started = True
        try:
            return await work
        except ParentCommand as leaving:  # a subgraph has finished, with a command for this graph
            return replace(leaving.args[0], graph=None)

    def conclude(
        self, output: Output, call: ToolCall, accept: Accept | None = None, tools_used: tuple[str, ...] = ()
    ) -> Entry:
        """Decides how the worker that gave `output` ended."""
        answer = answer_in(output, call, self.known)
        details = {"goal": self.goal or as_json(call["args"]), "content": answer.content}
        if self.host == "node" and any(reports_failure(update_of(part)) for part in parts(output)):
            return self.decide("failed", **details)
        if (handoff := handoff_in(output)) and judge(answer, call) == "succeeded":
            return self.decide("handed_off", handoff=bookmark(handoff, self.messages), **details)
        return self.decide(judge(answer, call, accept, tools_used), **details)

    async def run(self, guarded: Awaitable[Output]) -> Output:
        """Awaits the guards and the worker, reports how the attempt ended, and saves the record."""
        try:
            output = await guarded
        except GraphBubbleUp:  # a pause: the attempt goes on after the resume
            raise
        except BaseException as error:
            stop: Reason = "raised" if isinstance(error, Exception) else "cancelled"
            # Not `decide`: a worker in a thread is still running, and will decide for itself.
            await self._report(self.call, self._entry(stop if self.started else "gate_error"))
            raise
        if self.is_twin:
            return output
        entry = self.entry or self.conclude(output, self.call)
        decisions = [(self.call, entry), *((call, twin) for call, twin, _ in self.twins)]
        for call, decision in decisions:
            await self._report(call, decision)
        if "record" not in vars(self):
            return output
        self.record.attempts.update({self.key(call): e for call, e in decisions[::-1]})
        return self._saving(output, entry)

    def _saving(self, output: Output, entry: Entry) -> Output:
        answers = [] if self.twins_answered else [answer for _, _, answer in self.twins]
        handoff = handoff_in(output)
        if handoff and all(message.id != self.step for message in messages_in(handoff)):
            answers = []  # the handoff leaves the twins' calls behind
        if self.host == "agent" and (handoff or entry.succeeded or entry.failed):
            only = None if handoff else self.key(self.call)
            output = with_answer(output, self.call, lambda answer: stamped(answer, self.record, only))
        return with_update(output, as_update(self.record), answers)

    async def _report(self, call: ToolCall, entry: Entry) -> None:
        dropped = self.dropped if call is self.call else ()
        await emit(event_for(call, entry, dropped), self.listeners, self.config, self.mode)


def event_for(call: ToolCall, entry: Entry, dropped: tuple[str, ...] = ()) -> GateEvent:
    return GateEvent(
        kind=kind_of(entry.reason),
        reason=entry.reason,
        tool=call["name"],
        tool_call_id=call["id"] or "",
        job=entry.job.strip("\n").replace("\n", "/") or None,
        dropped=dropped,
    )


def reply(call: ToolCall, reason: Reason, content: Content) -> BaseMessage:
    """The gate's own answer to a call. A return is a success, and a refusal an error."""
    if (call["id"] or "").startswith(NODE_CALL):
        return AIMessage(content, name=call["name"])
    status = "success" if kind_of(reason) == "return" else "error"
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"], status=status)


def last_request(messages: History, call: ToolCall | None = None) -> tuple[History, list[ToolCall]]:
    """The history up to the model's last message (the last that holds `call`), and its unanswered calls."""
    for place in reversed(range(len(messages))):
        asked = messages[place]
        if isinstance(asked, AIMessage) and (
            not call or any(c["id"] == call["id"] for c in asked.tool_calls)
        ):
            answered = {m.tool_call_id for m in messages[place:] if isinstance(m, ToolMessage)}
            answered.discard(call["id"] or "" if call else "")
            return messages[: place + 1], [c for c in asked.tool_calls if c["id"] not in answered]
    return messages, [call] if call else []
