"""Handoffs, as in a supervisor or a swarm: the tool only routes, and the worker runs after it."""

from itertools import takewhile

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import BaseTool

from handoff_gate._base.compat import HANDOFF_DESTINATION, HANDOFF_PREFIX, HANDS_BACK, is_marked_as_internal
from handoff_gate._base.formats import step_key
from handoff_gate._base.judging import call_of, judge
from handoff_gate._base.messages import Messages
from handoff_gate._log import TurnLog
from handoff_gate._options import Options
from handoff_gate_rules.attempts import Attempt


def is_handoff_tool(tool: object) -> bool:
    return isinstance(tool, BaseTool) and HANDOFF_DESTINATION in (tool.metadata or {})


async def settle_handoffs(log: TurnLog, options: Options, messages: Messages) -> None:
    """Puts what each worker then said in place of "successfully transferred", and judges it."""
    with log.lock:
        waiting = [attempt for attempt in log.unsettled("handed_off") if attempt.tool in options.tools]
        settled = [(attempt, work) for attempt in waiting if (work := _work_after(attempt, messages))]
        for attempt, work in settled:
            has_rival = sum(other.step == attempt.step for other in waiting) > 1
            names = attempt.tool, attempt.notes["handoff"]["agent"]
            if has_rival and not any(message.name in names for message in work):
                attempt.reason = "withdrawn"  # A graph follows only one of a message's handoffs.
            else:
                _judge_handoff(attempt, work, options)
    await log.save(*(attempt for attempt, _ in settled), also=["content"])


def _judge_handoff(attempt: Attempt, work: Messages, options: Options) -> None:
    said = [m for m in work if m.text.strip() and not (m.name or "").startswith(HANDOFF_PREFIX)]
    by_agent = [m for m in said if m.name == attempt.notes["handoff"]["agent"]]
    answer = (by_agent or said or [AIMessage(attempt.content or "Handed back.")])[-1]
    done = (m.name or "" for m in work if isinstance(m, ToolMessage) and m.status != "error")
    used = tuple(dict.fromkeys(name for name in done if not name.startswith(HANDOFF_PREFIX)))
    ending = judge(attempt, answer, call_of(attempt), options.accept, used)
    if attempt.failed and attempt.reason != "rejected":
        actions = [f"{name} completed" for name in used if options.kind_of(name, None) != "read"]
        attempt.acted = actions or ["unknown"] * (ending == "cut_short")


def has_news_since(result: Attempt, messages: Messages) -> bool:
    """Whether another worker's result or new input stands between a result and the planner's last message."""
    worker, planner = result.notes.get("handoff", {}).get("agent"), messages[-1].name if messages else None
    for message in reversed(messages[:-1]):
        if (worker and message.name == worker) or step_key(message.id) == result.step:
            return False
        if isinstance(message, ToolMessage):
            is_own = message.name == result.tool or (message.name or "").startswith(HANDOFF_PREFIX)
            if not is_own and message.status != "error":
                return True
        elif message.name != planner if isinstance(message, AIMessage) else _is_input(message):
            return True
    return False


def _is_input(message: BaseMessage) -> bool:
    return message.type == "human" and not is_marked_as_internal(message)


def _work_after(attempt: Attempt, messages: Messages) -> list[BaseMessage]:
    mark = attempt.notes["handoff"]
    places = {message.id: place for place, message in enumerate(messages) if message.id}
    start = places.get(mark["step"] or "", places.get(mark["after"] or ""))
    if start is None:  # The place was trimmed away, so only a message under the worker's name can be trusted.
        later = [message for message in messages if message.name == mark["agent"]]
    else:
        later = list(messages[start + 1 :])

    def is_planners(message: BaseMessage) -> bool:
        return isinstance(message, AIMessage) and bool(message.name) and message.name == mark["planner"]

    while later and is_planners(later[0]):  # This is the planner's call, rewritten under a new id.
        del later[0]
    work = takewhile(lambda message: not is_planners(message), later)
    return [message for message in work if HANDS_BACK not in message.response_metadata]
