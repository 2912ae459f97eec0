"""Judges how a worker or a tool ended, and holds what the app's own checks are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import BaseMessage, ToolCall

from handoff_gate._base.compat import DECLINED
from handoff_gate._base.events import logger
from handoff_gate_rules.attempts import Attempt
from handoff_gate_rules.results import Ending, ending_of, is_failure, status_of_answer
from handoff_gate_rules.values import json_object


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerResult:
    """A worker's call and result, as `accept=` and `same_job=` are given them.

    Example:
        ```python
        gate = HandoffGate("task", accept=lambda result: "pay" in result.tools_used)
        ```
    """

    call: ToolCall
    text: str
    artifact: Any = None
    tools_used: tuple[str, ...] = ()
    """The names of the LangChain tools that the worker called in this process, each once."""


Accept = Callable[[WorkerResult], object]


@dataclass(frozen=True)
class UsedTools:
    """Rejects a worker that reports success and called no tool. Use its instance, `used_tools`."""

    ignored: frozenset[str] = frozenset()

    def ignoring(self, *tools: str) -> "UsedTools":
        """The same check, in which these tools (a search, a scratchpad) do not count as work."""
        return UsedTools(self.ignored | set(tools))

    def __call__(self, result: WorkerResult) -> bool:
        if result.tools_used:
            return not self.ignored.issuperset(result.tools_used)
        reported = (json_object(result.text) or {}).get("tool_calls")
        return isinstance(reported, int) and reported > 0


used_tools = UsedTools()
"""A check for `accept=` that rejects a worker that reports success and called no tool.

`used_tools.ignoring(*tools)` is the same check, in which the named tools do not count as work. The gate
cannot see into another process, so a worker there passes by reporting `{"tool_calls": N}`, with N above 0.

Example:
    ```python
    gate = HandoffGate("task", accept=used_tools.ignoring("write_todos"))
    ```
"""


def ending_in(answer: BaseMessage) -> Ending:
    """An answer with no words is no failure if it has an artifact, an image or a file."""
    text, is_error = str(answer.text), getattr(answer, "status", None) == "error"
    artifact = getattr(answer, "artifact", None)
    has_artifact = artifact.strip() if isinstance(artifact, str) else artifact is not None
    blocks = answer.content if isinstance(answer.content, list) else []
    has_media = any(isinstance(block, dict) and block.get("type") != "text" for block in blocks)
    if (has_artifact or has_media) and not (is_error or text.strip()):
        return "succeeded"
    return ending_of(text, is_error=is_error)


def is_declined(answer: BaseMessage) -> bool:
    return getattr(answer, "status", None) == "error" and answer.text.startswith(DECLINED)


def judge(
    attempt: Attempt,
    answer: BaseMessage,
    call: ToolCall,
    accept: Accept | None = None,
    tools_used: tuple[str, ...] = (),
) -> Ending:
    """Notes a worker's answer in its attempt, and how the attempt has therefore ended."""
    ending = ending_in(answer)
    attempt.content, attempt.is_pending = answer.content, ending == "pending"
    if is_failure(ending):
        attempt.reason = (
            "declined" if is_declined(answer) else ending if ending == "invalid_call" else "failed"
        )
        return ending
    attempt.reason = "succeeded"
    if accept is not None:
        artifact = getattr(answer, "artifact", None)
        result = WorkerResult(call=call, text=str(answer.text), artifact=artifact, tools_used=tools_used)
        try:
            attempt.reason = "succeeded" if accept(result) else "rejected"
        except Exception:
            logger.exception("accept= failed on the result of %s, which counts as a success", attempt.tool)
    return ending


def call_of(attempt: Attempt) -> ToolCall:
    return ToolCall(name=attempt.tool, args=json_object(attempt.goal) or {}, id=None)


def status_of_write(answer: BaseMessage) -> Literal["done", "unknown", "failed"]:
    """Whether a tool has written. One that timed out may have."""
    return status_of_answer(str(answer.text), is_error=getattr(answer, "status", None) == "error")
