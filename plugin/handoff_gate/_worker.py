"""Watches a worker's tool calls, and judges how it ended."""

import re
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.tracers.context import register_configure_hook

from handoff_gate._events import log
from handoff_gate._hosts import compat
from handoff_gate._outcome import is_failure, json_object
from handoff_gate._record import Reason, capped

_SECRET_NAME = re.compile(r"pass(word|wd|code)|secret|token|key$|auth|credential|cookie", re.IGNORECASE)
_MOST_CALLS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerResult:
    """A worker's call and result, as `accept=` and `same_job=` are given them."""

    call: ToolCall
    text: str
    artifact: Any = None
    tools_used: tuple[str, ...] = ()
    """The names of the LangChain tools that the worker called in this process, each once."""


Accept = Callable[[WorkerResult], object]


@dataclass(frozen=True)
class UsedTools:
    """Rejects a worker that reports success and called no tool.

    A worker in another process is out of sight. It passes by reporting `{"tool_calls": N}`, N above 0.
    """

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


def judge(
    answer: BaseMessage, call: ToolCall, accept: Accept | None = None, tools_used: tuple[str, ...] = ()
) -> Reason:
    text = answer.content if isinstance(answer.content, str) else str(answer.text)
    if compat.INVALID_CALL.match(text):
        return "invalid_call"
    if isinstance(answer, ToolMessage) and answer.status == "error":
        return "declined" if text.startswith(compat.DECLINED) else "failed"
    artifact = getattr(answer, "artifact", None)
    has_artifact = artifact.strip() if isinstance(artifact, str) else artifact is not None
    is_wordless = not text.strip() and (has_artifact or _has_media(answer))
    if compat.STOPPED_SHORT.match(text) or (is_failure(text) and not is_wordless):
        return "failed"
    if accept is None:
        return "succeeded"
    try:
        accepted = accept(WorkerResult(call=call, text=text, artifact=artifact, tools_used=tools_used))
    except Exception:
        log.exception("accept= failed on the result of %s, which therefore counts as a success", call["name"])
        return "succeeded"
    return "succeeded" if accepted else "rejected"


def _has_media(answer: BaseMessage) -> bool:
    blocks = answer.content if isinstance(answer.content, list) else []
    return any(isinstance(block, dict) and block.get("type") != "text" for block in blocks)


@dataclass
class _SeenCall:
    name: str
    arguments: object
    is_complete: bool = False


class Watcher(BaseCallbackHandler):
    """Sees the LangChain calls that one worker makes in this process."""

    run_inline = True

    def __init__(self, spawn: ToolCall, known: Callable[[], Collection[str]]) -> None:
        """`known` gives the ids of the planner's messages, which a worker may be handed."""
        self._spawn = spawn
        self._known = known
        self._calls: dict[object, _SeenCall] = {}
        self._running: dict[object, _SeenCall] = {}
        self._harmless = set(compat.HARMLESS_TOOLS)
        self._was_declined = False
        self.is_agent = False

    def __enter__(self) -> None:
        self._token = _watcher.set(self)

    def __exit__(self, *_: object) -> None:
        _watcher.reset(self._token)

    @property
    def tools_used(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(call.name for call in self._calls.values()))

    @property
    def was_only_declined(self) -> bool:
        """Whether a person rejected every tool call, so that the worker did nothing, whatever it says."""
        return self._was_declined and not self.actions(())

    def actions(self, safe_to_repeat: Collection[str]) -> tuple[str, ...]:
        """The calls that may have changed something, written out for the planner."""
        calls = [
            c for c in self._calls.values() if c.name not in self._harmless and c.name not in safe_to_repeat
        ]
        more = [f"{len(calls) - _MOST_CALLS} earlier calls"] if len(calls) > _MOST_CALLS else []
        return (*more, *map(_described, calls[-_MOST_CALLS:]))

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self.is_agent = True

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        name, call_id = serialized["name"], details.get("tool_call_id")
        if (name, call_id) == (self._spawn["name"], self._spawn["id"]):
            return
        if (details.get("metadata") or {}).get("readOnlyHint"):
            self._harmless.add(name)
        call = self._running[details["run_id"]] = _SeenCall(name, details.get("inputs") or input_str)
        self._calls[call_id if call_id and call_id not in self._calls else details["run_id"]] = call

    def on_tool_end(self, output: Any, **details: Any) -> None:
        if call := self._running.pop(details["run_id"], None):
            call.is_complete = getattr(output, "status", None) != "error"

    def on_chain_start(self, serialized: Any, inputs: Any, **details: Any) -> None:
        if not self.is_agent:  # From its first model call on, the worker's tool calls are seen as they start.
            self._read_history(inputs)

    def on_chain_end(self, outputs: Any, **details: Any) -> None:
        self._read_history(outputs)

    def _read_history(self, state: Any) -> None:
        """A resumed worker called some tools before its pause. Only its history still shows them."""
        messages = state.get("messages") if isinstance(state, Mapping) else None
        if not isinstance(messages, list):
            return
        answers = [m for m in messages if isinstance(m, ToolMessage) and m.tool_call_id not in self._calls]
        known = self._known() if answers else ()
        asked = {c["id"]: c["args"] for m in messages if isinstance(m, AIMessage) for c in m.tool_calls}
        for answer in answers:
            if answer.id in known or answer.tool_call_id == self._spawn["id"]:
                continue
            if answer.status == "error":
                self._was_declined |= answer.text.startswith(compat.DECLINED)
            elif answer.name:
                self._calls[answer.tool_call_id] = _SeenCall(
                    answer.name, asked.get(answer.tool_call_id), True
                )


def _described(call: _SeenCall) -> str:
    shown = str(call.arguments or "")
    if isinstance(call.arguments, Mapping):
        arguments = _without_secrets(call.arguments)
        shown = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{call.name}({capped(shown, 200)}) {'completed' if call.is_complete else 'did not complete'}"


def _without_secrets(value: Any, depth: int = 4) -> Any:
    """Hides the values that have a secret's name, also inside an argument such as `headers`."""
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not depth:
        return "..."
    if isinstance(value, Mapping):
        return {
            name: "..." if _SECRET_NAME.search(str(name)) else _without_secrets(item, depth - 1)
            for name, item in value.items()
        }
    return [_without_secrets(item, depth - 1) for item in value]


_watcher: ContextVar[Watcher | None] = ContextVar("handoff_gate_watcher", default=None)
register_configure_hook(_watcher, inheritable=True)
