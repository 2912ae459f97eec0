"""Where records stand in a graph: under a key of its state, and as stamps in the metadata of messages.

The state always names the current turn. It and the stamps also hold those attempts that the journal cannot
keep, and those that `not_run` must find in a graph's result.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NotRequired, Self

from langchain.agents.middleware import AgentState
from langchain.agents.middleware.types import PrivateStateAttr
from langgraph.channels import BaseChannel
from langgraph.graph import MessagesState
from langgraph.managed import RemainingSteps

from handoff_gate._base.compat import read_state
from handoff_gate._base.errors import GateError
from handoff_gate._base.formats import KEY, Stored, merge, merge_copy
from handoff_gate._base.messages import Message, Messages, with_metadata

_LIVE = "live"
"""Set on a record that a guard wrote during this very `invoke`. It is never checkpointed."""
_FROM_GUARD = "from_guard"
_OLDER = "handoff_gate_older"
"""Where version 2 kept the earlier attempts of a long turn."""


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
        return {**self.stored, _LIVE: self.live}

    def is_available(self) -> bool:
        return True

    def update(self, values: Sequence[Stored]) -> bool:
        if not values:
            return False
        before = self.stored
        for value in values:
            if _FROM_GUARD in value:
                self.stored, self.live = merge(self.stored, _unmarked(value)), True
        for value in values:  # These are the graph's input, or what a subgraph hands back.
            if _FROM_GUARD not in value and (record := _unmarked(value)):
                self.stored = (merge_copy if self.live else merge)(self.stored, record)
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
    """The state to extend in a graph that uses `tool_node` or `node`.

    Example:
        ```python
        class State(GateState):
            customer: str
        ```
    """

    handoff_gate: NotRequired[Annotated[Stored, RecordChannel]]
    remaining_steps: NotRequired[RemainingSteps]
    """Filled in by LangGraph. langgraph-supervisor takes no state without it."""


class GuardedAgentState(AgentState[Any]):
    handoff_gate: NotRequired[Annotated[Stored, PrivateStateAttr, RecordChannel]]
    handoff_gate_older: NotRequired[Annotated[Stored, PrivateStateAttr, RecordChannel]]


def read_record(state: Any) -> tuple[Stored, bool]:
    """The state's record, which is empty before the first turn, and whether it is live."""
    stored = state[KEY] if isinstance(state, Mapping) and KEY in state else read_state(KEY)
    if not isinstance(stored, Mapping) or _LIVE not in stored:
        raise GateError(
            "This graph's state cannot hold the gate's record. Make it extend handoff_gate.GateState "
            "(for create_supervisor, pass state_schema=GateState)."
        )
    return _unmarked(stored), stored[_LIVE]


def records_in(state: Any, messages: Messages) -> list[Stored]:
    """Every record that the state and these messages hold, of any turn."""
    record, _ = read_record(state)
    older = state.get(_OLDER, {}) if isinstance(state, Mapping) else {}
    found = [{**older, "id": record["id"]}] if record and older.get("number") == record["number"] else []
    return [*found, *filter(None, [record]), *stamps(messages)]


def as_update(record: Stored) -> dict[str, Any]:
    """A write to the state. The channel merges it with what is there."""
    return {KEY: {**record, _FROM_GUARD: True}}


def stamped(message: Message, record: Stored) -> Message:
    return with_metadata(message, **{name: value for name, value in record.items() if name != "gated"})


def stamps(messages: Messages) -> Iterator[Stored]:
    for message in messages:
        if "version" in (stamp := message.response_metadata.get(KEY, ())):
            yield stamp


def _unmarked(value: Mapping[str, Any]) -> Stored:
    """The record without the marks that only the channel reads. Version 2 also had the mark "moved"."""
    return {name: field for name, field in value.items() if name not in (_LIVE, _FROM_GUARD, "moved")}
