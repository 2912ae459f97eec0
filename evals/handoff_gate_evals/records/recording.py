"""The `recording` of a case that was made from a trace: what each model replied, and each tool answered.

The review writes it, and the harness plays it back. Users keep these files, so the format is versioned.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from handoff_gate_evals.errors import InputError

SCHEMA_VERSION = 1
COLUMN = "recording"


class _StrictModel(BaseModel, extra="forbid"):
    pass


class RecordedAnswer(_StrictModel):
    """What a tool gave back."""

    content: Any = None
    is_error: bool = False
    has_raised: bool = False
    command: dict[str, Any] | None = None
    """For a tool that returned a `Command`, its `goto`, its `graph` and its `update` without the messages."""


class RecordedCall(_StrictModel):
    id: str
    """No other call of the recording has it."""
    name: str
    args: Any = {}
    answer: RecordedAnswer | None = None
    """None if the tool did not run, as when a gate blocked the call."""
    runs: bool = False
    """Whether playback runs the real tool, because it launches a recorded worker or only hands off."""
    write: int | None = None
    """For a write, a number that its repeats share."""
    worker: "RecordedAgent | None" = None


class RecordedReply(_StrictModel):
    text: str = ""
    calls: list[RecordedCall] = []
    nodes: list[str] = []
    """The graph nodes that it was given in, the outermost first."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    starts: "list[RecordedAgent]" = []
    """The workers that the graph's edges launched after it."""


class RecordedAgent(_StrictModel):
    """The planner, or one launch of a worker."""

    goal: str = ""
    job: int | None = None
    """For a job that was asked for more than once, a number that its launches share."""
    node: str | None = None
    """For a worker that runs outside any tool, the graph node that it runs in."""
    brief: str | None = None
    """For such a worker, the first user message of its prompt."""
    replies: list[RecordedReply] = []
    calls: list[RecordedCall] = []
    """The tool calls that its code made, and no model."""
    starts: "list[RecordedAgent]" = []
    """The workers that the graph's edges launched before its first reply."""

    @property
    def is_known_by_brief(self) -> bool:
        """Whether a node's own code runs it, so that neither a tool call nor a node tells it apart."""
        return bool(self.brief) and not self.node

    def own_calls(self) -> list[RecordedCall]:
        return [*(call for reply in self.replies for call in reply.calls), *self.calls]

    def team(self) -> "Iterator[RecordedAgent]":
        """The agent, and every worker under it."""
        yield self
        launched = [call.worker for call in self.own_calls() if call.worker]
        for worker in (*launched, *self.starts, *(each for reply in self.replies for each in reply.starts)):
            yield from worker.team()

    def all_calls(self) -> list[RecordedCall]:
        return [call for agent in self.team() for call in agent.own_calls()]


class Recording(_StrictModel):
    schema_version: int = SCHEMA_VERSION
    agent: RecordedAgent
    spawn_tools: list[str] = []
    read_tools: list[str] = []
    write_tools: list[str] = []
    """What the review knew of the tools. A live run is judged with the same."""
    rewritten_arguments: dict[str, list[str]] = {}
    """For each tool, the arguments that the app had changed by the time that a write of it was made."""

    def stored(self) -> dict[str, Any]:
        return {"schema_version": self.schema_version} | self.model_dump(exclude_defaults=True)


def read_recording(stored: Any, where: str) -> Recording:
    """Raises `InputError`, which starts with `where`, for one that is damaged or from a newer release."""
    version = stored.get("schema_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise InputError(f"{where} has schema version {version}; upgrade handoff-gate to read it.")
    try:
        return Recording.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, [COLUMN, *problem["loc"]]))
        raise InputError(
            f"{where} is damaged ({place[-100:]}: {problem['msg']}); make it again with review --cases."
        ) from None
