"""Keeps a retried worker from repeating the writes of the worker that failed."""

import hashlib
import json
from collections.abc import Callable

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolCall, ToolMessage

from handoff_gate import _wording
from handoff_gate._attempt import Host, last_request, reply
from handoff_gate._errors import GateError, require_functions
from handoff_gate._guard import Guard, ToolHandler
from handoff_gate._journal import Journal, current_journal
from handoff_gate._mode import Mode
from handoff_gate._outputs import Output, answer_in
from handoff_gate._results import judge
from handoff_gate._runs import History, history


class WriteOnce(Guard):
    """Answers a write from the record if an earlier worker of this run completed it.

    It goes on the worker, which must run under a `HandoffGate`.

    Args:
        tools: The worker's tools that change something.
        key: What makes two calls of a tool the same write. By default, all their arguments.

    Example:
        ```python
        worker = create_agent(model, [pay], middleware=[WriteOnce("pay", key=lambda c: c["args"]["to"])])
        ```
    """

    def __init__(self, *tools: str, key: Callable[[ToolCall], object] | None = None) -> None:
        super().__init__(*tools)
        require_functions(key=key)
        self._key = key

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: Host
    ) -> Output:
        call = request.tool_call
        if call["name"] not in self._names:
            return await handler(request)
        if (journal := current_journal()) is None:
            raise GateError(
                f"WriteOnce on {call['name']!r} ran outside a HandoffGate, which gives it the run. "
                "Launch this worker from a gated tool or from gate.node()."
            )
        slot = self._slot(journal, call, history(request.state))
        is_done = False
        try:
            output, is_done = await self._write(journal, slot, request, handler, mode)
            return output
        finally:
            if not is_done:
                journal.give_back(slot)

    async def _write(
        self, journal: Journal, slot: str, request: ToolCallRequest, handler: ToolHandler, mode: Mode
    ) -> tuple[Output, bool]:
        call = request.tool_call
        if slot not in journal.done:
            async with journal.claims.hold(slot, mode) as claim:
                if claim.status == "unknown":
                    journal.done[slot] = {"unknown": True}
                elif claim.status == "done":
                    journal.done[slot] = claim.value
                else:
                    try:
                        output = await handler(request)
                    except BaseException as error:
                        if not isinstance(error, Exception):  # cut off, with the request perhaps on its way
                            claim.status, journal.done[slot] = "unknown", {"unknown": True}
                        raise
                    answer = answer_in(output, call)
                    if judge(answer, call) != "succeeded":
                        return output, False
                    claim.status = "done"
                    claim.value = journal.done[slot] = {"call_id": call["id"], "content": answer.content}
                    return output, True
        if "unknown" in journal.done[slot]:
            return reply(call, "outcome_unknown", _wording.WRITE_UNKNOWN), False
        return reply(call, "duplicate", _wording.already_written(journal.done[slot]["content"])), True

    def _slot(self, journal: Journal, call: ToolCall, messages: History) -> str:
        write = self._identity(call)
        made = [
            earlier["id"] or ""
            for earlier, answer in _answered_calls(messages)
            if earlier["name"] == call["name"]
            and earlier["id"] not in journal.planners_calls
            and self._identity(earlier) == write
            and judge(answer, earlier) == "succeeded"
        ]
        siblings = [each["id"] or "" for each in last_request(messages, call)[1] if each["id"] != call["id"]]
        return journal.take_slot(write, call["id"] or "", made, siblings)

    def _identity(self, call: ToolCall) -> str:
        try:
            key = self._key(call) if self._key else call["args"]
        except (LookupError, TypeError):  # malformed arguments, which the tool will turn away itself
            key = call["args"]
        text = json.dumps(_canonical(key), sort_keys=True, default=str)
        return f"{call['name']}:{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _canonical(value: object) -> object:
    """Models write 20 and 20.0 for the same amount."""
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _answered_calls(messages: History) -> list[tuple[ToolCall, ToolMessage]]:
    asked: dict[str | None, ToolCall] = {}
    pairs = []
    for message in messages:
        if isinstance(message, AIMessage):
            asked.update({call["id"]: call for call in message.tool_calls})
        elif isinstance(message, ToolMessage) and message.tool_call_id in asked:
            pairs.append((asked[message.tool_call_id], message))
    return pairs
