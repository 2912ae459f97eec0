"""What a host hands to `carry_out`, and what it gets back: the options, one attempt, and its outcome."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig

from handoff_gate._durable.claims import Memory
from handoff_gate._durable.journal import current_journal
from handoff_gate._durable.ledger import SqlStore
from handoff_gate._events import GateEvent, Listener
from handoff_gate._hosts.history import FOLLOW_UP, History, goal_of, ids_in, keys_of, without_follow_up
from handoff_gate._hosts.outputs import Output, as_json, canonical
from handoff_gate._hosts.turns import Turn, opening
from handoff_gate._mode import Mode
from handoff_gate._record import Content, Entry, Reason, Record, State, Stored, capped, digest, kind_of
from handoff_gate._rules import Rules, Spawn, fingerprint_of, parse, worker_of
from handoff_gate._worker import Accept, WorkerResult

AfterSuccess = Literal["replay", "withdraw", "finish"]
"""
- `"replay"`: answer repeats with the result.
- `"withdraw"`: also say, in the last worker's answer, that the tool is closed.
- `"finish"`: end the run with the worker's result, with no further model call.
"""
SameJob = Callable[[ToolCall, WorkerResult], bool | None] | BaseChatModel
Work = Callable[[ToolCall], Awaitable[Output]]

NODE_CALL = "node:"
"""Starts the id of an attempt that no tool call stands behind."""
_EMPTY_DECLARATIONS = ("", "none", "null", "false", "no", "n/a")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A guard's options. `HandoffGate` explains them. A companion has only `tools`, and no `rules`."""

    tools: tuple[str, ...]
    rules: Rules | None = None
    after_success: AfterSuccess = "replay"
    accept: Accept | None = None
    max_replays: int | None = None
    job: Callable[[ToolCall], object] | None = None
    same_job: SameJob | None = None
    turn: Turn | None = None
    ledger: SqlStore | None = None
    observes: bool = False
    memory: Memory = field(default_factory=Memory)

    @property
    def asks(self) -> bool:
        """Whether the planner is offered the argument `follow_up`."""
        return self.rules is not None and self.rules.follow_ups != 0 and not self.observes

    def spawn(self, call: ToolCall, key: str) -> Spawn:
        """Raises whatever `job=` raises."""
        tool, goal = call["name"], goal_of(call)
        declared = " ".join(str(call["args"].get(FOLLOW_UP)).lower().split())
        follow_up = "" if declared in _EMPTY_DECLARATIONS else digest(declared, 6)
        return Spawn(key, tool, goal, fingerprint_of(tool, goal), self.job_of(call), follow_up)

    def job_of(self, call: ToolCall) -> str:
        return str(canonical(self.job(without_follow_up(call)))).replace("\n", " ") if self.job else ""


