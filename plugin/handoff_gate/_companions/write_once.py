"""Keeps a write from being sent twice: by the retry of a failed worker, or by an agent with no gate."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.messages import BaseMessage, ToolCall
from langgraph.config import get_config

from handoff_gate import _wording
from handoff_gate._attempt import reply
from handoff_gate._durable.claims import Claims, Scope
from handoff_gate._durable.journal import Journal, current_journal
from handoff_gate._errors import require_functions
from handoff_gate._events import log
from handoff_gate._hosts.guard import Guard, ToolHost
from handoff_gate._hosts.history import History, exchanges, history, keys_of, last_request
from handoff_gate._hosts.outputs import Output, answer_in, canonical
from handoff_gate._hosts.planner_turn import ModelHandler, ModelOutput
from handoff_gate._hosts.tool_node import ToolHandler
from handoff_gate._hosts.turns import execution, invocation, opening, start_of_input
from handoff_gate._mode import Mode
from handoff_gate._record import Content, Stored, attempt_key, capped
from handoff_gate._worker import judge

Sending = Callable[[], Awaitable[Output]]

_UNKNOWN = {"unknown": True}


class WriteOnce(Guard):
    """Answers a write from the record if it has been completed in this run.

    On a worker under a `HandoffGate`, it blocks the writes of earlier workers, and equal writes within one
    worker are separate. With no gate around it, it blocks the agent's own equal writes within a turn.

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

    async def _on_model_call(
        self, request: ModelRequest[Any], handler: ModelHandler, mode: Mode
    ) -> ModelOutput:
        if journal := current_journal():  # A resumed worker may have made its writes before the pause.
            journal.covered.update(self._options.tools)
        return await handler(request)

    async def _on_tool_call(
        self, request: ToolCallRequest, handler: ToolHandler, mode: Mode, host: ToolHost
    ) -> Output:
        call, messages = request.tool_call, history(request.state)
        if call["name"] not in self._options.tools:
            return await handler(request)
        if isinstance(write := self._identity(call), Exception):  # A guess at the key could pay twice.
            log.warning("key= failed on a call of %s", call["name"], exc_info=write)
            return reply(call, "invalid_call", _wording.no_key("write", write))
        send = partial(handler, request)
        if journal := current_journal():
            return await self._in_worker(journal, write, send, call, messages, mode)
        return await self._alone(write, send, call, messages, mode)

    async def _in_worker(
        self, journal: Journal, write: str, send: Sending, call: ToolCall, messages: History, mode: Mode
    ) -> Output:
        journal.covered.update(self._options.tools)
        asked, calls = last_request(messages, call)
        step = (asked and asked[-1].id) or ""
        own = attempt_key(step, call["id"])
        # A worker that keeps its history between launches still shows an earlier worker's writes.
        made = self._shown(write, messages[opening(messages) :], journal.known())
        slot = journal.take_slot(write, own, made, set(keys_of(step, calls)) - {own})
        try:
            return await _once(journal.claims, journal.done, slot, own, send, call, mode)
        finally:
            if "content" not in journal.done.get(slot, ()):
                journal.give_back(slot)

    async def _alone(
        self, write: str, send: Sending, call: ToolCall, messages: History, mode: Mode
    ) -> Output:
        """The history has the writes from before a resume, and memory those that a summary removed."""
        turn = _this_turn(messages)
        # The history alone cannot tell a critique from a user, nor a wake-up from the agent's own words.
        if self._shown(write, messages, ()):
            start = await start_of_input(messages, get_config(), mode)
            turn = turn if start is None else messages[start:]
        if shown := self._shown(write, turn, ()):
            return reply(call, "duplicate", _wording.already_written(next(iter(shown.values()))))
        run = f"{invocation().name}/{execution().checkpoint_ns.rpartition('|')[0]}"
        with self._options.memory.using(run) as memory:
            return await _once(Claims(memory, Scope(run)), memory.writes, write, "", send, call, mode)

    def _shown(self, write: str, turn: History, leaving_out: Collection[str]) -> dict[str, Content]:
        """The results of this turn's calls that made the same write, by their key."""
        return {
            key: answer.content
            for key, earlier, answer in exchanges(turn)
            if answer
            and earlier["name"] in self._options.tools
            and answer.id not in leaving_out
            and self._identity(earlier) == write
            and _has_written(answer, earlier)
        }

    def _identity(self, call: ToolCall) -> str | Exception:
        try:
            key = self._key(call) if self._key else call["args"]
        except Exception as error:
            return error
        text = json.dumps(canonical(key), default=str)
        return f"{call['name']}:{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _this_turn(messages: History) -> History:
    """No input arrives during one `invoke`, so a later `HumanMessage` is the graph's own."""
    place, openings = opening(messages), invocation().openings
    if place is not None and (name := messages[place].id):
        openings.add(name)
    return messages[next((n for n, message in enumerate(messages) if message.id in openings), place) :]


async def _once(
    claims: Claims, done: dict[str, Stored], slot: str, key: str, send: Sending, call: ToolCall, mode: Mode
) -> Output:
    """Sends the write and notes it in `done`, unless its slot has been taken."""
    if slot not in done:
        async with claims.hold(slot, {"tool": call["name"]}, mode) as claim:
            if claim.status != "mine":
                done[slot] = claim.value or _UNKNOWN
            else:
                try:
                    output = await send()
                except Exception:
                    raise
                except BaseException:  # It was cut off, with the request perhaps on its way.
                    claim.status, done[slot] = "unknown", _UNKNOWN
                    raise
                if _has_written(answer := answer_in(output, call), call):
                    claim.status = "done"
                    claim.value = done[slot] = {"call": key, "content": capped(answer.content, 1000)}
                return output
    if "content" not in done[slot]:
        return reply(call, "outcome_unknown", _wording.WRITE_UNKNOWN)
    return reply(call, "duplicate", _wording.already_written(done[slot]["content"]))


def _has_written(answer: BaseMessage, call: ToolCall) -> bool:
    """Unlike a worker, a tool may well write and say nothing."""
    is_silent = not answer.text.strip() and getattr(answer, "status", None) != "error"
    return is_silent or judge(answer, call) == "succeeded"
