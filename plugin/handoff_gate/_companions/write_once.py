"""Keeps a write from being sent twice: by the retry of a failed worker, or by an agent with no gate."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

from langchain.agents.middleware import ModelRequest, ToolCallRequest
from langchain_core.messages import ToolCall

from handoff_gate._base import wording
from handoff_gate._base.errors import require_functions
from handoff_gate._base.events import logger
from handoff_gate._base.formats import Turn, capped
from handoff_gate._base.judging import status_of_write
from handoff_gate._base.messages import Messages, exchanges, messages_of, opening
from handoff_gate._base.outputs import Output, answer_in, reply
from handoff_gate._guard import Guard
from handoff_gate._hosts.agent import ModelHandler, ModelOutput
from handoff_gate._hosts.tool_calls import ToolHandler, ToolHost
from handoff_gate._log import TurnLog
from handoff_gate._turns.inputs import start_of_input
from handoff_gate._turns.invocation import invocation, own_graph
from handoff_gate._worker import Worker, current_worker
from handoff_gate._writes import Writes
from handoff_gate_rules.attempts import Attempt, Content, StoppedWrite, Write
from handoff_gate_rules.conduct import ToolUse
from handoff_gate_rules.results import mentions_a_timeout
from handoff_gate_rules.writes import Draft, identity_of

Sending = Callable[[], Awaitable[Output]]

_LONGEST_RESULT = 1000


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

    async def _on_model_call(self, request: ModelRequest[Any], handler: ModelHandler) -> ModelOutput:
        if worker := current_worker():  # A worker that goes on from a checkpoint has made its writes already.
            worker.once_tools.update(self._options.tools)
        return await handler(request)

    async def _on_tool_call(self, request: ToolCallRequest, handler: ToolHandler, host: ToolHost) -> Output:
        call, messages = request.tool_call, messages_of(request.state)
        if call["name"] not in self._options.tools:
            return await handler(request)
        try:
            key = self._key(call) if self._key else None
        except Exception as error:  # A guess at the key could pay twice.
            logger.warning("key= failed on a call of %s", call["name"], exc_info=error)
            return reply(call, "invalid_call", wording.no_key("write", repr(error)))
        send = partial(handler, request)
        if worker := current_worker():
            return await self._in_worker(worker, call, key, send, messages)
        return await self._alone(call, key, send, messages)

    async def _in_worker(
        self, worker: Worker, call: ToolCall, key: object, send: Sending, messages: Messages
    ) -> Output:
        worker.once_tools.update(self._options.tools)
        draft = worker.writes.draft(call["name"], call["args"], call["id"], key)
        # After a pause, a hand-built `ToolNode` runs all of a message's calls again.
        is_answered = any(getattr(message, "tool_call_id", None) == call["id"] for message in messages)
        if not is_answered and (made := worker.made_before_pause(draft)):
            return _replay(call, made)
        write = await _begin(worker.writes, draft)
        if isinstance(write, StoppedWrite):
            return reply(call, "repeated_write", worker.answer_to(write))
        if not worker.writes.is_own(write):  # The tool will not start, so the worker's handler would miss it.
            worker.conduct.uses.append(ToolUse(name=call["name"], kind="write", safe_to_repeat="always"))
        return await _send_or_replay(worker.writes, write, call, send)

    async def _alone(self, call: ToolCall, key: object, send: Sending, messages: Messages) -> Output:
        """The history has the writes from before a resume, and memory those that a summary removed."""
        log = invocation().logs.setdefault((self, own_graph()), TurnLog(Turn(number=0, id="", turn=None)))
        log.add(attempt := Attempt(key=f"{uuid4().hex}/", tool=call["name"], reason="own_call"))
        writes = Writes(log, self._options, attempt)
        draft = writes.draft(call["name"], call["args"], call["id"], key)
        turn = _this_turn(messages)
        # The history alone cannot tell a critique from a user, nor a wake-up from the agent's own words.
        if self._result_in(messages, draft) is not None:
            start = await start_of_input(messages)
            turn = turn if start is None else messages[start:]
        if (result := self._result_in(turn, draft)) is not None:
            return reply(call, "duplicate", wording.already_written(result))
        write = await _begin(writes, draft)
        assert isinstance(write, Write), "Only a gate stops a write that is not identical."
        return await _send_or_replay(writes, write, call, send)

    def _result_in(self, messages: Messages, draft: Draft) -> Content | None:
        """The answer to the newest call in the history that made the same write."""
        for _, call, answer in exchanges(messages):
            if answer and call["name"] == draft.write.tool and status_of_write(answer) == "done":
                with suppress(Exception):  # `key=` has raised, so that call was refused.
                    key = self._key(call) if self._key else None
                    if (
                        identity_of(call["name"], call["args"] if key is None else key)
                        == draft.write.identity
                    ):
                        return answer.content
        return None


def _this_turn(messages: Messages) -> Messages:
    """No input arrives during one `invoke`, so a later `HumanMessage` is the graph's own."""
    place, openings = opening(messages), invocation().openings
    if place is not None and (name := messages[place].id):
        openings.add(name)
    return messages[next((n for n, message in enumerate(messages) if message.id in openings), place) :]


async def _begin(writes: Writes, draft: Draft) -> Write | StoppedWrite:
    """Waits for an identical write that is on its way. If that fails, this one is sent after all."""
    while True:
        write = await writes.begin(draft, replays=True)
        if isinstance(write, StoppedWrite) or writes.is_own(write):
            return write
        await writes.wait_for(write)
        if write.status != "failed":
            return write


async def _send_or_replay(writes: Writes, write: Write, call: ToolCall, send: Sending) -> Output:
    if not writes.is_own(write):
        return _replay(call, write)
    try:
        output = await send()
    except BaseException as error:  # If it was cut off, the request may be on its way.
        has_failed = isinstance(error, Exception) and not mentions_a_timeout(type(error).__name__)
        await writes.end(write, "failed" if has_failed else "unknown")
        raise
    answer = answer_in(output, call)
    status = status_of_write(answer)
    write.content = capped(answer.content, _LONGEST_RESULT) if status == "done" else None
    await writes.end(write, status)
    return output


def _replay(call: ToolCall, earlier: Write) -> Output:
    if earlier.status != "done":
        return reply(call, "outcome_unknown", wording.WRITE_UNKNOWN)
    return reply(call, "duplicate", wording.already_written(earlier.content or ""))
