"""`accept=used_tools`, and the callback that sees which tools a worker calls."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tracers.context import register_configure_hook

from handoff_gate._results import WorkerResult, json_object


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


class ToolWatcher(BaseCallbackHandler):
    run_inline = True

    def __init__(self, spawn: ToolCall, known: Collection[str]) -> None:
        self._spawn = spawn
        self._known = known
        self._names: dict[str, None] = {}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._names)

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, **details: Any) -> None:
        if (serialized["name"], details.get("tool_call_id")) != (self._spawn["name"], self._spawn["id"]):
            self._names[serialized["name"]] = None

    def on_chain_end(self, outputs: Any, **details: Any) -> None:
        """A resumed worker called some tools before its pause. Only its history still shows them."""
        if isinstance(outputs, Mapping) and isinstance(messages := outputs.get("messages"), list):
            self._names.update(dict.fromkeys(tools_answered(messages, self._known)))


def tools_answered(messages: Iterable[object], leaving_out: Collection[str] = ()) -> Iterator[str]:
    for answer in (message for message in messages if isinstance(message, ToolMessage)):
        if answer.status != "error" and answer.id not in leaving_out:
            yield answer.name or ""


_watcher: ContextVar[ToolWatcher | None] = ContextVar("handoff_gate_watcher", default=None)
register_configure_hook(_watcher, inheritable=True)
