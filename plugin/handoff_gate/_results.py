"""Tells a worker's success from its failure. In doubt it is a success, because a wrong retry pays twice."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage

from handoff_gate._events import Reason, log

FAILURE_STATUSES = frozenset({"error", "failed", "failure", "incomplete", "partial", "timeout"})

# What LangChain, LangGraph and deepagents say, at the start of an answer, when no worker could start...
_INVALID_CALL = re.compile(
    r"We cannot invoke subagent .* because it does not exist|You are a subagent and cannot delegate"
    r"|Error invoking tool '|Error: \S+ is not a valid tool",
    re.DOTALL,
)
_DECLINED = "User rejected the tool call"
# ...and, with the status of a success, when one was stopped short.
_STOPPED = re.compile(
    r"Model call limits exceeded: |(Tool|'[^']+' tool) call limit reached: "
    r"|Model call failed after \d+ attempts? with |Sorry, need more steps to process this request\."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerResult:
    """What `accept=` is given, for a result that is not already a plain failure."""

    call: ToolCall
    text: str
    artifact: Any = None
    tools_used: tuple[str, ...] = ()
    """The names of the LangChain tools that the worker called in this process, each once."""


Accept = Callable[[WorkerResult], object]


def json_object(text: str) -> dict[str, Any] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return None


def reports_failure(result: Mapping[str, Any]) -> bool:
    return isinstance(status := result.get("status"), str) and status.strip().lower() in FAILURE_STATUSES


def judge(
    answer: BaseMessage, call: ToolCall, accept: Accept | None = None, tools_used: tuple[str, ...] = ()
) -> Reason:
    text = str(answer.text)
    if _INVALID_CALL.match(text):
        return "invalid_call"
    if isinstance(answer, ToolMessage) and answer.status == "error":
        return "declined" if text.startswith(_DECLINED) else "failed"
    if _STOPPED.match(text) or reports_failure(json_object(text) or {}):
        return "failed"
    if accept is None:
        return "succeeded"
    artifact = getattr(answer, "artifact", None)
    try:
        accepted = accept(WorkerResult(call=call, text=text, artifact=artifact, tools_used=tools_used))
    except Exception:
        log.exception("accept= failed on the result of %s, which therefore counts as a success", call["name"])
        return "succeeded"
    return "succeeded" if accepted else "rejected"
