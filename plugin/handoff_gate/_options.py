"""A guard's options, in the form in which the pipeline reads them. `HandoffGate` explains each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig

from handoff_gate._base.events import Listener
from handoff_gate._base.judging import Accept, WorkerResult
from handoff_gate._base.messages import without_follow_up
from handoff_gate._claims.ledger import SqlStore
from handoff_gate_rules.launches import Rules
from handoff_gate_rules.tools import ToolKind, kind_of_tool
from handoff_gate_rules.values import as_json, canonical

AfterSuccess = Literal["replay", "withdraw", "finish"]
SameJob = Callable[[ToolCall, WorkerResult], bool | None] | BaseChatModel
NameTurn = Callable[[Any, RunnableConfig], object]


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """A companion has only `tools`. With no `rules`, every call is launched."""

    tools: tuple[str, ...]
    rules: Rules | None = None
    after_success: AfterSuccess = "replay"
    accept: Accept | None = None
    max_replays: int | None = None
    job: Callable[[ToolCall], object] | None = None
    same_job: SameJob | None = None
    turn: NameTurn | None = None
    ledger: SqlStore | None = None
    listeners: Sequence[Listener] = ()
    observes: bool = False
    guards_writes: bool = False
    reads: Collection[str] = ()
    writes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The tools that the app calls writes, each with the arguments that decide, if it names any."""

    @property
    def asks(self) -> bool:
        """Whether the gate may ask the planner for a `follow_up`, and so must offer that argument."""
        if self.rules is None or self.observes:
            return False
        return self.guards_writes or not (self.rules.is_once and self.rules.relaunches_unknown)

    def job_of(self, call: ToolCall) -> str:
        """Raises whatever `job=` raises."""
        return str(canonical(self.job(without_follow_up(call)))).replace("\n", " ") if self.job else ""

    def kind_of(self, tool: str, hints: Mapping[str, Any] | None) -> ToolKind:
        return kind_of_tool(tool, hints, reads=self.reads, writes=self.writes)

    @property
    def is_once(self) -> bool:
        return self.rules is not None and self.rules.is_once

    def claim_key(self, job: str, fingerprint: str | None = None, rerun: int = 0) -> str:
        """Names a job in a ledger, and in its idempotency key. Version 1 had no fingerprint."""
        is_once = self.is_once and not rerun
        name = job if is_once or fingerprint is None else f"{job}\n{fingerprint}\n{rerun}"
        return as_json(["job", sorted(self.tools), name])
