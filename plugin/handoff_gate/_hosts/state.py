"""The record's place in a graph's state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NotRequired, Self

from langchain.agents.middleware import AgentState
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.runnables import RunnableConfig
from langgraph.channels import BaseChannel
from langgraph.graph import MessagesState
from langgraph.managed import RemainingSteps

from handoff_gate._errors import GateError
from handoff_gate._hosts.compat import read_state
from handoff_gate._record import KEY, Entry, Record, Stored, absorb, merge

LIVE = "live"
"""Set on a record that a guard wrote during this very `invoke`. It is never checkpointed."""
OLDER = "handoff_gate_older"
"""Where an agent keeps the earlier attempts of a long run. A checkpointer saves only the keys that change."""
_MOST_RECENT = 8
_FROM_GUARD = "from_guard"
_MOVED = "moved"


class RecordChannel(BaseChannel[Stored, Stored, Stored]):
    """Merges records as a reducer would, and also knows whether its record is live."""

    __slots__ = ("live", "stored")

    def __init__(self, typ: Any = dict, key: str = "") -> None:
        super().__init__(typ, key)
        self.stored: Stored = {}
        self.live = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordChannel)

    @property
    def ValueType(self) -> Any:
        return self.typ

    @property
    def UpdateType(self) -> Any:
        return self.typ

    def get(self) -> Stored:
        return {**self.stored, LIVE: self.live}

    def is_available(self) -> bool:
        return True

    def update(self, values: Sequence[Stored]) -> bool:
        if not values:
            return False
        before = self.stored
        for value in values:
            if _FROM_GUARD in value:
                self.stored, self.live = merge(self.stored, unmarked(value)), True
            if moved := value.get(_MOVED):
                kept = {key: entry for key, entry in self.stored["attempts"].items() if key not in moved}
                self.stored = {**self.stored, "attempts": kept}
        for value in values:  # These are the graph's input, or what a subgraph hands back.
            if _FROM_GUARD not in value and (record := unmarked(value)):
                self.stored = (absorb if self.live else merge)(self.stored, record)
        return self.stored != before

    def checkpoint(self) -> Stored:
        return self.stored

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = type(self)(self.typ, self.key)
        channel.stored = checkpoint if isinstance(checkpoint, dict) else {}
        return channel

    def copy(self) -> Self:
        channel = type(self)(self.typ, self.key)
        channel.stored, channel.live = self.stored, self.live
        return channel


class GateState(MessagesState):
    """The state to extend in a graph that uses `tool_node` or `node`."""

    handoff_gate: NotRequired[Annotated[Stored, RecordChannel]]
    remaining_steps: NotRequired[RemainingSteps]
    """Filled in by LangGraph. langgraph-supervisor takes no state without it."""


class GuardedAgentState(AgentState[Any]):
    handoff_gate: NotRequired[Annotated[Stored, PrivateStateAttr, RecordChannel]]
    handoff_gate_older: NotRequired[Annotated[Stored, PrivateStateAttr, RecordChannel]]


def read_record(state: Any, config: RunnableConfig) -> tuple[Record | None, bool]:
    """The stored record, and whether it is live."""
    stored = state[KEY] if isinstance(state, Mapping) and KEY in state else read_state(config, KEY)
    if not isinstance(stored, Mapping) or LIVE not in stored:
        raise GateError(
            "This graph's state cannot hold the gate's record. Make it extend handoff_gate.GateState "
            "(for create_supervisor, pass state_schema=GateState)."
        )
    if len(stored) == 1:
        return None, False
    older = unmarked(state.get(OLDER, {})) if isinstance(state, Mapping) else {}
    return Record.load(merge(older, unmarked(stored))), stored[LIVE]


def unmarked(value: Mapping[str, Any]) -> Stored:
    """The record without the marks that only the channel reads."""
    record = dict(value)
    for mark in (LIVE, _FROM_GUARD, _MOVED):
        record.pop(mark, None)
    return record


def part_of(record: Record, entries: Iterable[Entry], writes: Mapping[str, Stored]) -> Record:
    """The record with only what is new in it. The channel merges that into the whole."""
    new_writes = {slot: write for slot, write in writes.items() if slot not in record.writes}
    return record._replace(attempts={entry.key: entry for entry in entries}, writes=new_writes)


def as_update(record: Record) -> dict[str, Any]:
    return {KEY: {**record.dump(), _FROM_GUARD: True}}


def as_agent_update(entries: Iterable[Entry], writes: Mapping[str, Stored], state: Any) -> dict[str, Any]:
    """Adds to a run that the state already holds, and now and then moves its earlier attempts aside."""
    stored, attempts = state[KEY], {entry.key: entry.dump() for entry in entries}
    header: Stored = {"version": stored["version"], "number": stored["number"], _FROM_GUARD: True}
    update: Stored = {**header, "attempts": attempts} | ({"writes": dict(writes)} if writes else {})
    recent = stored.get("attempts", {})
    if len(recent) < _MOST_RECENT:
        return {KEY: update}
    moved = [key for key in recent if key not in attempts]
    return {KEY: {**update, _MOVED: moved}, OLDER: {**header, "attempts": recent}}
