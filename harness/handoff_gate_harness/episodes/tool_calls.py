"""An episode's tool calls: watched as they happen, and read back from its trace for a judge."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.outputs import LLMResult

from handoff_gate_evals.analysis import ToolRoles, analyse
from handoff_gate_evals.analysis.endings import reports_failure, write_status
from handoff_gate_evals.analysis.parts import ToolCall
from handoff_gate_evals.analysis.spawns import is_spawn_tool
from handoff_gate_evals.traces.json_text import encodable
from handoff_gate_evals.traces.model import Trace
from handoff_gate_harness.episodes.offered_tools import HELPERS
from handoff_gate_harness.recording.resumed_spans import REJECTED, has_paused
from handoff_gate_harness.suites.protocol import CallMade
from handoff_gate_rules.tools import kind_of_tool


def may_write(name: str, spawn_tools: Collection[str] = (), hints: Mapping[str, Any] | None = None) -> bool:
    """Whether a call is anything but a read. A worker's launch is not, since its own calls are seen."""
    return not (name in HELPERS or is_spawn_tool(name, spawn_tools) or kind_of_tool(name, hints) == "read")


class CallWatcher(BaseCallbackHandler):
    """Tells `on_call` of each tool before it runs. A trace has only the calls that have ended."""

    run_inline = raise_error = ignore_chain = True

    def __init__(self, on_call: Callable[[str], None]) -> None:
        self._on_call = on_call
        self._unfinished: dict[UUID, str] = {}
        self._failed: set[str] = set()
        self._answered_by_tools: set[str] = set()

    def seen(self, tools: Iterable[str], state: Any) -> dict[str, Any]:
        """What `tool_uses` needs in the metadata of the trace's root. `tools` leave a span if they run.

        The graph's last `state` has the answers that no model was shown, and that a trace may therefore lack.
        """
        messages = state.get("messages") if isinstance(state, Mapping) else None
        last_answers = self._note_answers(messages if isinstance(messages, list) else [])
        unfinished = self._unfinished.values()
        return {
            "tools": sorted(tools),
            "unfinished_tools": sorted(unfinished),
            "failed_calls": sorted(self._failed),
            "last_answers": {
                each.tool_call_id: encodable(each.text)
                for each in last_answers
                if each.tool_call_id not in self._answered_by_tools
            },
        }

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        """A hand-written node may run a plain function, of which only the model's request can be seen."""
        for generation in response.generations[0]:
            for call in getattr(getattr(generation, "message", None), "tool_calls", ()):
                self._on_call(call["name"])

    def on_chat_model_start(self, serialized: Any, messages: Any, **_: Any) -> None:
        self._note_answers(messages[0])

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **_: Any) -> None:
        self._unfinished[run_id] = serialized["name"]
        self._on_call(serialized["name"])

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if isinstance(output, ToolMessage):
            self._answered_by_tools.add(output.tool_call_id)
        self._unfinished.pop(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._unfinished.pop(run_id, None)

    def _note_answers(self, messages: Sequence[Any]) -> list[ToolMessage]:
        """A traced prompt leaves out the status of an answer, which is all that marks a rejected call."""
        latest = takewhile(lambda each: not getattr(each, "tool_calls", None), reversed(messages))
        answers = [each for each in latest if isinstance(each, ToolMessage)]
        self._failed.update(each.tool_call_id for each in answers if each.status == "error")
        return answers


def tool_uses(trace: Trace) -> list[CallMade]:
    """Each call of any agent, in the order of the requests."""
    calls, about = analyse(trace).calls, trace.observations[0].metadata
    leave_spans = {*about.get("tools", ()), *(call.name for call in calls if call.span)}
    uses, ids = [], Counter(call.id for call in calls)
    for call in calls:
        result = about.get("last_answers", {}).get(call.id) if call.result is None else call.result
        # Some providers number the calls of each reply afresh, and then the span is the better witness.
        is_marked = call.id in about.get("failed_calls", ()) and not (call.span and ids[call.id] > 1)
        failed = call.is_error or is_marked or _says_that_it_failed(call, result)
        if call.span:
            span = call.span.observation
            ran, failed = True, failed or has_paused(span) or span.metadata.get(REJECTED) is True
        elif result is None:
            ran = failed = call.name in about.get("unfinished_tools", ())
        else:  # Something else answered it: a guard, a rejection, or a node that runs plain functions.
            ran = not (failed or call.name in leave_spans)
        uses.append(CallMade(call.name, _arguments_given(call), result, failed, ran))
    return uses


def direct_tool_uses(trace: Trace) -> list[CallMade]:
    """The calls that the app's data answers. A worker's or a model's answer is worded anew each time."""
    return [
        use
        for call, use in zip(analyse(trace).calls, tool_uses(trace), strict=True)
        if call.kind != "delegation" and not (call.span and call.span.model_calls)
    ]


def _says_that_it_failed(call: ToolCall, result: Any) -> bool:
    """A write that answers "Failed to send" or with an HTTP error has not been shown to succeed.

    The status that a read returns is that of what it read: a failed payment was looked up successfully.
    """
    if call.kind in ("write", "change") and write_status(result, is_error=False) != "done":
        return True
    if call.kind == "read" and isinstance(result, dict) and result.get("status") != "error":
        result = {key: value for key, value in result.items() if key != "status"}
    return reports_failure(result)


def _arguments_given(call: ToolCall) -> Any:
    """The arguments that the tool really got. An approval may have edited those that the model sent."""
    given = call.span.observation.input if call.span else None
    return given if isinstance(given, dict) else call.args


def first_write(trace: Trace, spawn_tools: Collection[str] = ()) -> str | None:
    """The name of the first call in the trace that may have changed something."""
    analysis = analyse(trace, ToolRoles(spawns=frozenset(spawn_tools)))
    launchers = {*spawn_tools, *(spawn.call.name for spawn in (*analysis.spawns, *analysis.paused))}
    hints = {call.name: call.span.observation.metadata for call in analysis.calls if call.span}
    ran = (use.name for use in tool_uses(trace) if use.ran)
    return next((name for name in ran if may_write(name, launchers, hints.get(name))), None)
