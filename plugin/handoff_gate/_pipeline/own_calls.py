"""The planner's own calls of tools that launch no worker.

One that changes something makes earlier results stale. One that repeats a worker's write is stopped once.
"""

from collections.abc import Awaitable, Callable

from langchain_core.messages import ToolCall
from langgraph.errors import GraphBubbleUp

from handoff_gate._base import wording
from handoff_gate._base.compat import HANDOFF_PREFIX
from handoff_gate._base.judging import status_of_write
from handoff_gate._base.outputs import Output, answer_of_tool, handoff_in, reply
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate._writes import Writes
from handoff_gate_rules.attempts import Attempt, StoppedWrite
from handoff_gate_rules.tools import ToolKind
from handoff_gate_rules.values import as_json, digest
from handoff_gate_rules.writes import is_known_to_be_done


async def handle_own_call(
    log: TurnLog,
    options: Options,
    key: str,
    call: ToolCall,
    kind: ToolKind,
    send: Callable[[], Awaitable[Output]],
) -> tuple[Attempt, Output]:
    """Notes a call that is not a read, and sends it unless it repeats a write."""
    with log.lock:
        log.add(
            attempt := log.next_try(
                Attempt(key=key, tool=call["name"], reason="own_call", has_changed=kind != "unknown")
            )
        )
    if kind != "write" or not options.guards_writes:
        await log.save(attempt)
        return attempt, await send()

    writes = Writes(log, options, attempt)
    draft = writes.draft(call["name"], call["args"], call["id"])
    attempt.fingerprint = digest(draft.write.identity if draft.is_named else draft.write.outside_text)
    await log.save(attempt)
    write = await writes.begin(draft, is_released=_was_stopped(log, attempt))
    if isinstance(write, StoppedWrite):
        attempt.goal, attempt.is_lost = as_json(call["args"]), not is_known_to_be_done([write], log.history)
        await log.save(attempt)
        return attempt, reply(
            call, "repeated_write", wording.own_write_stopped(log.history.writes[write.earlier])
        )
    try:
        output = await send()
    except BaseException as error:
        await writes.end(write, "failed" if isinstance(error, GraphBubbleUp) else "unknown")
        raise
    is_handoff = handoff_in(output) and call["name"].startswith(HANDOFF_PREFIX)
    await writes.end(write, "failed" if is_handoff else status_of_write(answer_of_tool(output)))
    return attempt, output


def _was_stopped(log: TurnLog, attempt: Attempt) -> bool:
    """Whether the planner is sending this write again, in a later message than the one that was stopped."""
    with log.lock:
        for earlier in log.history.newest_first():
            is_same = earlier.reason == "own_call" and earlier.fingerprint == attempt.fingerprint
            if is_same and earlier.step != attempt.step:
                return bool(earlier.stopped)
    return False
