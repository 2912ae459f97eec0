"""The gate's rules, as functions of the record: which job a call is for, and whether it may go ahead."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function

from handoff_gate import _wording
from handoff_gate._events import Reason, kind_of
from handoff_gate._outputs import canonical
from handoff_gate._record import Content, Entry, Record

AfterSuccess = Literal["replay", "withdraw", "finish"]
"""
- `"replay"`: answer later calls with the first result.
- `"withdraw"`: also take the tool off the model's list.
- `"finish"`: end the run with the worker's result, with no further model call.
"""
FOLLOW_UP = "follow_up"
"""The argument that the gate adds to a tool, and takes off again."""


@dataclass(frozen=True)
class Assignment:
    call: ToolCall
    job: str
    follow_up: str = ""
    error: Exception | None = None
    """What `job=` raised on this call."""


@dataclass(frozen=True, kw_only=True)
class Jobs:
    tools: tuple[str, ...]
    key: Callable[[ToolCall], object] | None
    follow_ups: int
    max_failures: int
    max_replays: int | None
    after_success: AfterSuccess

    def assign(self, record: Record, calls: Sequence[ToolCall]) -> list[Assignment]:
        """The jobs of one message's calls. Every task of the step works out the same answer."""
        tried = [entry for entry in record.entries(self.tools) if entry.succeeded or entry.failed]
        named = {(_base(entry.job), entry.follow_up): entry.job for entry in tried}
        taken = {entry.job for entry in tried if entry.succeeded}
        assigned = []
        for call in (call for call in calls if call["name"] in self.tools):
            try:
                base = str(canonical(self.key(self.stripped(call)))).replace("\n", " ") if self.key else ""
            except Exception as error:
                assigned.append(Assignment(call, f"invalid:{call['id']}", error=error))
                continue
            name = self._declared(call)
            # Only work after a success is a follow-up. A name given before that is one for the job itself.
            is_new = name and base in taken and _follow_ups_in(named.values()) < self.follow_ups
            job = named.setdefault((base, name), f"{base}\n{name}" if is_new else base)
            taken.add(job)
            assigned.append(Assignment(call, job, name))
        return assigned

    def success(self, record: Record, job: str | None = None) -> Entry | None:
        return next((entry for entry in record.entries(self.tools, job) if entry.succeeded), None)

    def block(self, record: Record, job: str) -> tuple[Reason, Content] | None:
        """Why the job may start no worker, and the answer to give instead."""
        if first := self.success(record, job):
            return "duplicate", self.replay(record, first)
        failures = [entry for entry in record.entries(self.tools, job) if entry.failed]
        if (count := len({entry.step for entry in failures})) >= self.max_failures:
            return "too_many_failures", _wording.too_many_failures(count, failures[-1])
        return None

    def replay(self, record: Record, first: Entry) -> Content:
        used = _follow_ups_in([entry.job for entry in record.entries(self.tools)])
        return _wording.replay(first, FOLLOW_UP if used < self.follow_ups else None)

    def twin(self, record: Record, first: Entry, call: ToolCall) -> tuple[Entry, Content]:
        """What a call gets when an earlier one in its message was for the same job, and ended as `first`."""
        reason: Reason = first.reason if first.blocked else "twin_failed"
        content = first.content if first.blocked else _wording.TWIN_FAILED
        if success := first if first.succeeded else self.success(record, first.job):
            reason, content = "duplicate", self.replay(record, success)
        return Entry(tool=call["name"], step=first.step, job=first.job, reason=reason), content

    def all_done(self, record: Record) -> bool:
        return len({e.job for e in record.entries(self.tools) if e.succeeded}) > self.follow_ups

    def ending(self, record: Record) -> Content | None:
        """What the run ends with, if it is to end now."""
        if self.after_success == "finish" and (success := self.success(record)):
            return success.content
        if self.max_replays is not None and self._wasted_turns(record) >= self.max_replays:
            return self._last_word(record)
        return None

    def _wasted_turns(self, record: Record) -> int:
        """The model turns with a blocked call since a worker last ran: a planner that gets on may go on."""
        entries = record.entries(self.tools)
        since = takewhile(lambda e: not e.succeeded and kind_of(e.reason) != "launch", reversed(entries))
        return len(
            {e.step for e in since if e.blocked} - {e.step for e in entries if e.succeeded or e.failed}
        )

    def _last_word(self, record: Record) -> Content:
        """What a stopped run ends with: the result of the job that was asked for, or its last failure."""
        blocked = [entry for entry in record.entries(self.tools) if entry.blocked][-1]
        failures = [entry for entry in record.entries(self.tools, blocked.job) if entry.failed]
        if blocked.reason == "worker_cap":
            return (self.success(record) or blocked).content
        if blocked.reason == "outcome_unknown":
            return _wording.ENDED_UNKNOWN
        return (self.success(record, blocked.job) or failures[-1]).content

    def stripped(self, call: ToolCall) -> ToolCall:
        if not self.follow_ups:
            return call
        return {**call, "args": {name: value for name, value in call["args"].items() if name != FOLLOW_UP}}

    def offered(self, tool: Any) -> Any:
        """The tool as the model sees it."""
        if not (self.follow_ups and isinstance(tool, BaseTool) and tool.name in self.tools):
            return tool
        schema = convert_to_openai_function(tool)["parameters"]
        argument = {"type": "string", "description": _wording.FOLLOW_UP}
        properties = {**schema.get("properties", {}), FOLLOW_UP: argument}
        return tool.model_copy(update={"args_schema": {**schema, "properties": properties}})

    def _declared(self, call: ToolCall) -> str:
        name = call["args"].get(FOLLOW_UP) if self.follow_ups else None
        words = " ".join(name.lower().split()) if isinstance(name, str) else ""
        return "" if words in ("none", "null", "false", "no", "n/a") else words  # ways to leave it out


def _base(job: str) -> str:
    return job.partition("\n")[0]


def _follow_ups_in(jobs: Iterable[str]) -> int:
    return len({job for job in jobs if "\n" in job})
