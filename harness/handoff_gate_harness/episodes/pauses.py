"""Finds where a graph has paused, and works out what lets it go on.

A graph pauses in one of three ways, and each is resumed differently: `interrupt()` takes any value,
`HumanInTheLoopMiddleware` a decision for each tool call, and `interrupt_before` or `interrupt_after` nothing.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.types import Command, Interrupt, StateSnapshot

from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import WAITING_FOR_HUMAN
from handoff_gate_harness.errors import EpisodeStopped
from handoff_gate_harness.secrets import excerpt

Answer = Callable[[Interrupt], Awaitable[Any]]
TURN_IS_OVER = object()
_REJECTION = "User rejected the tool call, so it was not made."


async def input_to_go_on(thread: Any, config: Any, state: Any, answer: Answer) -> Any:
    """The graph's next input after it has returned `state`, or `TURN_IS_OVER`.

    Args:
        thread: The graph, if it keeps a thread from which it can be resumed, and otherwise None.
        answer: Gives the human's answer to a pause, or None where there is none.

    Raises:
        EpisodeStopped: The graph is left waiting.
    """
    interrupts = state.get("__interrupt__") if isinstance(state, Mapping) else None
    if thread is None:
        if interrupts:
            raise _left_waiting()
        return TURN_IS_OVER
    if interrupts:
        return Command(resume={each.id: _resume_value(each, await answer(each)) for each in interrupts})
    if not (await thread.aget_state(config)).next:
        return TURN_IS_OVER

    paused = _innermost(await thread.aget_state(config, subgraphs=True))
    calls = _unanswered_calls(paused.values)
    requests = [{"name": call["name"], "args": call["args"]} for call in calls]
    said = await answer(Interrupt({"action_requests": requests, "next": list(paused.next)}))
    if said is None:
        raise _left_waiting()
    if (approves := _as_decision(said)) is None:
        raise InputError(
            f"on_interrupt returned {excerpt(repr(said), 60)} for a pause before {paused.next[0]}; "
            "return True or False."
        )
    if approves:
        return None
    if not calls:
        return TURN_IS_OVER  # The step is not run, and the user's next turn starts the graph afresh.
    refusals = [ToolMessage(_REJECTION, tool_call_id=call["id"], status="error") for call in calls]
    await thread.aupdate_state(paused.config, {"messages": refusals}, as_node=paused.next[0])
    return None


def rejected_in(given: Any) -> list[str]:
    """The ids of the interrupts to which this input says no."""
    answers = given.resume if isinstance(given, Command) else None
    return [id for id, said in (answers or {}).items() if _as_decision(said) is False]


def _resume_value(interrupt: Interrupt, said: Any) -> Any:
    if said is None:
        raise _left_waiting()
    requests = interrupt.value.get("action_requests") if isinstance(interrupt.value, Mapping) else None
    if not isinstance(requests, list) or (approves := _as_decision(said)) is None:
        return said
    return {"decisions": [{"type": "approve" if approves else "reject"} for _ in requests]}


def _as_decision(said: Any) -> bool | None:
    if isinstance(said, str):
        return {"approve": True, "reject": False}.get(said)
    return said if isinstance(said, bool) else None


def _innermost(snapshot: StateSnapshot) -> StateSnapshot:
    inner = (task.state for task in snapshot.tasks if isinstance(task.state, StateSnapshot))
    return next((_innermost(each) for each in inner if each.next), snapshot)


def _unanswered_calls(values: Any) -> Sequence[ToolCall]:
    messages = values.get("messages") if isinstance(values, Mapping) else None
    if not (isinstance(messages, list) and messages):
        return []
    [last] = convert_to_messages(messages[-1:])
    return last.tool_calls if isinstance(last, AIMessage) else []


def _left_waiting() -> EpisodeStopped:
    return EpisodeStopped(
        WAITING_FOR_HUMAN,
        'The agent paused for a human\'s answer. To give one, set on_interrupt = "approve" in the cohort.',
    )