@dataclass
class Passage:
    """What the guards on one call tell each other. This is the only part of an attempt that changes."""

    listeners: list[Listener] = field(default_factory=list)
    has_started: bool = False
    blocked_keys: Collection[str] = ()
    """The calls of this message that the gate does not launch."""
    refusal: Reason | None = None
    """Set by a companion that has answered in place of the worker."""
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One call that asks for a worker, and all that is known when it arrives."""

    options: Options
    passage: Passage
    mode: Mode
    config: RunnableConfig
    record: Record
    messages: History = ()
    """The history up to the planner's message."""
    step: str
    """The id of that message, or of the graph's step."""
    calls: Sequence[ToolCall]
    """The unanswered calls of the step, in order, as the model wrote them."""
    place: int
    """Which of them this attempt is."""
    is_node: bool = False
    """Whether the worker is a node, whose update and route are its result."""
    is_payload: bool = False
    """Whether code made the calls, so that only equal ones are the same and nobody can answer a hold."""
    is_plain_edge: bool = False
    """Whether the call's arguments are a graph's whole state, which is no goal and not for a model to see."""
    has_news: Callable[[Entry], bool] = lambda result: False
    """For a call with no goal, whether anything has come in since this result."""
    runs_in_thread: bool = False
    ends_the_run: bool = False
    """Whether the message calls only this tool and it has `return_direct`, so that no model call follows."""

    @property
    def call(self) -> ToolCall:
        return self.calls[self.place]

    @cached_property
    def keys(self) -> list[str]:
        return keys_of(self.step, self.calls)

    @cached_property
    def past(self) -> list[Entry]:
        """This step's own attempts are left out, so that all of its tasks decide alike."""
        step = self.keys[self.place].partition("/")[0]
        return [entry for entry in self.record.entries(self.options.tools) if not entry.key.startswith(step)]

    @cached_property
    def request(self) -> str:
        place = opening(self.messages) if self.past else None
        return "" if place is None else capped(self.messages[place].content)

    def known(self) -> set[str]:
        """The ids of the planner's messages. A worker may be given them, and they are not its work."""
        return ids_in(self.messages)

    def launched_ahead(self, tools: Collection[str]) -> int:
        """Counts the earlier calls of this message that run. Every task agrees on it, also after a resume."""
        ahead = zip(self.calls[: self.place], self.keys, strict=False)
        return sum(call["name"] in tools and key not in self.passage.blocked_keys for call, key in ahead)

    def spawn(self, place: int) -> Spawn:
        call, key = self.calls[place], self.keys[place]
        if self.is_payload:
            arguments = {} if self.is_plain_edge else call["args"]
            fingerprint = digest(as_json([call["name"], canonical(arguments)]))
            job = self.options.job_of(call)
            spawn = Spawn(key, call["name"], as_json(arguments), fingerprint, job, can_be_asked=False)
        else:
            spawn = self.options.spawn(call, key)
        parsed = None if self.is_payload else parse(spawn.tool, spawn.goal)
        if not (self.is_plain_edge or (parsed and not parsed[1].spelling)):
            return spawn
        results = [e for e in self.past if e.succeeded and e.fingerprint == spawn.fingerprint]
        return spawn._replace(has_new_input=bool(results) and self.has_news(results[-1]))


@dataclass(frozen=True, kw_only=True)
class Outcome:
    entry: Entry
    output: Output
    """The worker's output, or the gate's answer."""
    source: Entry | None = None
    """The earlier attempt whose result is returned."""
    recovered: Output = None
    """That attempt's output, if it came from a claim."""
    learned: Sequence[Entry] = ()
    """Earlier attempts that the record did not have."""
    writes: Mapping[str, Stored] = field(default_factory=dict)
    observed: State | None = None
    """Under `observe=True`, the reason for which the call would have been blocked."""


def memory_key(run_id: str) -> str:
    return f"{run_id}/{depth()}"


def depth() -> int:
    """Counts the gated workers around the caller. A planner inside a worker must not wait for that worker."""
    return outer.depth + 1 if (outer := current_journal()) else 0


def thread_of(config: RunnableConfig) -> str | None:
    thread = config.get("configurable", {}).get("thread_id")
    return None if thread is None else str(thread)


def reply(call: ToolCall, reason: State, content: Content) -> BaseMessage:
    """The gate's own answer to a call. A return is a success, and a refusal an error."""
    if (call["id"] or "").startswith(NODE_CALL):
        return AIMessage(content, name=call["name"])
    status = "success" if kind_of(reason) == "return" else "error"
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"], status=status)


def event_for(entry: Entry, call_id: str | None, record: Record, config: RunnableConfig) -> GateEvent:
    return GateEvent(
        kind=kind_of(entry.reason),
        reason=cast(Reason, entry.reason),
        tool=entry.tool,
        tool_call_id=call_id or "",
        job=entry.job or None,
        thread=thread_of(config),
        turn=record.turn,
        worker=None if kind_of(entry.reason) == "stop" else worker_of(entry),
        goal=capped(entry.goal) or None,
    )
