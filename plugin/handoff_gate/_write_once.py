"""Keeps a retried worker from repeating the writes of the worker that failed."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolCall, ToolMessage

from handoff_gate import _wording
from handoff_gate._attempt import Host, last_request, reply
from handoff_gate._errors import GateError, require_functions
from handoff_gate._events import log
from handoff_gate._guard import Guard, ToolHandler
from handoff_gate._journal import Journal, current_journal
from handoff_gate._mode import Mode
from handoff_gate._outputs import Output, answer_in, canonical
from handoff_gate._record import attempt_key
from handoff_gate._results import judge
from handoff_gate._runs import History, history, opening

_UNKNOWN = {"unknown": True}


class WriteOnce(Guard):
    """Answers a write from the record if an earlier worker of this run completed it.

    It goes on the worker, which must run under a `HandoffGate`.

    Args:
        tools: The worker's tools that change something.
        key: What makes two calls of a tool the same write. By default, all their arguments.
            If it raises, the call is refused.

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
        if isinstance(write := self._identity(call), Exception):  # a guess at the key could pay twice
            log.warning("key= failed on a call of %s", call["name"], exc_info=write)
            return reply(call, "invalid_call", _wording.no_key("write", write))
        own, slot = self._slot(journal, call, write, history(request.state))
        output = None
        try:
            if slot not in journal.done:
                output = await _write(journal, slot, own, partial(handler, request), call, mode)
        finally:
            if "content" not in journal.done.get(slot, ()):
                journal.give_back(slot)
        if output is not None:
            return output
        if "content" not in journal.done[slot]:
            return reply(call, "outcome_unknown", _wording.WRITE_UNKNOWN)
        return reply(call, "duplicate", _wording.already_written(journal.done[slot]["content"]))

    def _slot(self, journal: Journal, call: ToolCall, write: str, messages: History) -> tuple[str, str]:
        """The call's key, and the slot that it writes."""
        # A worker that keeps its history between launches still shows an earlier worker's writes.
        made = [
            key
            for key, earlier, answer in _answered_calls(messages[opening(messages) :])
            if earlier["name"] == call["name"]
            and answer.id not in journal.known
            and self._identity(earlier) == write
            and judge(answer, earlier) == "succeeded"
        ]
        asked, calls = last_request(messages, call)
        step = (asked and asked[-1].id) or ""
        own = attempt_key(step, call["id"])
        siblings = {attempt_key(step, each["id"]) for each in calls} - {own}
        return own, journal.take_slot(write, own, made, siblings)

    def _identity(self, call: ToolCall) -> str | Exception:
        try:
            key = self._key(call) if self._key else call["args"]
        except Exception as error:
            return error
        text = json.dumps(canonical(key), default=str)
        return f"{call['name']}:{hashlib.sha256(text.encode()).hexdigest()[:32]}"


async def _write(
    journal: Journal, slot: str, key: str, send: Callable[[], Awaitable[Output]], call: ToolCall, mode: Mode
) -> Output | None:
    """Sends the write and gives its output, or gives None and notes what an earlier worker left."""
    async with journal.claims.hold(slot, mode) as claim:
        if claim.status != "mine":
            journal.done[slot] = claim.value or _UNKNOWN
            return None
        try:
            output = await send()
        except Exception:
            raise
        except BaseException:  # cut off, with the request perhaps on its way
            claim.status, journal.done[slot] = "unknown", _UNKNOWN
            raise
        if judge(answer := answer_in(output, call), call) == "succeeded":
            claim.status = "done"
            claim.value = journal.done[slot] = {"call": key, "content": answer.content}
        return output


def _answered_calls(messages: History) -> Iterator[tuple[str, ToolCall, ToolMessage]]:
    asked: dict[str | None, tuple[str, ToolCall]] = {}
    for message in messages:
        if isinstance(message, AIMessage):
            asked |= {c["id"]: (attempt_key(message.id or "", c["id"]), c) for c in message.tool_calls}
        elif isinstance(message, ToolMessage) and message.tool_call_id in asked:
            yield *asked[message.tool_call_id], message
